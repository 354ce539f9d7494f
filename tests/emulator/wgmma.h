// wgmma.mma_async with the 128-byte swizzle. Each warp computes its own 16 rows.
//
// The result is there at once, but until a wait covers the product, its registers may not be
// touched nor its operands overwritten.
#pragma once
#include <deque>

#include "copy_engine.h"

namespace emulator {

struct InFlight {
  std::vector<std::pair<const void*, int>> registers;  // runs of words
  std::vector<unsigned> chunks;
};

inline Product products[kMostThreads];
inline std::deque<InFlight> groups[kMostWarps];  // the last is not committed yet

// The address of 8 contiguous elements, before the swizzle. `outer` runs along M or N.
//   K-major:   ((8, m), (8, 2)) : ((128 B, stride offset), (2 B, 16 B))
//   MN-major:  ((64, n), (8, 2)) : ((2 B, leading offset), (128 B, stride offset))
inline unsigned operand_address(uint64_t descriptor, bool transposed, int outer, int k) {
  auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) << 4; };
  const unsigned start = field(0), leading = field(16), stride = field(32);
  if (!transposed) return start + outer % 8 * 128 + outer / 8 * stride + k * 2;
  return start + outer % 64 * 2 + outer / 64 * leading + k % 8 * 128 + k / 8 * stride;
}

inline void check_descriptor(uint64_t descriptor) {
  if ((descriptor & ~0x3fff3fff3fffull) != 1ull << 62) fail("only one swizzle is emulated");
  if (descriptor << 4 & 0x380) fail("misaligned wgmma operand: it would need a base offset");
}

inline const uint16_t* read_chunk(unsigned address, InFlight& group) {
  const char* place = swizzled(address);
  check_shared(place, 16, false, kFirstWarp + current / 32);
  check_crosses_proxies(place, 16);
  group.chunks.push_back((place - shared) / 16);
  ++chunks[group.chunks.back()].products;
  return reinterpret_cast<const uint16_t*>(place);
}

inline void claim_registers(int thread, const void* first, int count, InFlight& group) {
  if (!fence_numbers[thread]) fail("missing wgmma fence before the first product");
  RegisterUse* uses = register_uses(first);
  for (int n = 0; n < count; ++n) {
    if (uses[n].after_fence == fence_numbers[thread]) fail("missing wgmma fence after a use");
    ++uses[n].products;
  }
  group.registers.emplace_back(first, count);
}

inline void run_wgmma(Lane*) {
  const int warp = current / 32, top = warp % 4 * 16;
  const Product* mine = products + 32 * warp;
  const Product& p = *mine;
  if (warp / 4 * 128 + 128 > thread_count) fail("wgmma needs a whole warpgroup");
  InFlight& group = groups[warp].back();
  auto widen = [&](unsigned bits) {
    return p.bfloat16 ? __builtin_bit_cast(float, bits << 16) : kHalves[bits];
  };

  static float a[16][16], b[16][256], product[16][256];
  check_descriptor(p.b);
  for (int k = 0; k < 16; k += p.transposes_b ? 1 : 8) {
    for (int n = 0; n < p.columns; n += p.transposes_b ? 8 : 1) {
      const uint16_t* run = read_chunk(operand_address(p.b, p.transposes_b, n, k), group);
      for (int i = 0; i < 8; ++i) (p.transposes_b ? b[k][n + i] : b[k + i][n]) = widen(run[i]);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    if (mine[lane].a != p.a || mine[lane].b != p.b) fail("divergence: lanes' descriptors differ");
    claim_registers(32 * warp + lane, mine[lane].sums, p.columns / 2, group);
    if (p.a_registers) {
      claim_registers(32 * warp + lane, mine[lane].a_registers, 4, group);
      for (int i = 0; i < 8; ++i) {
        const unsigned bits = mine[lane].a_registers[i / 2] >> i % 2 * 16 & 0xffff;
        a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = widen(bits);
      }
    } else {
      check_descriptor(p.a);
      const int row = lane / 2, k = lane % 2 * 8;
      const uint16_t* run = read_chunk(operand_address(p.a, false, top + row, k), group);
      for (int i = 0; i < 8; ++i) a[row][k + i] = widen(run[i]);
    }
  }

  const int columns = p.columns;
  for (int row = 0; row < 16; ++row) {
    std::fill_n(product[row], columns, 0.0f);
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < columns; ++n) product[row][n] += a[row][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < columns / 2; ++i) {
      // Register i of the instruction is this element of the array that hopper_ptx.cuh is given.
      float& sum = mine[lane].sums[i / 2 % 2 * (columns / 4) + i / 4 * 2 + i % 2];
      if (!p.adds) sum = 0;
      sum += product[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8];
    }
  }
}

inline void retire_oldest(int warp) {
  const InFlight& group = groups[warp].front();
  for (const auto& [first, count] : group.registers) {
    for (int n = 0; n < count; ++n) --register_uses(first)[n].products;
  }
  for (const unsigned chunk : group.chunks) {
    --chunks[chunk].products, chunks[chunk].read_at[warp] = clock.now;
  }
  groups[warp].pop_front();
}

// Whether some product was still in flight.
inline bool abandon_products() {
  bool found = false;
  for (int warp = 0; warp < kMostWarps; ++warp) {
    for (const InFlight& group : groups[warp]) found |= !group.chunks.empty();
    while (!groups[warp].empty()) retire_oldest(warp);
    groups[warp].emplace_back();
  }
  return found;
}

void wgmma(const Product& product) {
  products[current] = product;
  warp_step(~0u, run_wgmma);
}

void wgmma_fence() {
  static unsigned fences;
  fence_numbers[current] = ++fences;
  warp_step(~0u, [](Lane*) {});
}

void wgmma_commit() {
  warp_step(~0u, [](Lane*) { groups[current / 32].emplace_back(); });
}

void wgmma_wait(int pending) {
  lanes[current].source = pending;
  warp_step(~0u, [](Lane* warp) {
    while (int(groups[current / 32].size()) > warp->source + 1) retire_oldest(current / 32);
  });
}

}  // namespace emulator

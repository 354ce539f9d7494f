// The emulated GPU's instructions, as the PTX manual defines them, and its launch.
#include <cmath>
#include <cstring>
#include <vector>

#include "wgmma.h"

namespace emulator {
namespace {

struct Copy {
  char* to;
  char bytes[16];
};

std::vector<Copy> copies[kMostThreads];

void run_load_matrices(Lane* warp) {
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < 32; ++lane) {
    check_alignment(warp[lane].row, 16);
    check_shared(warp[lane].row, 16, false, kFirstWarp + current / 32);
    memcpy(matrices[lane / 8][lane % 8], warp[lane].row, 16);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const int row = lane / 4, column = lane % 4 * 2;
    for (int n = 0; n < 4; ++n) {
      const auto& m = matrices[n];
      warp[lane].loaded[n] = warp->flag ? m[column][row] | unsigned(m[column + 1][row]) << 16
                                        : m[row][column] | unsigned(m[row][column + 1]) << 16;
    }
  }
}

// The indices follow the manual's "Matrix Fragments for mma.m16n8k16 with floating point type".
void run_mma(Lane* warp) {
  auto element = [bfloat16 = warp->flag](unsigned pair, int i) {
    const unsigned bits = pair >> i % 2 * 16 & 0xffff;
    return bfloat16 ? __builtin_bit_cast(float, bits << 16) : kHalves[bits];
  };
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(warp[lane].a[i / 2], i);
    }
    for (int i = 0; i < 4; ++i) {
      b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(warp[lane].b[i / 2], i);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      warp[lane].c[i] += product[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    }
  }
}

// The manual leaves the rounding open. This is the pessimistic reading: exact terms are aligned to
// the largest and cut to a float's 24 bits, and their sum is cut again, all toward zero.
double truncated_sum(const double (&terms)[9]) {
  auto last_place = [](double x) {
    return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) >> 52 << 52) * 0x1p-23;
  };
  double largest = 0, plain = 0;
  for (const double term : terms) largest = std::max(largest, std::abs(term)), plain += term;
  if (largest == 0 || !std::isfinite(plain)) return plain;
  const double unit = last_place(largest), per_unit = 1 / unit;
  int units = 0;
  for (const double term : terms) units += int(term * per_unit);
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, units * unit) >> 29 << 29);
}

// The indices follow the manual's "Matrix Fragments for mma.m16n8k8", alike for .tf32 and .f64.
void run_mma_k8(Lane* warp) {
  double a[16][8], b[8][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 4; ++i) {
      a[i == 0 || i == 2 ? group : group + 8][i < 2 ? member : member + 4] = warp[lane].wide_a[i];
    }
    for (int i = 0; i < 2; ++i) b[i == 0 ? member : member + 4][group] = warp[lane].wide_b[i];
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      double& c = warp[lane].wide_c[i];
      double terms[9] = {c};
      for (int k = 0; k < 8; ++k) c += terms[k + 1] = a[row][k] * b[k][column];
      if (warp->flag) c = truncated_sum(terms);
    }
  }
}

}  // namespace

dim3 place(Place which) {
  if (which == Place::kBlock) return block_index;
  if (which == Place::kBlockSize) return block_size;
  if (which == Place::kGridSize) return grid_size;
  if (block_size.x == unsigned(thread_count)) return {unsigned(current), 0, 0};
  const unsigned row = current / block_size.x;
  return {current % block_size.x, row % block_size.y, row / block_size.y};
}

char* shared_memory() { return shared; }

unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared + kSharedBase;
}

float from_half(unsigned short bits) { return kHalves[bits]; }

unsigned short to_half(float x) {
  return x != x ? 0x7fff : __builtin_bit_cast(uint16_t, _Float16(x));
}

unsigned short to_bfloat16(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x), kept = bits >> 16, rest = bits & 0xffff;
  return x != x ? 0x7fff : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}

void sync_block() { wait(Status::kAtBarrier); }

void sync_warp(unsigned members) {
  warp_step(members, [](Lane*) { clock.warp_sync[current / 32] = ++clock.now; });
}

unsigned long long shuffle(unsigned members, unsigned long long bits, int source) {
  lanes[current].bits = bits, lanes[current].source = source;
  return warp_step(members, [](Lane* warp) {
    for (int lane = 0; lane < 32; ++lane) warp[lane].result = warp[warp[lane].source].bits;
  }).result;
}

unsigned ballot(unsigned members, bool vote) {
  lanes[current].flag = vote;
  return warp_step(members, [](Lane* warp) {
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= unsigned(warp[lane].flag) << lane;
    for (int lane = 0; lane < 32; ++lane) warp[lane].result = votes;
  }).result;
}

Registers load_matrices(const void* row, bool transposed) {
  lanes[current].row = row, lanes[current].flag = transposed;
  return warp_step(~0u, run_load_matrices).loaded;
}

Accumulators mma(Accumulators c, Registers a, unsigned b0, unsigned b1, bool bfloat16) {
  Lane& lane = lanes[current];
  lane.c = c, lane.a = a, lane.b[0] = b0, lane.b[1] = b1, lane.flag = bfloat16;
  return warp_step(~0u, run_mma).c;
}

FourDoubles mma_k8(Doubles c01, Doubles c23, Doubles a01, Doubles a23, Doubles b, bool tf32) {
  Lane& lane = lanes[current];
  for (int i = 0; i < 2; ++i) {
    lane.wide_a[i] = a01[i], lane.wide_a[i + 2] = a23[i], lane.wide_b[i] = b[i];
    lane.wide_c[i] = c01[i], lane.wide_c[i + 2] = c23[i];
  }
  lane.flag = tf32;
  const double* c = warp_step(~0u, run_mma_k8).wide_c;
  return {Doubles{c[0], c[1]}, Doubles{c[2], c[3]}};
}

void* atomic(void* address, int size) {
  check_alignment(address, size);
  check_global(address, size, true);
  return address;
}

void copy_async(void* to, const void* from, bool wanted) {
  check_alignment(to, 16);
  check_shared(to, 16, true, current);
  Copy copy = {static_cast<char*>(to), {}};
  check_alignment(from, 16);
  if (wanted) check_global(from, 16, false), memcpy(copy.bytes, from, 16);
  for (int byte = 0; byte < 16; ++byte) histories[copy.to - shared + byte].in_flight = true;
  copies[current].push_back(copy);
}

void wait_for_copies() {
  for (const Copy& copy : copies[current]) {
    memcpy(copy.to, copy.bytes, 16);
    for (int byte = 0; byte < 16; ++byte) {
      histories[copy.to - shared + byte] = {clock.now, 0, short(current), 0, false};
    }
  }
  copies[current].clear();
}

extern "C" void emulator_map(uintptr_t begin, uintptr_t end) { allocations[begin] = end; }
extern "C" void emulator_unmap(uintptr_t begin) { allocations.erase(begin); }

// Returns what went wrong, or an empty string.
extern "C" const char* emulator_launch(const Entry* kernel, const dim3* grid, const dim3* block,
                                       size_t dynamic_shared_bytes, void** values) {
  entry = kernel, arguments = values, shared_bytes = dynamic_shared_bytes;
  grid_size = *grid, block_size = *block, thread_count = block->x * block->y * block->z;
  fault[0] = 0;
  // Last block first: code that leans on the order of blocks most likely expects the other.
  for (size_t n = size_t(grid->x) * grid->y * grid->z; n-- && !fault[0];) {
    block_index = {unsigned(n % grid->x), unsigned(n / grid->x % grid->y),
                   unsigned(n / grid->x / grid->y)};
    memset(arrivals, 0, sizeof arrivals);
    for (int thread = 0; thread < thread_count; ++thread) {
      copies[thread].clear(), unfenced_bytes[thread].clear(), fence_numbers[thread] = 0;
    }
    barrier_count = 0;
    std::fill_n(arriving_at, thread_count, nullptr);
    reset_registers(), abandon_products();
    run_block();
    if (abandon_products() && !fault[0]) strcpy(fault, "missing wgmma wait before the block ends");
  }
  return fault;
}

}  // namespace emulator

// Tensor maps and cp.async.bulk.tensor, for rank-4 tensors of 16-bit elements.
#pragma once
#include <cstring>

#include "barriers.h"

namespace emulator {

struct Map {
  static constexpr uint64_t kMark = 0x70616d726f736e65;

  uint64_t mark;
  const char* data;
  uint64_t sizes[4], strides[4];
  uint32_t box[4];
};

// The 128-byte swizzle acts on addresses: bits 7 to 9 flip bits 4 to 6.
inline char* swizzled(unsigned address) {
  return shared + ((address ^ (address >> 7 & 7) << 4) - kSharedBase);
}

// Refuses what cuda.h says that the driver refuses, and what is not emulated.
extern "C" int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, const char* data,
                                      const uint64_t* sizes, const uint64_t* strides,
                                      const uint32_t* box, const uint32_t* element_strides,
                                      int interleave, int swizzle, int l2_promotion, int fill) {
  constexpr int kInvalidValue = 1, kNotSupported = 801;
  if (type != 1 || rank != 4 || interleave != 0 || swizzle != 3 || fill != 0) return kNotSupported;
  if (uintptr_t(map) % 64 || uintptr_t(data) % 16 || l2_promotion > 3) return kInvalidValue;
  Map encoded = {Map::kMark, data};
  for (int axis = 0; axis < 4; ++axis) {
    if (sizes[axis] - 1 >= 1ull << 32 || box[axis] - 1 >= 256) return kInvalidValue;
    if (axis && (strides[axis - 1] % 16 || strides[axis - 1] >> 40)) return kInvalidValue;
    if (element_strides[axis] != 1) return kNotSupported;
    encoded.sizes[axis] = sizes[axis], encoded.box[axis] = box[axis];
    encoded.strides[axis] = axis ? strides[axis - 1] : 2;
  }
  if (box[0] != 64) return box[0] > 64 ? kInvalidValue : kNotSupported;
  memcpy(map, &encoded, sizeof encoded);
  return 0;
}

// The bytes land at once, but count as written by the barrier: only its waiters may read them.
void copy_box(void* to, const void* encoded, const int* corner, void* barrier_address) {
  check_alignment(encoded, 64);
  const Map& map = *static_cast<const Map*>(encoded);
  if (map.mark != Map::kMark) fail("a bulk copy is given no tensor map");
  Phases& barrier = barrier_at(barrier_address);
  check_crosses_proxies(barrier_address, 8);
  if (shared_address(to) % 128) fail("misaligned target of a bulk copy");

  const unsigned rows = map.box[1] * map.box[2] * map.box[3];
  const History written = {clock.now, 0, short(kFirstBarrier + (&barrier - barriers))};
  for (unsigned row = 0; row < rows; ++row) {
    const unsigned within[4] = {0, row % map.box[1], row / map.box[1] % map.box[2],
                                row / map.box[1] / map.box[2]};
    const char* from = map.data + corner[0] * 2ll;
    bool is_inside = true;
    for (int axis = 1; axis < 4; ++axis) {
      const uint64_t index = int64_t(corner[axis]) + within[axis];
      is_inside &= index < map.sizes[axis];
      from += index * map.strides[axis];
    }
    if (is_inside) check_alignment(from, 16);
    for (int chunk = 0; chunk < 8; ++chunk) {
      char* place = swizzled(shared_address(to) + 128 * row + 16 * chunk);
      check_shared_bounds(place, 16);
      check_crosses_proxies(place, 16);
      check_shared(place, 16, true, current);
      std::fill_n(histories + (place - shared), 16, written);
      const int64_t left = int64_t(map.sizes[0]) - corner[0] - 8 * chunk;
      const bool has_data = is_inside && corner[0] + 8 * chunk >= 0;
      const size_t size = has_data ? 2 * std::clamp<int64_t>(left, 0, 8) : 0;
      memset(place, 0, 16);
      if (!size) continue;
      check_global(from + 16 * chunk, size, false);
      memcpy(place, from + 16 * chunk, size);
    }
  }
  unfenced_bytes[current].resize(unfenced_bytes[current].size() - 128 * rows);
  barrier.bytes -= 128 * rows;
  end_phase_if_complete(barrier);
}

}  // namespace emulator

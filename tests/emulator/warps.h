// How the lanes of a warp meet for a warp-wide instruction.
#pragma once
#include <vector>

#include "memory.h"

namespace emulator {

// What a lane brings to a warp-wide instruction, and what it takes away.
struct Lane {
  void (*instruction)(Lane* warp);
  unsigned long long bits, result;
  int source;
  bool flag;
  const void* row;
  Registers a, loaded;
  unsigned b[2];
  Accumulators c;
  double wide_a[4], wide_b[2], wide_c[4];
};

inline Lane lanes[kMostThreads];
inline int arrivals[kMostWarps];

// The last lane to arrive runs the instruction for all.
inline Lane& warp_step(unsigned members, void (*instruction)(Lane* warp)) {
  if (members != ~0u) fail("only whole warps are emulated");
  const int me = current, first = me / 32 * 32;
  lanes[me].instruction = instruction;
  if (++arrivals[me / 32] < 32) {
    wait(Status::kAtWarpStep);
    return lanes[me];
  }
  arrivals[me / 32] = 0;
  for (int thread = first; thread < first + 32; ++thread) {
    if (lanes[thread].instruction != instruction) fail("divergence: lanes run different steps");
    fibres[thread].status = Status::kReady;
  }
  instruction(lanes + first);
  return lanes[me];
}

inline const std::vector<float> kHalves = [] {
  std::vector<float> values;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    values.push_back(__builtin_bit_cast(_Float16, uint16_t(bits)));
  }
  return values;
}();

}  // namespace emulator

// Writes a dropout seed on the stream.
#include "numbers.cuh"

RECORD(SeedParams);

// A replay repeats the arguments, so what tells replays apart must live on the device.
__device__ u64 replays = 0;

extern "C" __global__ void fill_seed(const SeedParams p) {
  // An odd step is never repeated, and a large one keeps clear of the offsets that the host draws.
  const u64 step = p.in_graph ? (atomicAdd(&replays, 1ull) + 1) * 0x9e3779b97f4a7c15ull : 0;
  p.seed_offset[0] = p.seed;
  p.seed_offset[1] = i64((u64(p.offset) + step) & ~0ull >> 1);
}

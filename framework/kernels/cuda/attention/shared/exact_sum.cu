// Replaces the first word of each element of an exact sum by its value, as a double.
#include "exact_sum.cuh"

RECORD(ReadSumParams);

extern "C" __global__ void read_sum(const ReadSumParams p) {
  const i64 element = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (element >= p.count) return;
  p.sum.words[element * p.sum.words_per_element] = __double_as_longlong(p.sum.total(element));
}

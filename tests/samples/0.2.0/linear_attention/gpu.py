"""The float32 forward as a RawKernel. This module is imported by the first call that needs it."""

import cupy
import numpy as np

_THREADS = 128
_SOURCE = r"""
extern "C" __global__ void apply_summary(const float* query, const float* summary, float* out,
                                         long long count, long long length, long long size,
                                         long long value_size, float scale) {
  const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (at >= count) return;
  const long long row = at / value_size, column = at % value_size, batch = row / length;
  float total = 0;
  for (long long d = 0; d < size; ++d)
    total += query[row * size + d] * summary[(batch * size + d) * value_size + column];
  out[at] = scale * total;
}
"""
_apply_summary = cupy.RawKernel(_SOURCE, "apply_summary")


def forward(query, key, value, scale, out):
    operands = map(cupy.ascontiguousarray, (query, key.swapaxes(1, 2) @ value))
    sizes = map(np.int64, (out.size, *query.shape[1:], out.shape[2]))
    _apply_summary(
        (-(-out.size // _THREADS),), (_THREADS,), (*operands, out, *sizes, np.float32(scale))
    )

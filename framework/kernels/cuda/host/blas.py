"""Matrix products by cuBLAS. CuPy's own `matmul` refuses to be captured in a graph."""

import ctypes
import math
from ctypes import c_int64, c_void_p
from typing import Any

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, FLOAT16, FLOAT32, FLOAT64, ByDType, Tensor
from framework.kernels.cuda.host import libraries

# From the enumerations in library_types.h and cublas_api.h.
_DATA_TYPES = ByDType({FLOAT32: 0, FLOAT64: 1, FLOAT16: 2}, bfloat16=14)
_COMPUTE_TYPES = {FLOAT32: (68, ctypes.c_float), FLOAT64: (70, ctypes.c_double)}
_DEFAULT_ALGORITHM = -1


def _row_step(matrices: Tensor) -> int | None:
    """In elements, if the rows are contiguous and follow one another, as do the matrices."""
    (count, rows, columns), size = matrices.shape, matrices.itemsize
    between, down, across = matrices.strides
    down = down if rows > 1 else columns * size
    between = between if count > 1 else 0
    is_ordered = between >= 0 and down >= columns * size and (across == size or columns == 1)
    is_aligned = (matrices.data.ptr | between | down) % size == 0
    return down // size if is_ordered and is_aligned else None


def _stacked(array: Tensor) -> Tensor:
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])


def _operand(array: Tensor) -> tuple[Tensor, bool]:
    """Matrices with a `_row_step`, and whether they are the transposes of the array's."""
    matrices = _stacked(array)
    if _row_step(matrices) is not None:
        return matrices, False
    if _row_step(transposed := matrices.swapaxes(1, 2)) is not None:
        return transposed, True
    return matrices.copy(order="C"), False


def _described(matrices: Tensor) -> tuple[Any, ...]:
    between = matrices.strides[0] if len(matrices) > 1 else 0
    steps = c_int64(_row_step(matrices) or 0), c_int64(between // matrices.itemsize)
    return c_void_p(matrices.data.ptr), _DATA_TYPES[matrices.dtype], *steps


def matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out = a @ b`, with one dtype and the same leading axes. `out` or `out.T` is contiguous."""
    if not out.flags.c_contiguous:
        a, b, out = b.T, a.T, out.T
    if not (a.size and b.size):
        out.fill(0)
        return
    # cuBLAS reads by columns, so it sees every matrix transposed: out^T = b^T a^T.
    (left, transposes_left), (right, transposes_right) = _operand(b), _operand(a)
    cuda, cublas, out = device_of(out).xp.cuda, libraries.cublas(), _stacked(out)
    count, rows, columns = out.shape
    compute_type, real = _COMPUTE_TYPES[ACCUMULATOR[out.dtype]]
    handle = c_void_p(cuda.Device().cublas_handle)
    libraries.call(cublas, "cublasSetStream_v2", handle, c_void_p(cuda.get_current_stream().ptr))
    libraries.call(
        *(cublas, "cublasGemmStridedBatchedEx_64", handle, transposes_left, transposes_right),
        *(c_int64(columns), c_int64(rows), c_int64(a.shape[-1])),
        *(ctypes.byref(real(1)), *_described(left), *_described(right)),
        *(ctypes.byref(real(0)), *_described(out), c_int64(count)),
        *(compute_type, _DEFAULT_ALGORITHM),
    )

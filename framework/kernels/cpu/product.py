"""The fused blocks' matrix product: slices of NumPy's BLAS call, on our threads."""

from collections.abc import Callable

import numpy as np

from framework.dtypes import ACCUMULATOR, FLOAT32, DType, Tensor
from framework.kernels.cpu import blas, pool
from framework.kernels.cpu.compiler import Build, kernel
from framework.kernels.cpu.records import address, round_up, size_of
from framework.kernels.cpu.row_records import MOST_LANES, CastJob, ProductJob, ProductWork

# Costs are in floating-point operations.
_UNTHREADED_WORK = 2**17  # BLAS keeps a product this small on the caller's thread
_PYTHON_TASK_COST = 10  # times that of a native task, to hand over
_STREAM_COST = 16  # of one element read from memory
_CAST_TASK = 32768  # elements
# Up to this many rows, BLAS would spend longer packing the weights than multiplying by them.
_THIN_ROWS = 16

Allocator = Callable[[tuple[int, ...], DType], Tensor]


def _has_dense_rows(matrix: Tensor) -> bool:
    return matrix.strides[1] == matrix.itemsize


def _in_vectors(matrix: Tensor) -> bool:
    return _has_dense_rows(matrix) and matrix.shape[1] % MOST_LANES == 0


def _thin_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Reads `b` once, in place and in its own dtype."""
    (rows, depth), columns = a.shape, b.shape[1]
    work = b.size * (_STREAM_COST + 2 * rows)
    band = round_up(-(-columns // pool.thread_count(work)), 4 * MOST_LANES)
    a_row = round_up(depth, MOST_LANES)
    matrix_bytes = rows * max(a_row, band) * ACCUMULATOR[a.dtype].itemsize
    entry = kernel("product:thin", ProductJob, Build(a.dtype, flags=("narrow",)))
    fields = address(a), address(b), address(out), band, a_row
    tasks = -(-columns // band)
    pool.launch(entry, ProductJob, fields, tasks, work, size_of(ProductWork, matrix_bytes))


def _cast(stored: Tensor, reals: Tensor, widens: bool) -> None:
    band = -(-_CAST_TASK // stored.shape[1])
    entry = kernel("product:cast", CastJob, Build(stored.dtype))
    fields = address(stored), address(reals), widens, band
    pool.launch(entry, CastJob, fields, -(-stored.shape[0] // band), stored.size * _STREAM_COST)


def _for_blas(matrix: Tensor, empty: Allocator) -> Tensor:
    """The matrix in a dtype and a layout that BLAS takes."""
    if not _has_dense_rows(matrix) and _has_dense_rows(matrix.T):
        return _for_blas(matrix.T, empty).T
    spaced = matrix.strides[0] >= matrix.shape[1] * matrix.itemsize
    if not (_has_dense_rows(matrix) and spaced and matrix.flags.aligned):
        matrix = matrix.copy()
    if matrix.itemsize > 2:
        return matrix
    reals = empty(matrix.shape, FLOAT32)
    _cast(matrix, reals, True)
    return reals


_quiet_matmul = np.errstate(all="ignore")(np.matmul)


def _blas_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    work = 2 * out.size * a.shape[1]
    if work <= _UNTHREADED_WORK:
        _quiet_matmul(a, b, out=out)
        return
    # Each slice packs the whole of the operand that is not cut, so cut the larger one.
    by_rows, length = out.shape[0] >= out.shape[1], max(out.shape)
    work /= _PYTHON_TASK_COST
    band = round_up(-(-length // pool.thread_count(work)), MOST_LANES)

    def multiply(task: int) -> None:
        cut = slice(task * band, (task + 1) * band)
        if by_rows:
            _quiet_matmul(a[cut], b, out=out[cut])
        else:
            _quiet_matmul(a, b[:, cut], out=out[:, cut])

    with blas.single_threaded():
        pool.run_python(multiply, -(-length // band), work)


def matmul(a: Tensor, b: Tensor, out: Tensor, empty: Allocator = np.empty) -> None:
    if not out.flags.c_contiguous:
        a, b, out = b.T, a.T, out.T
    is_half = out.itemsize == 2
    if not (a.size and b.size):
        out[...] = 0
    elif (
        len(a) <= _THIN_ROWS
        and (is_half or 2 * len(a) * b.size > _UNTHREADED_WORK)
        and (_in_vectors(b) or _in_vectors(b.T))
    ):
        _thin_product(a, b, out)
    elif is_half:
        reals = empty(out.shape, FLOAT32)
        _blas_product(_for_blas(a, empty), _for_blas(b, empty), reals)
        _cast(out, reals, False)
    else:
        _blas_product(_for_blas(a, empty), _for_blas(b, empty), out)

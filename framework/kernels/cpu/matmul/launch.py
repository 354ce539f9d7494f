"""The fused blocks' matrix product on the CPU."""

from collections.abc import Callable

from framework.base.dtypes import ACCUMULATOR, DType, Tensor
from framework.kernels.cpu.attention.records import TILE_BYTES
from framework.kernels.cpu.attention.schedule import lanes_per_tile
from framework.kernels.cpu.host import pool
from framework.kernels.cpu.host.compiler import Build, kernel
from framework.kernels.cpu.host.records import round_up, size_of
from framework.kernels.cpu.rowwise.records import (
    MOST_LANES,
    PRODUCT_STRIP,
    ProductJob,
    ProductWork,
    ThinJob,
    ThinWork,
)

_STREAM_COST = 16  # floating-point operations that take as long as reading one element
_THIN_ROWS = 16  # up to this many, packing the weights would take longer than multiplying by them
_MOST_BAND, _LEAST_BAND = 1032, 48  # rows, in whole register tiles
_TASKS_PER_THREAD = 8

Allocator = Callable[[tuple[int, ...], DType], Tensor]


def _in_vectors(matrix: Tensor) -> bool:
    return matrix.strides[1] == matrix.itemsize and matrix.shape[1] % MOST_LANES == 0


def _thin(a: Tensor, b: Tensor, out: Tensor, work: float) -> None:
    (rows, depth), columns = a.shape, b.shape[1]
    band = round_up(-(-columns // pool.thread_count(work)), 4 * MOST_LANES)
    a_row = round_up(depth, MOST_LANES)
    matrix_bytes = rows * max(a_row, band) * ACCUMULATOR[a.dtype].itemsize
    entry = kernel("matmul.thin:task", ThinJob, Build(a.dtype, flags=("narrow",)))
    job = ThinJob(a, b, out, band, a_row)
    pool.launch(entry, job, -(-columns // band), work, size_of(ThinWork, matrix_bytes))


def _in_panels(a: Tensor, b: Tensor, out: Tensor, work: float, empty: Allocator) -> None:
    (rows, depth), build, real = a.shape, Build(a.dtype), ACCUMULATOR[a.dtype]
    tile, threads = lanes_per_tile(a.dtype), pool.thread_count(work)
    panels, wanted = -(-b.shape[1] // tile), 1 if threads == 1 else _TASKS_PER_THREAD * threads
    # Each band packs all of `b` again, so rows are cut only where the panels share out badly.
    bands = 1 if panels >= wanted or panels % threads == 0 else threads
    bands = max(-(-rows // _MOST_BAND), min(bands, rows // _LEAST_BAND))
    band = round_up(-(-rows // bands), PRODUCT_STRIP)
    bands = -(-rows // band)
    span = max(1, panels * bands // wanted)
    job = ProductJob(a, b, out, a, band, span)

    factors = 2 if build.is_paired else 1
    is_ready = a.strides[1] * factors == real.itemsize == a.itemsize * factors
    if not is_ready or rows < PRODUCT_STRIP or depth % factors or a.strides[0] % real.itemsize:
        # An odd number of cache lines to a row spreads a column over all the cache's sets.
        row = round_up(-(-depth // factors), 2 * MOST_LANES) + MOST_LANES
        job = job._replace(words=empty((round_up(rows, MOST_LANES), row), real))
        entry = kernel("matmul.panels:pack_left", ProductJob, build)
        pool.launch(entry, job, -(-rows // tile), a.size * _STREAM_COST, size_of(ProductWork))
    entry, tasks = kernel("matmul.panels:task", ProductJob, build), bands * -(-panels // span)
    pool.launch(entry, job, tasks, work, size_of(ProductWork, 2 * band * TILE_BYTES))


def matmul(a: Tensor, b: Tensor, out: Tensor, empty: Allocator) -> None:
    if not out.flags.c_contiguous:
        a, b, out = b.T, a.T, out.T
    work = b.size * (_STREAM_COST + 2 * len(a))
    if not (a.size and b.size):
        out[...] = 0
    elif len(a) <= _THIN_ROWS and (_in_vectors(b) or _in_vectors(b.T)):
        _thin(a, b, out, work)
    else:
        _in_panels(a, b, out, work, empty)

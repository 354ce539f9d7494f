"""The fused blocks' matrix product on the CPU."""

from framework.base.dtypes import ACCUMULATOR, FLOAT32
from framework.base.numbers import ceil_div, round_up
from framework.base.view import View
from framework.kernels.cpu.attention.records import TILE_BYTES
from framework.kernels.cpu.attention.schedule import lanes_per_tile
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel, thread_count
from framework.kernels.cpu.host.records import size_of
from framework.kernels.cpu.matmul import thin_launch
from framework.kernels.cpu.matmul.int16_launch import MOST_ERROR, note_products, objection_for
from framework.kernels.cpu.rowwise.records import (
    INT16_PANEL_DEPTH,
    MOST_BAND,
    MOST_LANES,
    PRODUCT_STRIP,
    ProductJob,
    ProductWork,
)
from framework.kernels.program import Builder

_STREAM_COST = 16  # floating-point operations that take as long as reading one element
_LEAST_BAND = 48  # rows
_LEAST_INT16_DEPTH, _LEAST_INT16_COLUMNS = 32, 64  # below these, rounding `a` would not pay
_TASKS_PER_THREAD = 8


def _is_int16(program: Builder, b: View) -> bool:
    objection = objection_for(program, b.dtype)
    if b.shape[0] < _LEAST_INT16_DEPTH or b.shape[1] < _LEAST_INT16_COLUMNS:
        objection = objection or "a matrix is small"
    note_products(program, "matrix products", Build(b.dtype), objection)
    return objection is None


def _with_room_to_round(program: Builder, job: ProductJob) -> ProductJob:
    (rows, depth), dtype = job.a.shape, job.a.dtype
    # Strips start at any row, and their steps are read as whole vectors.
    shape = ceil_div(depth, INT16_PANEL_DEPTH), round_up(rows, MOST_LANES) + MOST_LANES
    row = round_up(ceil_div(min(depth, INT16_PANEL_DEPTH), 2), MOST_LANES)
    rounded, steps = program.empty((*shape, row), FLOAT32), program.empty(shape, FLOAT32)
    return job._replace(rounded=rounded, steps=steps, error=MOST_ERROR[dtype])


def _in_panels(program: Builder, a: View, b: View, out: View, work: float) -> None:
    (rows, depth), build, real = a.shape, Build(a.dtype), ACCUMULATOR[a.dtype]
    tile, threads = lanes_per_tile(a.dtype), thread_count(program, work)
    panels, wanted = ceil_div(b.shape[1], tile), 1 if threads == 1 else _TASKS_PER_THREAD * threads
    # Each band packs all of `b` again, so rows are cut only where the panels share out badly.
    bands = 1 if panels >= wanted or panels % threads == 0 else threads
    bands = max(ceil_div(rows, MOST_BAND), min(bands, rows // _LEAST_BAND))
    band = round_up(ceil_div(rows, bands), PRODUCT_STRIP)
    bands = ceil_div(rows, band)
    span = max(1, panels * bands // wanted)
    job = ProductJob(a, b, out, a, band, panels=span, threads=threads)

    factors = 2 if build.is_paired else 1
    is_ready = a.strides[1] * factors == real.itemsize == a.itemsize * factors
    is_ready &= rows >= PRODUCT_STRIP and not a.strides[0] % real.itemsize
    kernels, is_int16 = "matmul.panels", _is_int16(program, b)
    if is_int16:
        kernels, build = "matmul.int16_panels", build._replace(flags=("int16",))
        job = _with_room_to_round(program, job)
    if not is_ready or depth % (MOST_LANES if is_int16 else factors):
        # An odd number of cache lines to a row spreads a column over all the cache's sets.
        row = round_up(ceil_div(depth, factors), 2 * MOST_LANES) + MOST_LANES
        job = job._replace(words=program.empty((round_up(rows, MOST_LANES), row), real))
    if is_int16 or job.words is not a:
        packing = ceil_div(rows, tile), a.size * _STREAM_COST, size_of(ProductWork)
        launch_kernel(program, f"{kernels}:pack_left", build, job, *packing)
    size = bands * ceil_div(panels, span), work, size_of(ProductWork, 2 * band * TILE_BYTES)
    launch_kernel(program, f"{kernels}:task", build, job, *size)


def matmul(program: Builder, a: View, b: View, out: View) -> None:
    if not out.is_contiguous:
        a, b, out = b.T, a.T, out.T
    work = b.size * (_STREAM_COST + 2 * a.shape[0])
    if not (a.size and b.size):
        program.copy(out, 0)
        return
    with program.scope():
        (thin_launch.matmul if thin_launch.takes(a, b) else _in_panels)(program, a, b, out, work)

"""The fused blocks' matrix product on the CPU."""

from framework.base.dtypes import ACCUMULATOR
from framework.base.numbers import ceil_div, round_up
from framework.base.view import View
from framework.kernels.cpu.attention.records import TILE_BYTES
from framework.kernels.cpu.attention.schedule import lanes_per_tile
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel, thread_count
from framework.kernels.cpu.host.records import size_of
from framework.kernels.cpu.matmul import thin_launch
from framework.kernels.cpu.rowwise.records import (
    MOST_LANES,
    PRODUCT_STRIP,
    ProductJob,
    ProductWork,
)
from framework.kernels.program import Builder

_STREAM_COST = 16  # floating-point operations that take as long as reading one element
_MOST_BAND, _LEAST_BAND = 1032, 48  # rows, in whole register tiles
_TASKS_PER_THREAD = 8


def _in_panels(program: Builder, a: View, b: View, out: View, work: float) -> None:
    (rows, depth), build, real = a.shape, Build(a.dtype), ACCUMULATOR[a.dtype]
    tile, threads = lanes_per_tile(a.dtype), thread_count(program, work)
    panels, wanted = ceil_div(b.shape[1], tile), 1 if threads == 1 else _TASKS_PER_THREAD * threads
    # Each band packs all of `b` again, so rows are cut only where the panels share out badly.
    bands = 1 if panels >= wanted or panels % threads == 0 else threads
    bands = max(ceil_div(rows, _MOST_BAND), min(bands, rows // _LEAST_BAND))
    band = round_up(ceil_div(rows, bands), PRODUCT_STRIP)
    bands = ceil_div(rows, band)
    span = max(1, panels * bands // wanted)
    job = ProductJob(a=a, b=b, out=out, words=a, band=band, panels=span)

    factors = 2 if build.is_paired else 1
    is_ready = a.strides[1] * factors == real.itemsize == a.itemsize * factors
    if not is_ready or rows < PRODUCT_STRIP or depth % factors or a.strides[0] % real.itemsize:
        # An odd number of cache lines to a row spreads a column over all the cache's sets.
        row = round_up(ceil_div(depth, factors), 2 * MOST_LANES) + MOST_LANES
        job = job._replace(words=program.empty((round_up(rows, MOST_LANES), row), real))
        packing = ceil_div(rows, tile), a.size * _STREAM_COST, size_of(ProductWork)
        launch_kernel(program, "matmul.panels:pack_left", build, job, *packing)
    size = bands * ceil_div(panels, span), work, size_of(ProductWork, 2 * band * TILE_BYTES)
    launch_kernel(program, "matmul.panels:task", build, job, *size)


def matmul(program: Builder, a: View, b: View, out: View) -> None:
    if not out.is_contiguous:
        a, b, out = b.T, a.T, out.T
    work = b.size * (_STREAM_COST + 2 * a.shape[0])
    if not (a.size and b.size):
        program.copy(out, 0)
        return
    with program.scope():
        (thin_launch.matmul if thin_launch.takes(a, b) else _in_panels)(program, a, b, out, work)

"""Cuts a product with few rows into tasks. No cut that orders a sum depends on the threads."""

from framework.base.dtypes import ACCUMULATOR
from framework.base.numbers import ceil_div, round_up
from framework.base.view import View
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel, thread_count
from framework.kernels.cpu.host.records import size_of
from framework.kernels.cpu.matmul.thin_records import (
    DOT_STREAMS,
    MOST_GROUP,
    STRIP_WORDS,
    ThinJob,
    ThinWork,
)
from framework.kernels.cpu.rowwise.records import MOST_LANES
from framework.kernels.program import Builder

MOST_ROWS = 16  # up to this many, packing the weights would take longer than multiplying by them
_MOST_DEPTH = 1 << 15  # longer sums are left to the panels, which carry them
_PREFETCH_BYTES = 2048  # the least that each stream is fetched ahead; it rounds up to whole runs
_MOST_TASK_BYTES, _LEAST_TASK_BYTES = 1 << 20, 128 << 10  # of weights
_MOST_FACTOR_BYTES = 20 << 10  # of `a`, that `dots` keeps in the first-level cache
# The rest concern `strips`.
_ENOUGH_TASKS = 8
_SUM_BYTES = 20 << 10  # a task's sums stay in the first-level cache
_LEAST_TERMS_PER_ROW = 16  # with fewer, adding up the parts would rival reading the weights
_MOST_TERMS = 2048  # in one part, as the error of a sum grows with its length


def takes(a: View, b: View) -> bool:
    return a.shape[0] <= MOST_ROWS and a.shape[1] <= _MOST_DEPTH and b.itemsize in b.strides


def _odd_lines(reals: int) -> int:
    """Rows with an odd number of cache lines spread a column over all the cache's sets."""
    return round_up(reals, 2 * MOST_LANES) + MOST_LANES


def _ahead(b: View, run: int, stride: int) -> int:
    """For streams that read `run` elements, and then go on `stride` bytes after their start."""
    return ceil_div(_PREFETCH_BYTES, run * b.itemsize) * stride


def _power_of_two_within(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def _launch(
    program: Builder, name: str, job: ThinJob, a_rows: int, tasks: int, work: float
) -> None:
    reals = max(a_rows * job.a_row, job.a.shape[0] * job.sum_row)
    scratch_bytes = size_of(ThinWork, reals * ACCUMULATOR[job.a.dtype].itemsize)
    build = Build(job.a.dtype)
    launch_kernel(program, f"matmul.thin:{name}", build, job, tasks, work, scratch_bytes)


def _dots(program: Builder, a: View, b: View, out: View, work: float) -> None:
    depth, columns = b.shape
    tasks = round_up(ceil_div(b.size * b.itemsize, _MOST_TASK_BYTES), thread_count(program, work))
    band = round_up(ceil_div(columns, tasks), MOST_LANES)
    element_bytes = a.itemsize if Build(a.dtype).is_paired else ACCUMULATOR[a.dtype].itemsize
    parts = ceil_div(a.size * element_bytes, _MOST_FACTOR_BYTES)
    terms = round_up(ceil_div(depth, parts), 2 * MOST_LANES)
    rows = _odd_lines(terms), _odd_lines(round_up(band, DOT_STREAMS))
    job = ThinJob(a, b, out, band, *rows, _ahead(b, terms, b.strides[1]), terms)
    _launch(program, "dots", job, a.shape[0], ceil_div(columns, band), work)


def _strips(program: Builder, a: View, b: View, out: View, work: float) -> None:
    """Narrow weights are cut along the summed axis, so that each task reads whole rows of them."""
    rows, (depth, columns), real = a.shape[0], b.shape, ACCUMULATOR[a.dtype]
    size = b.size * b.itemsize
    wanted = max(min(size // _LEAST_TASK_BYTES, _ENOUGH_TASKS), size // _MOST_TASK_BYTES)
    bands = ceil_div(rows * columns * real.itemsize, _SUM_BYTES)
    parts = _power_of_two_within(min(wanted // bands, depth // (_LEAST_TERMS_PER_ROW * rows)))
    if parts == 1 and wanted > 1:
        bands = round_up(bands, 2)
    band = round_up(ceil_div(columns, bands), MOST_GROUP)
    terms = round_up(min(ceil_div(depth, parts), _MOST_TERMS), 2 * STRIP_WORDS)
    bands, parts = ceil_div(columns, band), ceil_div(depth, terms)
    ahead = _ahead(b, min(band, columns), b.strides[0])
    a_row = _odd_lines(ceil_div(terms, STRIP_WORDS))
    job = ThinJob(a, b, out, band, a_row, _odd_lines(band), ahead, terms)
    if parts > 1:
        partials = program.empty((bands, parts, rows * job.sum_row), real)
        job = job._replace(partials=partials, arrivals=program.record([0] * bands))
    _launch(program, "strips", job, rows * STRIP_WORDS, bands * parts, work)


def matmul(program: Builder, a: View, b: View, out: View, work: float) -> None:
    has_dense_columns = b.strides[0] == b.itemsize and (b.shape[0] > 1 or b.shape[1] == 1)
    is_by_dots = has_dense_columns or b.strides[1] != b.itemsize
    (_dots if is_by_dots else _strips)(program, a, b, out, work)

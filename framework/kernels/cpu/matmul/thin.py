"""A matrix product with only a few rows, which reads the other operand in place, once."""

from framework.kernels.cpu.matmul.packing import clear, put_row
from framework.kernels.cpu.matmul.register_tiles import DOT_KEYS, ROWS, dots, matmul
from framework.kernels.cpu.rowwise.records import ThinJob, ThinWork
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import native
from framework.kernels.cpu.simd.rows import read_row, row_of
from framework.kernels.cpu.simd.structs import viewer

_STRIP = 8  # rows of `b` that are walked together, few enough for the prefetcher to follow
_as_work = viewer(ThinWork)


@native
def _by_dense_rows(job: ThinJob, work: ThinWork, start: int, columns: int) -> None:
    rows, depth = job.a.shape[0], job.a.shape[1]
    ahead = _STRIP * job.b.strides[0]
    clear(work.sums, rows * job.band)
    for first in range(0, depth, _STRIP):
        count = min(_STRIP, depth - first)
        for n in range(count):
            work.addresses[n] = start + (first + n) * job.b.strides[0]
        a = work.a + first, job.a_row, 1
        matmul(
            (work.sums, job.band), a, (work.addresses, 0), rows, columns, count, 1.0, True, ahead
        )


@native
def _by_dense_columns(job: ThinJob, work: ThinWork, start: int, columns: int) -> None:
    rows, depth = job.a.shape[0], job.a.shape[1]
    for first in range(0, columns, DOT_KEYS):
        for n in range(DOT_KEYS):
            work.addresses[n] = start + min(first + n, columns - 1) * job.b.strides[1]
        for top in range(0, rows, ROWS):
            a = work.a + top * job.a_row, job.a_row
            dots(
                rows - top,
                work.dots,
                a,
                (work.addresses, DOT_KEYS),
                depth,
                DOT_KEYS * job.b.strides[1],
            )
            for row in range(min(ROWS, rows - top)):
                for n in range(DOT_KEYS):
                    work.sums[(top + row) * job.band + first + n] = work.dots[n * build.TILE + row]


@native
def task(job: ThinJob, index: int, scratch: int) -> None:
    """A band of the columns of `a @ b`. One axis of `b` is dense, and a whole number of vectors."""
    work, a, b = _as_work(scratch), job.a, job.b
    work.matrix_bytes = a.shape[0] * job.a_row * build.REAL_BYTES
    for row in range(a.shape[0]):
        read_row(work.a + row * job.a_row, row_of(a, row), a.strides[1], a.shape[1])
    first = index * job.band
    start, columns = b.data + first * b.strides[1], min(job.band, b.shape[1] - first)
    if b.strides[1] == build.STORED_BYTES and b.shape[1] % build.LANES == 0:
        _by_dense_rows(job, work, start, columns)
    else:
        _by_dense_columns(job, work, start, columns)
    for row in range(a.shape[0]):
        target = row_of(job.out, row) + first * build.STORED_BYTES
        put_row(target, work.sums + row * job.band, columns, 1.0)

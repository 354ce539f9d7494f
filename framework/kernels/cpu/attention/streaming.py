"""Prefetches the narrow kernel's rows in the order of memory, a little ahead of its products.

A core waits for only so many lines at once, and the products' own loads queue behind prefetches.
So each register tile asks for a few lines: early enough for main memory, and late enough that most
are still in the first-level cache when they are read.
"""

from framework.base.addresses import CACHE_LINE
from framework.kernels.cpu.attention.records import MOST_RUNS, Work
from framework.kernels.cpu.host.records import Array, Ints
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import prefetch_near

LEAD = 40 << 10  # bytes


@inline
def forget(work: Work) -> None:
    work.runs_taken = work.runs_queued = work.run_at = work.run_end = work.backlog = 0


@inline
def _run(work: Work, number: int) -> Ints:
    """Its start and end. If the ring overflows, some lines are only fetched late."""
    return work.runs + 2 * (number & (MOST_RUNS - 1))


@inline
def heads_in_run(tensor: Array, heads: int, row_bytes: int) -> int:
    return heads if tensor.strides[2] == row_bytes else 1


@native
def queue(work: Work, tensor: Array, rows: Ints, count: int, heads: int, row_bytes: int) -> int:
    """Add these heads of the listed rows. Gives how many bytes are due before they are read."""
    together = heads_in_run(tensor, heads, row_bytes)
    for head in range(0, heads if count else 0, together):
        n = 0
        while n < count:
            start = end = rows[n]
            while n < count and rows[n] == end:
                n, end = n + 1, end + together * row_bytes
            run, shift = _run(work, work.runs_queued), head * tensor.strides[2]
            run[0], run[1] = start + shift, end + shift
            work.runs_queued += 1
    earlier, size = work.backlog, count * heads * row_bytes
    work.backlog += size
    return earlier + min(size, LEAD)


@inline
def advance(work: Work, size: int) -> None:
    at, end = work.run_at, work.run_end
    while size > 0:
        if at == end:
            if work.runs_taken == work.runs_queued:
                work.backlog = 0
                break
            run = _run(work, work.runs_taken)
            at, end = run[0], run[1]
            work.run_end, work.runs_taken = end, work.runs_taken + 1
        stop = min(end, at + size)
        size, work.backlog = size - (stop - at), work.backlog - (stop - at)
        for line in range(at, stop, CACHE_LINE):
            prefetch_near(line)
        prefetch_near(stop - 1)  # a misaligned run reaches into one more line
        at = stop
    work.run_at = at

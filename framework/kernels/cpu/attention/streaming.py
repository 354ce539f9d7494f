"""Prefetches a block of the narrow kernel's rows in the order of memory, a little at a time.

Products visit rows head by head, which main memory serves slowly. So one side of a block streams
into the cache while the side before it is multiplied.
"""

from framework.base.addresses import CACHE_LINE
from framework.kernels.cpu.attention.records import Work
from framework.kernels.cpu.host.records import Array, Ints
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import prefetch_near


@native
def aim(work: Work, tensor: Array, rows: Ints, count: int, heads: int, row_bytes: int) -> int:
    """Stream these heads of the listed rows. Gives how many bytes that is."""
    is_one_run = tensor.strides[2] == row_bytes
    work.stream_rows, work.stream_count, work.stream_head_stride = rows, count, tensor.strides[2]
    work.run_bytes = heads * row_bytes if is_one_run else row_bytes
    work.runs_left = count if is_one_run else count * heads
    work.next_run = work.run_shift = work.run_at = work.run_end = 0
    return count * heads * row_bytes


@inline
def advance(work: Work, size: int) -> None:
    at, end = work.run_at, work.run_end
    while size > 0:
        if at >= end:
            if work.runs_left == 0:
                break
            if work.next_run == work.stream_count:
                work.next_run, work.run_shift = 0, work.run_shift + work.stream_head_stride
            at = work.stream_rows[work.next_run] + work.run_shift
            end = work.run_end = at + work.run_bytes
            work.next_run, work.runs_left = work.next_run + 1, work.runs_left - 1
            prefetch_near(end - 1)  # a misaligned run reaches into one more line
        stop = min(end, at + size)
        size -= stop - at
        while at < stop:
            prefetch_near(at)
            at += CACHE_LINE
    work.run_at = at

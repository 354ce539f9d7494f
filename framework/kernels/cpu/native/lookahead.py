"""Rows that the wide kernels will soon need. Products fetch a few between their register tiles.

Users' rows lie too far apart for the processor's own prefetcher, and short sequences would
otherwise spend a quarter of their time waiting for them.
"""

from framework.kernels.cpu.attention_records import BLOCK, LOOKAHEAD_ROWS, Job, Work
from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.language import inline, native
from framework.kernels.cpu.native.memory import load, locate, prefetch, store
from framework.kernels.cpu.native.simd import lane_numbers
from framework.kernels.cpu.native.structs import given
from framework.kernels.cpu.records import CACHE_LINE, Array, Ints

# `work.ahead` is a stack of row addresses. Its first two cells hold its height and a row's bytes.
_HEIGHT, _ROW_BYTES, _ROWS = range(3)


@inline
def forget(job: Job, work: Work) -> None:
    work.ahead[_HEIGHT] = 0
    work.ahead[_ROW_BYTES] = max(job.plan.size, job.plan.value_size, 1) * build.STORED_BYTES


@native
def expect(work: Work, rows: Ints, count: int) -> None:
    ahead = work.ahead
    if ahead[_HEIGHT] + count + build.LANES <= LOOKAHEAD_ROWS:
        for n in range(0, count, build.LANES):
            store(ahead + (_ROWS + ahead[_HEIGHT] + n), load(rows + n))
        ahead[_HEIGHT] += count


@inline
def _expect_block_of(work: Work, tensor: Array, first: int, count: int) -> None:
    start = locate(tensor, work.sequence, work.key_start + first, work.key_head)
    for n in range(0, count, build.LANES):
        store(work.addresses + n, (lane_numbers() + n) * tensor.strides[1] + start)
    expect(work, work.addresses, count)


@native
def expect_block(job: Job, work: Work, block: int) -> None:
    count = min(BLOCK, work.key_length - block * BLOCK)
    if count > 0 and not given(job.block_table):
        _expect_block_of(work, job.value, block * BLOCK, count)
        _expect_block_of(work, job.key, block * BLOCK, count)


@inline
def fetch_some(ahead: Ints, lines: int) -> None:
    height, size = ahead[_HEIGHT], ahead[_ROW_BYTES]
    while lines > 0 and height:
        height -= 1
        start = ahead[_ROWS + height]
        for line in range(start & -CACHE_LINE, start + size, CACHE_LINE):
            prefetch(line)
            lines -= 1
    ahead[_HEIGHT] = height

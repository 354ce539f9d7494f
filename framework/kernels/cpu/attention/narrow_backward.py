"""Attention's backward pass when all the query rows of some key heads fit one narrow tile.

A key's gradients then come from that tile alone, so they go straight to their rows.
"""

from framework.kernels.cpu.attention.addressing import (
    block_keys,
    entry,
    is_next_listed,
    list_keys,
    list_later_keys,
    open_unit,
    open_work,
    query_rows,
    tile_in_slot,
)
from framework.kernels.cpu.attention.long_sums import carry_sums, is_due, settle_sums
from framework.kernels.cpu.attention.narrow import (
    add_weighted_rows,
    arrange_rows,
    dot_rows,
    load_queries,
    multiply_keys,
    stream_later_keys,
)
from framework.kernels.cpu.attention.records import BLOCK, Job, Tile, Work
from framework.kernels.cpu.attention.score_grads import (
    differentiate,
    is_needed,
    load_rows,
    put_query_grads,
)
from framework.kernels.cpu.attention.scores import open_tile
from framework.kernels.cpu.attention.visibility import next_patch, open_block
from framework.kernels.cpu.host.records import Array, Reals
from framework.kernels.cpu.matmul.packing import clear
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import load, locate, put, store
from framework.kernels.cpu.simd.rows import get, open_row
from framework.kernels.cpu.simd.structs import cancelled
from framework.kernels.cpu.simd.vectors import fma, real


@native
def _read_rows(
    job: Job, work: Work, tile: Tile, target: Reals, tensor: Array, factor: float
) -> None:
    addresses, _, size, stride = query_rows(work, tile, tensor)
    for lane in range(tile.count):
        row = open_row(addresses[lane], stride, size)
        for at in range(0, size, build.LANES):
            store(target + (lane * job.tiling.row + at), get(row, at) * factor)


@inline
def _put_sum(target: int, size: int, weights: Reals, rows: tuple[Reals, int], count: int) -> None:
    for at in range(0, size, build.LANES):
        total = real(0)
        for n in range(count):
            total = fma(load(rows[0] + (n * rows[1] + at)), weights[n], total)
        put(target + at * build.STORED_BYTES, total, size - at)


@native
def _put_block(job: Job, work: Work, tile: Tile, grad: Array, weights: Reals, lanes: Reals) -> None:
    """`grad = weights lanes` for the patch's keys, and 0 for the block's other keys."""
    (first, count), row, n = block_keys(work), job.tiling.row, 0
    rows, size, head_stride = tile.count // work.tile_heads, grad.shape[3], grad.strides[2]
    for key in range(first, first + count):
        is_listed = is_next_listed(job, work, n, key)
        terms = rows if is_listed and n >= work.key0 and n < work.key1 else 0
        target = locate(grad, work.sequence, work.key_start + key, work.key_head)
        for head in range(work.tile_heads):
            lane = head * rows
            factors = weights + (n * build.TILE + lane)
            _put_sum(target + head * head_stride, size, factors, (lanes + lane * row, row), terms)
        n += is_listed


@native
def _block(job: Job, work: Work, tile: Tile) -> None:
    keys, values = (job.key, work.key_rows), (job.value, work.value_rows)
    work.key0 = work.key1 = 0
    if tile.count and is_needed(job, work, tile):
        if work.count < 0:
            list_keys(job, work)
        if next_patch(job, work, tile):  # so few rows never make a second one
            multiply_keys(job, work, tile)
            list_later_keys(job, work, work.sequence, work.key_head, work.block + 1)
            work.later_heads = work.tile_heads
            ahead = stream_later_keys(job, work) // 2
            dot_rows(job, work, tile, work.score_grads, tile.out_grads, values, 1.0, ahead)
            differentiate(job, work, tile)
            add_weighted_rows(job, work, tile, work.score_grads, keys, ahead)
            if is_due(tile):
                carry_sums(job, tile)
    _put_block(job, work, tile, job.grads.key, work.score_grads, tile.query_rows)
    _put_block(job, work, tile, job.grads.value, work.scores, tile.out_grad_rows)


@native
def task(job: Job, index: int, scratch: int) -> None:
    tiling, work = job.tiling, open_work(job, index, scratch)
    rank, group = divmod(index, ceil_div(tiling.key_heads, tiling.tile_heads))
    tile = tile_in_slot(job, work, 0)
    tile.count, tile.is_blank, tile.matrix_bytes = 0, 0, tiling.matrix_bytes
    if open_unit(job, work, entry(job.order, rank, rank), group * tiling.tile_heads):
        open_tile(job, work, tile, 0)
        load_queries(job, work, tile)
        arrange_rows(job, work, tile, tile.out_grads, job.grads.out)
        _read_rows(job, work, tile, tile.query_rows, job.query, job.scale)
        _read_rows(job, work, tile, tile.out_grad_rows, job.grads.out, 1.0)
        load_rows(job, work, tile)
        clear(tile.sums, tile.count * tiling.row)
    work.end_block = ceil_div(work.key_length, BLOCK)
    for block in range(work.end_block):
        if cancelled(job):
            return
        open_block(job, work, block)
        _block(job, work, tile)
    if tile.count:
        settle_sums(job, tile)
        put_query_grads(job, work, tile)

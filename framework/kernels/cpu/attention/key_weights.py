"""Each key's weights, summed over a head's queries, into `job.out` as `[B, H, Sk]`.

A task owns a span of a unit's keys and takes the tiles that see it in order, so a sum depends on
neither the batch nor the threads. It adds them up as doubles, in its scratch memory.
"""

import math

from framework.kernels.cpu.attention import softmax, streaming
from framework.kernels.cpu.attention.addressing import (
    figure_rows,
    list_keys,
    list_later_keys,
    open_unit,
    open_work,
    tile_in_slot,
)
from framework.kernels.cpu.attention.narrow import stream_later_keys
from framework.kernels.cpu.attention.records import BLOCK, TILE_BYTES, Job, Tile, Work
from framework.kernels.cpu.attention.scores import finish_scores, open_chunk
from framework.kernels.cpu.attention.visibility import (
    FAINT,
    HIDDEN,
    classify,
    highest_score,
    next_patch,
    open_block,
    underflows,
)
from framework.kernels.cpu.host.records import Doubles, Reals, Vec
from framework.kernels.cpu.matmul.packing import transpose
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.elementary import exp
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import doubles_at, load, locate, reals_at, store
from framework.kernels.cpu.simd.structs import cancelled, given
from framework.kernels.cpu.simd.vectors import doubles, lane_numbers, real, where


@inline
def _after_tiles(job: Job, work: Work) -> int:
    return work.tiles_at + job.tiling.tiles * job.tiling.tile_bytes


@inline
def _by_lane(job: Job, work: Work) -> Reals:
    """A patch's scores as `[lane][key]`."""
    return reals_at(_after_tiles(job, work))


@inline
def _totals(job: Job, work: Work, head: int, first_key: int) -> Doubles:
    """A head's sums, by key. The span is followed by a block that vectors may run into."""
    start = (head - work.key_head * job.tiling.group) * (job.tiling.span + 1) * BLOCK
    return doubles_at(_after_tiles(job, work) + BLOCK * TILE_BYTES) + (start - first_key)


@native
def _open_rows(job: Job, work: Work, tile: Tile) -> None:
    """Afterwards a weight is `exp(score - maximum) * total`."""
    tile.has_queries = 0
    if not given(job.lse):
        softmax.resume(job, work, tile)
        return
    rows = figure_rows(work, tile, job.lse)
    for lane in range(tile.width):
        lse = reals_at(rows[lane])[0]
        tile.maximum[lane], tile.total[lane] = math.inf if lse == -math.inf else lse, 1.0


@inline
def _summed(tile: Tile, scores: Reals, first: int, end: int, step: int, keys: int) -> Vec:
    """The weights of some lanes, for a vector of keys of which only so many exist."""
    total, exists = real(0), lane_numbers() < keys
    for lane in range(first, end, step):
        score = where(exists, load(scores + lane * BLOCK), -math.inf)
        total += where(score == -math.inf, 0, exp(score - tile.maximum[lane]) * tile.total[lane])
    return total


@native
def _add_patch(job: Job, work: Work, tile: Tile, first_key: int) -> None:
    lane0, lane1, fold = work.lane0, min(work.lane1, tile.count), job.tiling.fold
    index, count = work.index + work.key0, work.key1 - work.key0
    rows = tile.count // work.tile_heads
    scores, patch = _by_lane(job, work), work.scores + (work.key0 * build.TILE + lane0)
    transpose(scores + lane0 * BLOCK, BLOCK, patch, build.TILE, count, lane1 - lane0)
    has_gaps = index[count - 1] - index[0] >= count
    # Among the lanes of a key head, its query heads take turns.
    for key_head in range(work.tile_heads):
        begin, end = max(lane0, key_head * rows), min(lane1, (key_head + 1) * rows)
        for first in range(begin, min(begin + fold, end)):
            totals = _totals(job, work, tile.head[first], first_key)
            for n in range(0, count, build.LANES):
                added = _summed(tile, scores + n, first, end, fold, count - n)
                if has_gaps:
                    store(work.factors, added)
                    for m in range(min(build.LANES, count - n)):
                        totals[index[n + m]] += work.factors[m]
                else:
                    store(totals + index[n], load(totals + index[n]) + doubles(added))


@native
def _take_block(job: Job, work: Work, tile: Tile, first_key: int) -> None:
    level = classify(job, work, tile)
    if level == HIDDEN:
        return
    if level <= FAINT and underflows(tile, tile.maximum, highest_score(job, work, tile, level)):
        return
    if work.count < 0:
        list_keys(job, work)
    while next_patch(job, work, tile):
        if not tile.has_queries:
            build.products.load_queries(job, work, tile)
        tile.has_queries = 1
        build.products.multiply_keys(job, work, tile)
        finish_scores(job, work, tile)
        _add_patch(job, work, tile, first_key)


@native
def _plan_to_stream(job: Job, work: Work, block: int) -> None:
    work.later_count, work.later_heads = 0, work.tile_heads
    if block < work.end_block:
        list_later_keys(job, work, work.sequence, work.key_head, block)


@native
def _chunk(job: Job, work: Work, first_tile: int, tiles: int, first_block: int) -> None:
    begin, end = open_chunk(job, work, first_tile, tiles)
    for slot in range(tiles):
        _open_rows(job, work, tile_in_slot(job, work, slot))
    work.end_block = min(end, first_block + job.tiling.span)
    begin = max(begin, first_block)
    if build.NARROW:
        _plan_to_stream(job, work, begin)
        streaming.advance(work, stream_later_keys(job, work))
    for block in range(begin, work.end_block):
        open_block(job, work, block)
        if build.NARROW:
            _plan_to_stream(job, work, block + 1)
        for slot in range(tiles):
            _take_block(job, work, tile_in_slot(job, work, slot), first_block * BLOCK)


@native
def task(job: Job, index: int, scratch: int) -> None:
    work, tiling = open_work(job, index, scratch), job.tiling
    # Under a causal mask the first keys are seen by the most queries, so they go first.
    split, unit = divmod(index, tiling.chunks)
    sequence, group = divmod(unit, ceil_div(tiling.key_heads, tiling.tile_heads))
    open_unit(job, work, sequence, group * tiling.tile_heads)
    first_key = split * tiling.span * BLOCK
    end_key = min(first_key + tiling.span * BLOCK, work.key_length)
    first_row = max(first_key - work.offset - job.right, 0)
    end_row = min(end_key - work.offset + job.left, work.query_length)
    is_mine = (work.query_length <= tiling.narrow_length) == build.NARROW
    if not (is_mine and first_key < end_key and first_row < end_row):
        return

    first_head, folds = work.key_head * tiling.group, tiling.group // tiling.fold
    end_head = first_head + work.tile_heads * tiling.group
    for head in range(first_head, end_head):
        totals = _totals(job, work, head, first_key)
        for key in range(first_key, end_key + build.LANES, build.LANES):
            store(totals + key, 0.0)
    lookahead.forget(work.ahead)
    tile = first_row * tiling.fold // build.TILE * folds
    end = ceil_div(end_row * tiling.fold, build.TILE) * folds
    while tile < end and not cancelled(job):
        _chunk(job, work, tile, min(tiling.tiles, end - tile), split * tiling.span)
        tile += tiling.tiles
    for head in range(first_head, end_head):
        totals = _totals(job, work, head, first_key)
        sums = reals_at(locate(job.out, sequence, head, work.key_start))
        whole = first_key + ((end_key - first_key) & -build.LANES)
        for key in range(first_key, whole, build.LANES):
            store(sums + key, load(totals + key))
        for key in range(whole, end_key):
            sums[key] = totals[key]

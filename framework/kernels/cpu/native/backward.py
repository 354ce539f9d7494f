"""Attention's backward pass, with the weights recomputed from each row's saved state.

With P the weights and G the dropout gains: dV = (P G)^T dO, dS = P (G dO V^T - delta),
dQ = scale dS K and dK = scale dS^T Q. In one phase, no two tasks share a query row or a key of a
unit, so every sum has a fixed order and needs no lock.
"""

from framework.kernels.cpu.attention_records import BLOCK, Job, Tile, Work
from framework.kernels.cpu.native import build, lookahead, softmax
from framework.kernels.cpu.native.addressing import (
    block_keys,
    column_stride,
    entry,
    expect_block,
    expect_tile,
    figure_rows,
    list_keys,
    listed_rows,
    mask_rows,
    open_unit,
    open_work,
    query_rows,
    tile_in_slot,
)
from framework.kernels.cpu.native.dropout import kept
from framework.kernels.cpu.native.elementary import exp
from framework.kernels.cpu.native.language import inline, native
from framework.kernels.cpu.native.matmul import matmul
from framework.kernels.cpu.native.memory import fetch, load, locate, reals_at, store
from framework.kernels.cpu.native.packing import (
    clear,
    operand,
    pack_lanes,
    pack_rows,
    pair_keys,
    pair_lanes,
    put_row,
    transpose,
    words,
)
from framework.kernels.cpu.native.scores import (
    add_weighted_keys,
    finish_scores,
    keys_times_lanes,
    open_chunk,
    pack_queries,
)
from framework.kernels.cpu.native.simd import fma, lane_sum, real, where
from framework.kernels.cpu.native.structs import cancelled, given
from framework.kernels.cpu.native.visibility import (
    FAINT,
    HIDDEN,
    classify,
    next_patch,
    open_block,
    underflows,
)
from framework.kernels.cpu.records import Reals


@inline
def _query_sums(job: Job, work: Work, tile: Tile) -> Reals:
    plan = job.plan
    if plan.parts == 1:
        return tile.sums
    unit = work.sequence * plan.key_heads + work.key_head
    return reals_at(locate(job.grads.query_sums, unit, tile.number, 0))


@native
def _load_tile(job: Job, work: Work, tile: Tile) -> None:
    grads, row, size = job.grads, job.plan.row, job.plan.value_size
    pack_queries(job, work, tile)
    pack_rows(tile.query_rows, row, query_rows(work, tile, job.query))
    rows = query_rows(work, tile, grads.out)
    pack_lanes(tile.out_grads, work.spare, row, rows)
    pack_rows(tile.out_grad_rows, row, rows)

    # delta = dO . O, less the gradient of the log-sum-exp.
    out, stride = job.out, grads.out.strides[3]
    for lane in range(tile.count):
        out_row = locate(out, work.sequence, work.query_start + tile.row[lane], tile.head[lane])
        total = real(0)
        for at in range(0, size, build.LANES):
            x = fetch(out_row + at * out.strides[3], out.strides[3], size - at)
            total = fma(x, fetch(rows[0][lane] + at * stride, stride, size - at), total)
        tile.delta[lane] = lane_sum(total)
    if given(grads.lse):
        cells = figure_rows(work, tile, grads.lse)
        for lane in range(tile.count):
            tile.delta[lane] -= reals_at(cells[lane])[0]
    softmax.resume(job, work, tile)
    if job.phase == 0:
        clear(_query_sums(job, work, tile), job.plan.size * build.TILE)
    if job.phase == 0 and given(grads.delta):
        cells = figure_rows(work, tile, grads.delta)
        for lane in range(tile.count):
            reals_at(cells[lane])[0] = tile.delta[lane]


@native
def _score_gradients(job: Job, work: Work, tile: Tile) -> None:
    """Turn scores into weights after dropout, and the weights' gradients into the scores'."""
    index, drops, threshold, gain = (
        work.index,
        given(job.seed_offset),
        job.threshold,
        real(job.gain),
    )
    for lane in range(work.lane0, work.lane1, build.LANES):
        shift, reciprocal = load(tile.maximum + lane), load(tile.total + lane)
        low, high, delta = (
            load(tile.random_low + lane),
            load(tile.random_high + lane),
            load(tile.delta + lane),
        )
        scores, grads = work.scores + lane, work.score_grads + lane
        for n in range(work.key0, (work.key1 + 3) & -4):
            at = n * build.TILE
            weight = exp(load(scores + at) - shift) * reciprocal
            dropped = weight
            if drops:
                dropped = where(kept(low, high, index[n], threshold), weight * gain, 0)
                store(grads + at, dropped * load(grads + at) - weight * delta)
            else:
                store(grads + at, weight * (load(grads + at) - delta))
            store(scores + at, dropped)


@native
def _add_mask_gradient(job: Job, work: Work, tile: Tile) -> None:
    mask, rows, index, grads = job.grads.mask, work.addresses, work.index, work.score_grads
    mask_rows(rows, work, tile, mask)
    stride, copy = column_stride(mask), work.task * job.grads.mask_copy_bytes
    if mask.shape[1] == 1 and mask.shape[2] == 1:
        for n in range(work.key0, work.key1):
            total = real(0)
            for lane in range(work.lane0, work.lane1, build.LANES):
                total += load(grads + (n * build.TILE + lane))
            reals_at(rows[0] + copy + index[n] * stride)[0] += lane_sum(total)
        return
    for lane in range(work.lane0, min(work.lane1, tile.count)):
        for n in range(work.key0, work.key1):
            reals_at(rows[lane] + copy + index[n] * stride)[0] += grads[n * build.TILE + lane]


@native
def _add_weighted_lanes(
    job: Job,
    work: Work,
    tile: Tile,
    sums: Reals,
    weights: Reals,
    rows: Reals,
    size: int,
) -> None:
    """`sums[key][feature] += weights rows`, summed over the patch's lanes."""
    row = job.plan.row
    matmul(
        (sums + work.key0 * row, row),
        (pair_lanes(work.pairs, weights, work), build.TILE, 1),
        (rows + words(work.lane0) * row, row),
        work.key1 - work.key0,
        size,
        words(min(work.lane1, tile.count) - work.lane0),
        1.0,
        True,
        work.ahead,
    )


@native
def _patch(job: Job, work: Work, tile: Tile) -> None:
    size, value_size, scale = job.plan.size, job.plan.value_size, job.scale
    scores, grads = work.scores, work.score_grads
    keys, values = (work.keys_at, work.keys_row), (work.values_at, work.values_row)
    keys_times_lanes(work, scores, keys, tile.queries, size, scale)
    if build.hook.CHANGES_SCORES:
        for at in range(work.key0 * build.TILE, work.key1 * build.TILE, build.LANES):
            store(work.raw_scores + at, load(scores + at))
    finish_scores(job, work, tile)
    keys_times_lanes(work, grads, values, tile.out_grads, value_size, 1.0)
    _score_gradients(job, work, tile)
    _add_weighted_lanes(job, work, tile, work.value_grads, scores, tile.out_grad_rows, value_size)
    if given(job.grads.mask):
        _add_mask_gradient(job, work, tile)
    for lane in range(work.lane0, work.lane1, build.LANES):
        build.hook.score_grad(job, work, tile, lane)
    _add_weighted_lanes(job, work, tile, work.key_grads, grads, tile.query_rows, size)
    if build.PAIRED:
        keys = work.keys_by_rows, job.plan.row
    add_weighted_keys(
        work, _query_sums(job, work, tile), keys, pair_keys(work.pairs, grads, work), size
    )


@inline
def _sums_row(job: Job) -> tuple[int, int]:
    """Where a key's value gradient starts in its row of sums, and the row's length."""
    split = (job.plan.size + 15) & -16
    return split, split + ((job.plan.value_size + 15) & -16)


@inline
def _add_row(target: Reals, source: Reals, size: int) -> None:
    for at in range(0, size, build.LANES):
        store(target + at, load(target + at) + load(source + at))


@native
def _block(job: Job, work: Work, tiles: int) -> None:
    """Leaves the listed keys' gradients in `work`, if it packs the block."""
    row = job.plan.row
    for slot in range(tiles):
        tile = tile_in_slot(job, work, slot)
        level = classify(job, work, tile)
        if level == HIDDEN or (level <= FAINT and underflows(job, work, tile, level)):
            continue
        if not work.is_packed:
            if work.count < 0:
                list_keys(job, work)
            keys = listed_rows(work, work.key_rows, job.key)
            work.keys_at, work.keys_row = operand(work, work.keys, row, keys, False)
            if build.PAIRED:
                pack_rows(work.keys_by_rows, row, keys)
            values = listed_rows(work, work.value_rows, job.value)
            work.values_at, work.values_row = operand(work, work.values, row, values, False)
            clear(work.key_grads, keys[1] * row)
            clear(work.value_grads, keys[1] * row)
            work.is_packed = 1
            expect_block(job, work, work.block + job.plan.parts)
        while next_patch(job, work, tile):
            _patch(job, work, tile)


@inline
def _put_key(job: Job, work: Work, key: int, key_grad: Reals, value_grad: Reals) -> None:
    grads, row = job.grads, work.key_start + key
    put_row(
        locate(grads.key, work.sequence, row, work.key_head), key_grad, job.plan.size, job.scale
    )
    put_row(
        locate(grads.value, work.sequence, row, work.key_head), value_grad, job.plan.value_size, 1.0
    )


@native
def _add_block(job: Job, work: Work, key_sums: Reals) -> None:
    row, (split, length) = job.plan.row, _sums_row(job)
    for n in range(work.count if work.is_packed else 0):
        sums = key_sums + work.index[n] * length
        _add_row(sums, work.key_grads + n * row, job.plan.size)
        _add_row(sums + split, work.value_grads + n * row, job.plan.value_size)


@native
def _put_block(job: Job, work: Work) -> None:
    """For a unit that is one chunk, whose block has nothing more to add."""
    (first, count), row, zeros, n = block_keys(work), job.plan.row, work.spare, 0
    clear(zeros, row)
    for key in range(first, first + count):
        if work.is_packed and n < work.count and work.index[n] == key:
            _put_key(job, work, key, work.key_grads + n * row, work.value_grads + n * row)
            n += 1
        else:
            _put_key(job, work, key, zeros, zeros)


@native
def _chunk(
    job: Job, work: Work, first_tile: int, tiles: int, key_part: int, key_sums: Reals
) -> None:
    plan = job.plan
    begin, end = open_chunk(job, work, first_tile, tiles)
    lookahead.forget(work.ahead)
    for slot in range(tiles):
        tile = tile_in_slot(job, work, slot)
        _load_tile(job, work, tile)
        expect_tile(work, tile, job.grads.query)
    if work.is_one_chunk:
        begin, end = 0, (work.key_length + BLOCK - 1) // BLOCK
    for block in range(begin + (key_part - begin) % plan.parts, end, plan.parts):
        if cancelled(job):
            return
        open_block(job, work, block)
        _block(job, work, tiles)
        if work.is_one_chunk:
            _put_block(job, work)
        else:
            _add_block(job, work, key_sums)
    for slot in range(tiles if job.phase == plan.parts - 1 else 0):
        tile = tile_in_slot(job, work, slot)
        transpose(
            work.spare, plan.row, _query_sums(job, work, tile), build.TILE, plan.size, tile.width
        )
        rows = query_rows(work, tile, job.grads.query)[0]
        for lane in range(tile.count):
            put_row(rows[lane], work.spare + lane * plan.row, plan.size, job.scale)


@native
def _cell(job: Job, work: Work, tiles: int, part: int, key_sums: Reals) -> None:
    """One part of a unit's chunks against one part of its blocks."""
    plan = job.plan
    work.is_one_chunk = plan.parts == 1 and 0 < tiles <= plan.tiles
    parts, (split, length) = plan.parts, _sums_row(job)
    key_part, blocks = (part + job.phase) % parts, (work.key_length + BLOCK - 1) // BLOCK
    if work.is_one_chunk:
        blocks = 0  # no block goes through `key_sums`
    for block in range(key_part, blocks if job.phase == 0 else 0, parts):
        work.block = block
        first, count = block_keys(work)
        clear(key_sums + first * length, count * length)
    for chunk in range((tiles + plan.tiles - 1) // plan.tiles):
        # Dealt back and forth, so that parts cost the same under a causal mask.
        turn = chunk % (2 * parts)
        if min(turn, 2 * parts - 1 - turn) == part and not cancelled(job):
            first = chunk * plan.tiles
            _chunk(job, work, first, min(plan.tiles, tiles - first), key_part, key_sums)
    for block in range(key_part, blocks if job.phase == parts - 1 else 0, parts):
        work.block = block
        first, count = block_keys(work)
        for key in range(first, first + count):
            _put_key(job, work, key, key_sums + key * length, key_sums + (key * length + split))


@native
def task(job: Job, index: int, scratch: int) -> None:
    plan, work = job.plan, open_work(job, index, scratch)
    for number in range(index // plan.parts, plan.sequences * plan.key_heads, plan.slices):
        rank, key_head = divmod(number, plan.key_heads)
        tiles = open_unit(job, work, entry(job.order, rank, rank), key_head)
        key_sums = reals_at(work.tiles_at + plan.tiles * plan.tile_bytes)
        if plan.parts > 1:
            key_sums = reals_at(locate(job.grads.key_sums, number, 0, 0))
        _cell(job, work, tiles, index % plan.parts, key_sums)

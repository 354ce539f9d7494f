"""Attention's backward pass when a key head has many query rows. `score_grads` has the maths.

In one phase, no two tasks share a query row or a key of a unit, so every sum has a fixed order and
needs no lock.
"""

from framework.kernels.cpu.attention import int16_noise
from framework.kernels.cpu.attention.addressing import (
    block_keys,
    entry,
    expect_block,
    expect_rows,
    expect_tile,
    is_next_listed,
    list_keys,
    open_unit,
    open_work,
    tile_in_slot,
)
from framework.kernels.cpu.attention.long_sums import add_to, carry, carry_sums, is_due, settle_sums
from framework.kernels.cpu.attention.records import BLOCK, KEY_SUM_TERMS, Job, Tile, Work
from framework.kernels.cpu.attention.score_grads import (
    differentiate,
    is_needed,
    load_rows,
    put_query_grads,
)
from framework.kernels.cpu.attention.scores import (
    open_chunk,
)
from framework.kernels.cpu.attention.visibility import (
    first_kept,
    next_patch,
    open_block,
)
from framework.kernels.cpu.host.records import Ints, Reals
from framework.kernels.cpu.matmul.packing import (
    clear,
    put_row,
)
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import address_of, ints_at, locate, reals_at
from framework.kernels.cpu.simd.rows import list_evenly
from framework.kernels.cpu.simd.structs import cancelled


@native
def _close_tile(job: Job, work: Work, tile: Tile) -> None:
    """Write the tile's query gradients, or keep their sums for the next phase."""
    tiling, size = job.tiling, tile.count * job.tiling.row
    settle_sums(job, tile)
    if tiling.parts > 1:
        unit = work.sequence * tiling.key_heads + work.key_head
        earlier = reals_at(locate(job.grads.query_sums, unit, tile.number, 0))
        if job.phase < tiling.parts - 1:
            carry(earlier, tile.sums, size, job.phase == 0)
            return
        add_to(tile.sums, earlier, size)
    if build.INT16:
        int16_noise.add_queries(job, work, tile)
    put_query_grads(job, work, tile)


@native
def _load_tile(job: Job, work: Work, tile: Tile) -> None:
    build.products.load_for_gradients(job, work, tile)
    load_rows(job, work, tile)
    clear(tile.sums, tile.count * job.tiling.row)


@inline
def _value_sums(job: Job, sums: Reals) -> Reals:
    """A key's row of sums holds its key's gradient, and then its value's."""
    return sums + ((job.tiling.size + 15) & -16)


@native
def _patch(job: Job, work: Work, tile: Tile, sums: Reals) -> None:
    build.products.multiply_keys_and_values(job, work, tile)
    differentiate(job, work, tile)
    build.products.add_gradients(job, work, tile, sums, _value_sums(job, sums))
    if is_due(tile):
        carry_sums(job, tile)


@native
def _pack_block(job: Job, work: Work, sums: Reals) -> None:
    tiling = job.tiling
    if work.count < 0:
        list_keys(job, work)
    build.products.pack_for_gradients(job, work)
    work.is_packed = 1
    expect_block(job, work, work.block + tiling.parts)
    if not work.is_one_chunk:
        list_evenly(
            work.addresses, address_of(sums), work.count, tiling.sums_row * build.REAL_BYTES
        )
        lookahead.expect(
            work.ahead, work.addresses, work.count, 0, tiling.sums_row * build.REAL_BYTES
        )


@inline
def _additions(job: Job, sums: Reals) -> Ints:
    """How many tiles have added to a block's sums. It lies in the gap after their first row."""
    return ints_at(address_of(sums + job.tiling.sums_row) - 8)


@inline
def _carried(job: Job, sums: Reals) -> Reals:
    """Where a block's sums are carried to. See `schedule.key_sums_shape`."""
    return sums + ((job.tiling.key_length + BLOCK - 1) & -BLOCK) * job.tiling.sums_row


@native
def _block(job: Job, work: Work, tiles: int, sums: Reals) -> None:
    """Add to `sums`, which has a row for each listed key."""
    for slot in range(tiles):
        tile = tile_in_slot(job, work, slot)
        if not is_needed(job, work, tile):
            continue
        if not work.is_packed:
            _pack_block(job, work, sums)
        while next_patch(job, work, tile):
            _patch(job, work, tile, sums)
        additions = _additions(job, sums)
        count = additions[0] + 1
        if count % KEY_SUM_TERMS == 0:
            additions[0] = 0  # it lies among the sums
            carry(_carried(job, sums), sums, BLOCK * job.tiling.sums_row, count == KEY_SUM_TERMS)
        additions[0] = count


@native
def _put_block(job: Job, work: Work, sums: Reals) -> None:
    tiling, grads, (first, count), zeros, n = job.tiling, job.grads, block_keys(work), work.spare, 0
    scale = job.scale if build.PAIRED else 1.0  # other queries were packed with it
    clear(zeros, tiling.sums_row)
    if _additions(job, sums)[0] >= KEY_SUM_TERMS:
        add_to(sums, _carried(job, sums), BLOCK * tiling.sums_row)
    for key in range(first, first + count):
        is_listed = is_next_listed(job, work, n, key)
        source, row = sums + n * tiling.sums_row if is_listed else zeros, work.key_start + key
        put_row(locate(grads.key, work.sequence, row, work.key_head), source, tiling.size, scale)
        target = locate(grads.value, work.sequence, row, work.key_head)
        put_row(target, _value_sums(job, source), tiling.value_size, 1.0)
        n += is_listed


@inline
def _open_sums(job: Job, work: Work, unit_sums: Reals, block: int) -> Reals:
    """Open a block, and give its sums. In a unit of one chunk, all blocks use the same memory."""
    open_block(job, work, block)
    return unit_sums + (0 if work.is_one_chunk else block * BLOCK * job.tiling.sums_row)


@native
def _chunk(
    job: Job, work: Work, first_tile: int, tiles: int, key_part: int, unit_sums: Reals
) -> None:
    tiling = job.tiling
    begin, end = open_chunk(job, work, first_tile, tiles)
    lookahead.forget(work.ahead)
    for slot in range(tiles):
        tile = tile_in_slot(job, work, slot)
        _load_tile(job, work, tile)
        expect_tile(work, tile, job.grads.query)
    if work.is_one_chunk:
        begin, end = 0, ceil_div(work.key_length, BLOCK)
    block = begin + (key_part - begin) % tiling.parts
    while block < end:
        if cancelled(job):
            return
        sums = _open_sums(job, work, unit_sums, block)
        if work.is_one_chunk:
            clear(sums, block_keys(work)[1] * tiling.sums_row)
            expect_rows(work, job.grads.key, block)
            expect_rows(work, job.grads.value, block)
        _block(job, work, tiles, sums)
        if work.is_one_chunk:
            _put_block(job, work, sums)
        block += tiling.parts
        if build.hook.HIDES and not (work.is_packed or work.is_one_chunk):
            top, last = tile_in_slot(job, work, 0), tile_in_slot(job, work, tiles - 1)
            kept = first_kept(job, work, top, last, block, end)
            block = kept + (key_part - kept) % tiling.parts
    for slot in range(tiles):
        _close_tile(job, work, tile_in_slot(job, work, slot))


@native
def _cell(job: Job, work: Work, tiles: int, part: int, unit_sums: Reals) -> None:
    """One part of a unit's chunks against one part of its blocks."""
    tiling, parts = job.tiling, job.tiling.parts
    work.is_one_chunk = parts == 1 and 0 < tiles <= tiling.tiles
    key_part = (part + job.phase) % parts
    blocks = 0 if work.is_one_chunk else ceil_div(work.key_length, BLOCK)
    for block in range(key_part, blocks if job.phase == 0 else 0, parts):
        clear(_open_sums(job, work, unit_sums, block), BLOCK * tiling.sums_row)
    for chunk in range(ceil_div(tiles, tiling.tiles)):
        # Dealt back and forth, so that parts cost the same under a causal mask.
        turn = chunk % (2 * parts)
        if min(turn, 2 * parts - 1 - turn) == part and not cancelled(job):
            first = chunk * tiling.tiles
            _chunk(job, work, first, min(tiling.tiles, tiles - first), key_part, unit_sums)
    for block in range(key_part, blocks if job.phase == parts - 1 else 0, parts):
        _put_block(job, work, _open_sums(job, work, unit_sums, block))


@native
def task(job: Job, index: int, scratch: int) -> None:
    tiling, work = job.tiling, open_work(job, index, scratch)
    units = tiling.sequences * tiling.key_heads
    if build.INT16:
        int16_noise.begin(work)
    for first in range(index // tiling.parts * tiling.grain, units, tiling.slices * tiling.grain):
        for number in range(first, min(first + tiling.grain, units)):
            rank, key_head = divmod(number, tiling.key_heads)
            tiles = open_unit(job, work, entry(job.order, rank, rank), key_head)
            unit_sums = reals_at(work.tiles_at + tiling.tiles * tiling.tile_bytes)
            if tiling.parts > 1:
                unit_sums = reals_at(locate(job.grads.key_sums, number, 0, 0))
            _cell(job, work, tiles, index % tiling.parts, unit_sums)
    if build.INT16:
        int16_noise.end(job, work)

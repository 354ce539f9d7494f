"""Forward for sequences with few queries. A task has tiles from each of several sequences.

They take their blocks in turn, so the pages of a prefix that they share come from memory once.
"""

from framework.kernels.cpu.attention import attend, streaming
from framework.kernels.cpu.attention.addressing import (
    list_later_keys,
    open_unit,
    open_work,
    tile_in_slot,
)
from framework.kernels.cpu.attention.narrow import stream_later_keys
from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.attention.scores import open_tile
from framework.kernels.cpu.attention.visibility import HIDDEN, classify, first_kept, open_block
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.structs import cancelled


@inline
def _enter(job: Job, work: Work, tile: Tile) -> None:
    open_unit(job, work, tile.place, tile.part)
    work.tile_heads = tile.key_heads


@native
def _open_tiles(job: Job, work: Work, run: int, group: int, split: int, turn: int) -> int:
    """Gives how many there are. A sequence with more rows needs more turns for a group of heads."""
    tiling, tiles = job.tiling, 0
    end_head = min((group + 1) * tiling.tile_heads, tiling.key_heads)
    for sequence in range(run * tiling.tiles, min((run + 1) * tiling.tiles, tiling.sequences)):
        open_unit(job, work, sequence, 0)
        if not 0 < work.query_length <= tiling.narrow_length:
            continue
        fitting = build.TILE  # `dot_tile` writes a head's lanes up to a power of two
        while fitting * work.query_length * tiling.group > build.TILE:
            fitting >>= 1
        first = group * tiling.tile_heads + turn * tiling.head_tiles * fitting
        for head in range(first, min(first + tiling.head_tiles * fitting, end_head), fitting):
            tile = tile_in_slot(job, work, tiles)
            tile.place, tile.part, tile.key_heads = sequence, head, min(fitting, end_head - head)
            _enter(job, work, tile)
            open_tile(job, work, tile, 0)
            attend.begin(job, work, tile, 1, split)
            tile.block, tiles = tile.first_block, tiles + 1
    return tiles


@native
def _plan_next(job: Job, work: Work, tiles: int, slot: int) -> None:
    """List the keys of the first tile after this slot that has a block left."""
    work.later_count = 0
    for later in range(slot + 1, slot + 1 + tiles * job.tiling.streams):
        tile = tile_in_slot(job, work, later - tiles if later >= tiles else later)
        if not tile.is_done and tile.block < tile.end_block:
            list_later_keys(job, work, tile.place, tile.part, tile.block)
            work.later_heads = tile.key_heads
            return


@native
def _step(job: Job, work: Work, tiles: int, slot: int) -> None:
    """A tile's next block, or its conclusion."""
    tile = tile_in_slot(job, work, slot)
    _enter(job, work, tile)
    if tile.block >= tile.end_block:
        attend.conclude(job, work, tile)
        tile.block = tile.first_block
        return
    open_block(job, work, tile.block)
    level = classify(job, work, tile)
    tile.block += 1
    if level == HIDDEN:
        if build.hook.HIDES:
            tile.block = first_kept(job, work, tile, tile, tile.block, tile.end_block)
    elif not attend.puts_off(job, work, tile, level):
        _plan_next(job, work, tiles, slot)
        attend.take_block(job, work, tile)


@native
def task(job: Job, index: int, scratch: int) -> None:
    work, tiling = open_work(job, index, scratch), job.tiling
    chunk, split = divmod(index, tiling.splits)
    run, group = divmod(chunk, ceil_div(tiling.key_heads, tiling.tile_heads))
    for turn in range(tiling.tile_heads):
        tiles = _open_tiles(job, work, run, group, split, turn)
        if tiles == 0:
            return
        _plan_next(job, work, tiles, -1)
        streaming.advance(work, stream_later_keys(job, work))
        is_busy = True
        while is_busy and not cancelled(job):
            is_busy = False
            for slot in range(tiles):
                if not tile_in_slot(job, work, slot).is_done:
                    _step(job, work, tiles, slot)
                    is_busy = True

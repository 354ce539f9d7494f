"""The wide kernel's forward pass. A task is a chunk of query tiles and a range of key blocks."""

from framework.kernels.cpu.attention import attend
from framework.kernels.cpu.attention.addressing import (
    entry,
    expect_block,
    expect_tile,
    open_unit,
    open_work,
    place_tile,
    tile_in_slot,
)
from framework.kernels.cpu.attention.records import BLOCK, Job, Work
from framework.kernels.cpu.attention.scores import open_chunk
from framework.kernels.cpu.attention.visibility import HIDDEN, classify, first_kept, open_block
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.language import native
from framework.kernels.cpu.simd.memory import ints_at
from framework.kernels.cpu.simd.structs import cancelled, given


@native
def _open_task(job: Job, work: Work, number: int) -> tuple[int, int]:
    """Open the unit of the chunk with this number. Gives its first tile, and the unit's tiles."""
    tiling = job.tiling
    sequence, within = divmod(number, tiling.key_heads * tiling.unit_chunks)
    chunks = tiling.unit_chunks
    if given(job.task_ends):
        ends, low, high = ints_at(job.task_ends.data), 0, tiling.sequences - 1
        while low < high:
            middle = (low + high) >> 1
            low, high = (low, middle) if number < ends[middle] else (middle + 1, high)
        first = ends[low - 1] if low else 0
        sequence, within, chunks = (
            entry(job.order, low, 0),
            number - first,
            (ends[low] - first) // tiling.key_heads,
        )
    tiles = open_unit(job, work, sequence, within // chunks)
    # Late rows see the most keys under a causal mask, so they go first.
    first_tile = (chunks - 1 - within % chunks) * tiling.tiles
    return first_tile, tiles if work.query_length > tiling.narrow_length else 0


@native
def _sweep(job: Job, work: Work, tiles: int) -> bool:
    """Take the blocks of the tiles that are not done, and conclude. Gives whether all are done."""
    block, end = work.key_length, 0
    for slot in range(tiles):
        tile = tile_in_slot(job, work, slot)
        if not tile.is_done:
            block, end = min(block, tile.first_block), max(end, tile.end_block)
    work.end_block = end
    while block < end and not cancelled(job):
        open_block(job, work, block)
        is_seen = False
        for slot in range(tiles):
            tile = tile_in_slot(job, work, slot)
            level = HIDDEN if tile.is_done else classify(job, work, tile)
            is_seen |= level != HIDDEN
            if level != HIDDEN and not attend.puts_off(job, work, tile, level):
                if block + 1 >= tile.end_block:
                    expect_tile(work, tile, job.out)
                attend.take_block(job, work, tile)
        block += 1
        if build.hook.HIDES and not is_seen:
            first, last = tile_in_slot(job, work, 0), tile_in_slot(job, work, tiles - 1)
            block = first_kept(job, work, first, last, block, end)
    is_done = True
    for slot in range(tiles):
        tile = tile_in_slot(job, work, slot)
        if not tile.is_done:
            attend.conclude(job, work, tile)
        is_done &= tile.is_done != 0
    return is_done


@native
def _expect_chunk(job: Job, work: Work, number: int) -> None:
    tile = tile_in_slot(job, work, 0)
    place_tile(job, work, tile, _open_task(job, work, number)[0])
    expect_block(job, work, max(tile.first_row + work.offset - job.left, 0) // BLOCK)
    expect_tile(work, tile, job.query)


@native
def _chunk(job: Job, work: Work, index: int) -> None:
    number, split = divmod(index, job.tiling.splits)
    first_tile, unit_tiles = _open_task(job, work, number)
    tiles = min(job.tiling.tiles, unit_tiles - first_tile)
    open_chunk(job, work, first_tile, tiles)
    # A tile's queries are packed at its first block, and fetched during the tiles before it.
    for slot in range(tiles - 1, -1, -1):
        tile = tile_in_slot(job, work, slot)
        tile.place, tile.part = number, slot
        attend.begin(job, work, tile, unit_tiles, split)
        if slot:
            expect_tile(work, tile, job.query)
    while not _sweep(job, work, tiles):
        pass


@native
def task(job: Job, index: int, scratch: int) -> None:
    work, tiling = open_work(job, index, scratch), job.tiling
    end = min(
        (index + 1) * tiling.grain,
        entry(job.task_ends, tiling.sequences - 1, tiling.chunks) * tiling.splits,
    )
    for number in range(index * tiling.grain, end):
        lookahead.forget(work.ahead)
        if number + 1 < end:
            _expect_chunk(job, work, number + 1)
        _chunk(job, work, number)

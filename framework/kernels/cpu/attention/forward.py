"""Attention's forward pass. A task is a chunk of query tiles against a range of key blocks."""

from framework.kernels.cpu.attention import softmax
from framework.kernels.cpu.attention.addressing import (
    entry,
    expect_block,
    expect_tile,
    list_keys,
    open_unit,
    open_work,
    place_tile,
    tile_in_slot,
)
from framework.kernels.cpu.attention.long_sums import is_due
from framework.kernels.cpu.attention.records import BLOCK, Job, Tile, Work
from framework.kernels.cpu.attention.scores import finish_scores, open_chunk
from framework.kernels.cpu.attention.visibility import (
    FAINT,
    HIDDEN,
    classify,
    first_kept,
    next_patch,
    open_block,
    underflows,
)
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.dropout import kept
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import atomic_add, ints_at, load, locate, reals_at, store
from framework.kernels.cpu.simd.structs import cancelled, given
from framework.kernels.cpu.simd.vectors import where


@native
def _open_task(job: Job, work: Work, number: int) -> tuple[int, int]:
    """Open the unit of the chunk with this number. Gives its first tile and how many it has."""
    tiling = job.tiling
    groups = ceil_div(tiling.key_heads, tiling.tile_heads)
    sequence, within = divmod(number, groups * tiling.unit_chunks)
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
            (ends[low] - first) // groups,
        )
    tiles = open_unit(job, work, sequence, within // chunks * tiling.tile_heads)
    # Late rows see the most keys under a causal mask, so they go first.
    first_tile = (chunks - 1 - within % chunks) * tiling.tiles
    return first_tile, min(tiling.tiles, tiles - first_tile)


@native
def _drop(job: Job, work: Work, tile: Tile) -> None:
    index, threshold = work.index, job.threshold
    for lane in range(work.lane0, work.lane1, build.LANES):
        low, high, column = (
            load(tile.random_low + lane),
            load(tile.random_high + lane),
            work.scores + lane,
        )
        for n in range(work.key0, work.key1):
            at = column + n * build.TILE
            store(at, where(kept(low, high, index[n], threshold), load(at), 0))


@native
def _sweep(job: Job, work: Work, tiles: int, first: int, end: int, faint: bool) -> bool:
    """Attend to the faint blocks, or to the others. Gives whether there are faint ones."""
    found_faint, block = False, first
    while block < end and not cancelled(job):
        open_block(job, work, block)
        is_seen = False
        for slot in range(tiles):
            tile = tile_in_slot(job, work, slot)
            level = classify(job, work, tile)
            if level == HIDDEN:
                continue
            found_faint, is_seen = found_faint | (level <= FAINT), True
            if (level <= FAINT) != faint or (faint and underflows(job, work, tile, level)):
                continue
            if work.count < 0:
                list_keys(job, work)
            if not build.NARROW and (block + 1) * BLOCK >= min(tile.end, end * BLOCK):
                expect_tile(work, tile, job.out)
            while next_patch(job, work, tile):
                if tile.is_blank:
                    build.products.load_queries(job, work, tile)
                build.products.multiply_keys(job, work, tile)
                finish_scores(job, work, tile)
                softmax.update(job, work, tile)
                if given(job.seed_offset):
                    _drop(job, work, tile)
                build.products.add_values(job, work, tile)
                tile.is_blank = 0
                if is_due(tile):
                    softmax.carry_state(job, work, tile)
        block += 1
        if build.hook.HIDES and not is_seen:
            block = first_kept(job, work, tiles, block, end)
    return found_faint


@inline
def _partial(job: Job, task: int, slot: int) -> Reals:
    return reals_at(locate(job.partials, task, slot, 0))


@native
def _expect_chunk(job: Job, work: Work, number: int) -> None:
    tile = tile_in_slot(job, work, 0)
    place_tile(job, work, tile, _open_task(job, work, number)[0])
    expect_block(job, work, max(tile.first_row + work.offset - job.left, 0) // BLOCK)
    expect_tile(work, tile, job.query)


@native
def _chunk(job: Job, work: Work, index: int) -> None:
    splits = job.tiling.splits
    number, split = divmod(index, splits)
    first_tile, tiles = _open_task(job, work, number)
    begin, end = open_chunk(job, work, first_tile, tiles)
    # A tile's queries are packed at its first block, and fetched during the tiles before it.
    for slot in range(tiles - 1, -1, -1):
        tile = tile_in_slot(job, work, slot)
        softmax.start(job, tile, split == 0)
        if slot:
            expect_tile(work, tile, job.query)

    # Faint blocks come last, when the rows' maxima can show that they do not matter.
    first, end = (
        begin + (end - begin) * split // splits,
        begin + (end - begin) * (split + 1) // splits,
    )
    work.end_block = end
    for faint in range(2):
        if not _sweep(job, work, tiles, first, end, faint == 1):
            break

    for slot in range(tiles):
        tile = tile_in_slot(job, work, slot)
        softmax.fill_blank(job, tile)
        softmax.settle_state(job, work, tile)
        if splits == 1:
            softmax.finish(job, work, tile, tile.maximum, tile.total, tile.sums)
        else:
            softmax.save(job, tile, _partial(job, index, slot))
    # The split that ends last merges them all, in a fixed order.
    if splits > 1 and atomic_add(ints_at(job.arrivals.data) + number, 1) == splits - 1:
        for slot in range(tiles):
            tile, whole = tile_in_slot(job, work, slot), _partial(job, number * splits, slot)
            for other in range(1, splits):
                softmax.merge(job, work, tile, whole, _partial(job, number * splits + other, slot))
            softmax.finish(job, work, tile, whole, whole + build.TILE, whole + 2 * build.TILE)


@native
def task(job: Job, index: int, scratch: int) -> None:
    work, tiling = open_work(job, index, scratch), job.tiling
    end = min(
        (index + 1) * tiling.grain,
        entry(job.task_ends, tiling.sequences - 1, tiling.chunks) * tiling.splits,
    )
    for number in range(index * tiling.grain, end):
        lookahead.forget(work.ahead)
        if not build.NARROW and number + 1 < end:
            _expect_chunk(job, work, number + 1)
        _chunk(job, work, number)

"""A patch's scores, as forward and backward both need them."""

from framework.kernels.cpu.attention.addressing import (
    column_stride,
    place_tile,
    tile_in_slot,
)
from framework.kernels.cpu.attention.records import BLOCK, Job, Tile, Work
from framework.kernels.cpu.attention.storage import scale_scores
from framework.kernels.cpu.attention.visibility import hide, open_view
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.matmul.packing import pair_keys, words
from framework.kernels.cpu.matmul.register_tiles import matmul
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.dropout import row_keys
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import ints_at, load, store
from framework.kernels.cpu.simd.structs import given


@native
def open_tile(job: Job, work: Work, tile: Tile, number: int) -> None:
    place_tile(job, work, tile, number)
    open_view(job, work, tile)
    tile.additions = 0
    if given(job.seed_offset):
        for lane in range(0, tile.width, build.LANES):
            heads, rows = load(tile.head + lane), load(tile.row + lane)
            low, high = row_keys(ints_at(job.seed_offset.data), 0, work.sequence, heads, rows)
            store(tile.random_low + lane, low)
            store(tile.random_high + lane, high)


@native
def open_chunk(job: Job, work: Work, first_tile: int, count: int) -> tuple[int, int]:
    """Set up `count` tiles. Gives the range of blocks that any of them may see."""
    begin, end = work.key_length, 0
    for slot in range(count):
        tile = tile_in_slot(job, work, slot)
        open_tile(job, work, tile, first_tile + slot)
        begin, end = min(begin, tile.begin), max(end, tile.end)
    return begin // BLOCK, max(begin, end + BLOCK - 1) // BLOCK


@native
def keys_times_lanes(
    work: Work,
    target: Reals,
    keys: tuple[Reals, int],
    lanes: tuple[Reals, int],
    size: int,
    factor: float,
) -> None:
    """The patch of `target = keys lanes`, over `size` features. See `matmul` for `factor`."""
    key0, lane0, row = work.key0, work.lane0, keys[1]
    matmul(
        (target + (key0 * build.TILE + lane0), build.TILE),
        (keys[0] + key0 * row, row, 1),
        (lanes[0] + lane0, lanes[1]),
        work.key1 - key0,
        work.lane1 - lane0,
        words(size),
        factor,
        False,
        work.ahead,
    )


@inline
def expect_mask(job: Job, work: Work, tile: Tile) -> None:
    stride = column_stride(job.mask) if work.is_masked and not job.pads_keys else 0
    if 0 < stride <= 8:
        first, size = work.index[work.key0] * stride, (work.key1 - work.key0) * stride
        lookahead.expect(
            work.ahead, tile.mask_rows + work.lane0, work.lane1 - work.lane0, first, size
        )


@inline
def start_scores(job: Job, work: Work, tile: Tile) -> None:
    """The patch's scaled products. Its piece of the mask is fetched meanwhile."""
    expect_mask(job, work, tile)
    keys, queries = (work.keys_at, work.keys_row), (tile.queries, tile.width)
    keys_times_lanes(work, work.scores, keys, queries, job.tiling.size, job.scale)


@native
def add_weighted_keys(
    job: Job,
    work: Work,
    tile: Tile,
    sums: tuple[Reals, bool],
    weights: Reals,
    keys: tuple[Reals, int],
    size: int,
) -> None:
    """`weights^T keys` over the patch's keys. `sums` is `[lane][feature]`, and whether to add."""
    row = job.tiling.row
    matmul(
        (sums[0] + work.lane0 * row, row),
        (pair_keys(work.pairs, weights, work), 1, build.TILE),
        (keys[0] + words(work.key0) * keys[1], keys[1]),
        min(work.lane1, tile.count) - work.lane0,
        size,
        words(work.key1 - work.key0),
        1.0,
        sums[1],
        work.ahead,
    )


@inline
def finish_scores(job: Job, work: Work, tile: Tile) -> None:
    """From scaled products to what softmax takes: the hook, then the mask, then hiding."""
    scale_scores(job, work, tile)
    for lane in range(work.lane0, work.lane1, build.LANES):
        build.hook.score(job, work, tile, lane)
    hide(job, work, tile)

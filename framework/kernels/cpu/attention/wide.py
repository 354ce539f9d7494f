"""The products when a key head has many query rows: K and V are packed once for a chunk."""

from framework.kernels.cpu.attention.addressing import expect_block, listed_rows, query_rows
from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.attention.scores import add_weighted_keys, keys_times_lanes, start_scores
from framework.kernels.cpu.attention.softmax import fill_blank
from framework.kernels.cpu.attention.storage import converted
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.matmul.packing import (
    Rows,
    operand,
    pack_lanes,
    pack_rows,
    pair_lanes,
    words,
)
from framework.kernels.cpu.matmul.register_tiles import matmul
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline, native


@inline
def load_queries(job: Job, work: Work, tile: Tile) -> None:
    pack_lanes(
        tile.queries, work.spare, job.tiling.row, query_rows(work, tile, job.query), job.scale
    )


@inline
def _operand(job: Job, work: Work, target: Reals, rows: Rows, is_value: bool) -> tuple[Reals, int]:
    if (build.VALUE_KIND if is_value else build.KEY_KIND) != build.KIND:
        rows = converted(job, work, target, rows, is_value)
        if not build.PAIRED:
            return target, job.tiling.row
    return operand(work, target, job.tiling.row, rows, is_value, job.tiling.tiles)


@inline
def pack_block(job: Job, work: Work) -> None:
    keys = listed_rows(work, work.key_rows, job.key)
    work.keys_at, work.keys_row = _operand(job, work, work.keys, keys, False)
    values = listed_rows(work, work.value_rows, job.value)
    work.values_at, work.values_row = _operand(job, work, work.values, values, True)
    work.is_packed = 1
    if work.block + 1 < work.end_block:
        expect_block(job, work, work.block + 1)


@inline
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    if not work.is_packed:
        pack_block(job, work)
    start_scores(job, work, tile)


@inline
def add_values(job: Job, work: Work, tile: Tile) -> None:
    if work.lane1 - work.lane0 < tile.width:
        fill_blank(job, tile)
    sums, values = (tile.sums, not tile.is_blank), (work.values_at, work.values_row)
    add_weighted_keys(job, work, tile, sums, work.scores, values, job.tiling.value_size)


@inline
def load_for_gradients(job: Job, work: Work, tile: Tile) -> None:
    row = job.tiling.row
    queries = query_rows(work, tile, job.query)
    pack_lanes(tile.queries, tile.query_rows, row, queries, job.scale)
    if build.PAIRED:
        pack_rows(tile.query_rows, row, queries)
    rows = query_rows(work, tile, job.grads.out)
    pack_lanes(tile.out_grads, tile.out_grad_rows, row, rows, 1.0)
    if build.PAIRED:
        pack_rows(tile.out_grad_rows, row, rows)


@inline
def pack_for_gradients(job: Job, work: Work) -> None:
    tiling = job.tiling
    keys = listed_rows(work, work.key_rows, job.key)
    by_rows = not build.PAIRED  # one copy then serves both products
    work.keys_at, work.keys_row = operand(
        work, work.keys, tiling.row, keys, by_rows, 2 * tiling.tiles
    )
    if build.PAIRED:
        pack_rows(work.keys_by_rows, tiling.row, keys)
    values = listed_rows(work, work.value_rows, job.value)
    work.values_at, work.values_row = operand(
        work, work.values, tiling.row, values, False, tiling.tiles
    )


@inline
def multiply_keys_and_values(job: Job, work: Work, tile: Tile) -> None:
    start_scores(job, work, tile)
    values, out_grads = (work.values_at, work.values_row), (tile.out_grads, tile.width)
    keys_times_lanes(work, work.score_grads, values, out_grads, job.tiling.value_size, 1.0)


@native
def add_weighted_lanes(
    job: Job,
    work: Work,
    tile: Tile,
    sums: Reals,
    weights: Reals,
    rows: Reals,
    size: int,
) -> None:
    """`sums[key][feature] += weights rows`, summed over the patch's lanes."""
    row, sums_row = job.tiling.row, job.tiling.sums_row
    matmul(
        (sums + work.key0 * sums_row, sums_row),
        (pair_lanes(work.pairs, weights, work), build.TILE, 1),
        (rows + words(work.lane0) * row, row),
        work.key1 - work.key0,
        size,
        words(min(work.lane1, tile.count) - work.lane0),
        1.0,
        True,
        work.ahead,
    )


@inline
def add_gradients(job: Job, work: Work, tile: Tile, key_sums: Reals, value_sums: Reals) -> None:
    size, value_size, grads = job.tiling.size, job.tiling.value_size, work.score_grads
    add_weighted_lanes(job, work, tile, value_sums, work.scores, tile.out_grad_rows, value_size)
    add_weighted_lanes(job, work, tile, key_sums, grads, tile.query_rows, size)
    keys = work.keys_by_rows if build.PAIRED else work.keys_at, work.keys_row
    add_weighted_keys(job, work, tile, (tile.sums, True), grads, keys, size)

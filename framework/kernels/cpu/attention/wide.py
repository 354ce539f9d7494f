"""Forward's products when a key head has many query rows: K and V are packed once for a chunk."""

from framework.kernels.cpu.attention.addressing import expect_block, listed_rows, query_rows
from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.attention.scores import add_weighted_keys, start_scores
from framework.kernels.cpu.attention.softmax import fill_blank
from framework.kernels.cpu.attention.storage import converted
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.matmul.packing import Rows, operand, pack_lanes
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline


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
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    if not work.is_packed:
        keys = listed_rows(work, work.key_rows, job.key)
        work.keys_at, work.keys_row = _operand(job, work, work.keys, keys, False)
        values = listed_rows(work, work.value_rows, job.value)
        work.values_at, work.values_row = _operand(job, work, work.values, values, True)
        work.is_packed = 1
        if work.block + 1 < work.end_block:
            expect_block(job, work, work.block + 1)
    start_scores(job, work, tile)


@inline
def add_values(job: Job, work: Work, tile: Tile) -> None:
    if work.lane1 - work.lane0 < tile.width:
        fill_blank(job, tile)
    sums, values = (tile.sums, not tile.is_blank), (work.values_at, work.values_row)
    add_weighted_keys(job, work, tile, sums, work.scores, values, job.tiling.value_size)

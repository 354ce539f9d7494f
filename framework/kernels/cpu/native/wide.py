"""Forward's products when a key head has many query rows: K and V are packed once for a chunk."""

from framework.kernels.cpu.attention_records import Job, Tile, Work
from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.addressing import expect_block, listed_rows
from framework.kernels.cpu.native.language import inline
from framework.kernels.cpu.native.packing import (
    operand,
    pair_keys,
    transpose,
)
from framework.kernels.cpu.native.scores import add_weighted_keys, keys_times_lanes, pack_queries
from framework.kernels.cpu.records import Reals

load_queries = pack_queries


@inline
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    if not work.is_packed:
        keys, values = (
            listed_rows(work, work.key_rows, job.key),
            listed_rows(work, work.value_rows, job.value),
        )
        work.keys_at, work.keys_row = operand(work, work.keys, job.plan.row, keys, False)
        work.values_at, work.values_row = operand(work, work.values, job.plan.row, values, True)
        work.is_packed = 1
        if work.block + 1 < work.end_block:
            expect_block(job, work, work.block + 1)
    keys_times_lanes(
        work, work.scores, (work.keys_at, work.keys_row), tile.queries, job.plan.size, job.scale
    )


@inline
def add_values(job: Job, work: Work, tile: Tile) -> None:
    weights = pair_keys(work.pairs, work.scores, work)
    add_weighted_keys(
        work, tile.sums, (work.values_at, work.values_row), weights, job.plan.value_size
    )


@inline
def sums_by_row(job: Job, tile: Tile, target: Reals) -> None:
    transpose(target, job.plan.row, tile.sums, build.TILE, job.plan.value_size, tile.width)

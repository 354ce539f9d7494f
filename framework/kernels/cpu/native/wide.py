"""Forward's products when a key head has many query rows: K and V are packed once for a chunk."""

from framework.kernels.cpu.attention_records import Job, Tile, Work
from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.addressing import listed_rows, query_rows
from framework.kernels.cpu.native.language import inline
from framework.kernels.cpu.native.packing import (
    pack_features,
    pack_lanes,
    pack_rows,
    pair_keys,
    transpose,
)
from framework.kernels.cpu.native.scores import add_weighted_keys, keys_times_lanes
from framework.kernels.cpu.records import Reals


@inline
def load_queries(job: Job, work: Work, tile: Tile) -> None:
    pack_lanes(tile.queries, work.spare, job.plan.row, query_rows(work, tile, job.query))


@inline
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    if not work.is_packed:
        pack_features(work.keys, job.plan.row, listed_rows(work, work.key_rows, job.key))
        pack_rows(work.values, job.plan.row, listed_rows(work, work.value_rows, job.value))
        work.is_packed = 1
    keys_times_lanes(job, work, work.scores, work.keys, tile.queries, job.plan.size, job.scale)


@inline
def add_values(job: Job, work: Work, tile: Tile) -> None:
    weights = pair_keys(work.pairs, work.scores, work)
    add_weighted_keys(job, work, tile.sums, work.values, weights, job.plan.value_size, 1.0)


@inline
def sums_by_row(job: Job, tile: Tile, target: Reals) -> None:
    transpose(target, job.plan.row, tile.sums, build.TILE, job.plan.value_size, tile.width)

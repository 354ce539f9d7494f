"""The wide kernels' products on int16. What those would spoil is left to the products of reals.

Whether a score is exact depends on its own query and key alone, and a hidden key's weight is 0 in
any steps. So no row's bits depend on another row, or on a finite key that it does not see.
"""

import math

from framework.kernels.cpu.attention import int16_noise, wide
from framework.kernels.cpu.attention.addressing import locate_places, query_rows
from framework.kernels.cpu.attention.records import BLOCK, Job, Rounded, Tile, Work
from framework.kernels.cpu.attention.scores import add_weighted_keys, expect_mask, keys_times_lanes
from framework.kernels.cpu.attention.softmax import fill_blank
from framework.kernels.cpu.host.records import Array, Reals, Vec
from framework.kernels.cpu.matmul.packing import pack_features, transpose
from framework.kernels.cpu.matmul.register_tiles import ROWS, matmul
from framework.kernels.cpu.matmul.rounding import (
    COARSE,
    ERROR_PER_STEPS,
    FINE,
    measure,
    round_features,
    round_rows,
    round_weights_of_keys,
    round_weights_of_lanes,
)
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import load, single_at, store
from framework.kernels.cpu.simd.structs import given
from framework.kernels.cpu.simd.vectors import (
    all_lanes,
    any_lane,
    lane_maximum,
    maximum,
    minimum,
    real,
    where,
)

_ANY_FINITE_ERROR = 1e30


@native
def _load_lanes(
    job: Job,
    work: Work,
    tile: Tile,
    lanes: Rounded,
    tensor: Array,
    factor: float,
    places: tuple[Reals, Reals, Reals],
) -> None:
    """The tile's rows of a tensor. `places` are for its reals, those turned, and its words."""
    row, width, size = job.tiling.row, tile.width, tensor.shape[3]
    reals, lanes.turned, lanes.by_features = places
    pack_features(reals, row, query_rows(work, tile, tensor), factor)
    measure(lanes, (reals, row), width, size, FINE)
    round_features(work.spare, row, lanes)
    transpose(lanes.by_features, width, work.spare, row, width, (size + 1) >> 1)
    least, most = real(math.inf), real(0)
    for lane in range(0, width, build.LANES):
        step = load(lanes.steps + lane)
        least, most = minimum(step, least), maximum(step, most)
    lanes.least_step, lanes.most_step = -lane_maximum(-least), lane_maximum(most)
    lanes.is_turned = 0


@inline
def load_queries(job: Job, work: Work, tile: Tile) -> None:
    places = tile.query_rows, tile.queries, tile.query_words
    _load_lanes(job, work, tile, tile.rounded_queries, job.query, job.scale, places)


@native
def _redo_coarse(work: Work, target: Reals, keys: Rounded, lanes: Rounded, limit: Vec) -> None:
    """Where two steps' product is above `limit`, put the product of the reals in the patch."""
    lane0, lane1, exact, steps = work.lane0, work.lane1, work.pairs, keys.final_steps
    for first in range(work.key0, work.key1, ROWS):
        coarsest = real(0)
        for n in range(first, first + ROWS):
            coarsest = maximum(steps[n], coarsest)
        if not any_lane(coarsest * lanes.most_step > limit):
            continue
        a, b = (keys.reals + first * keys.row, keys.row, 1), (lanes.turned + lane0, lanes.count)
        c = exact + lane0, build.TILE
        matmul(c, a, b, ROWS, lane1 - lane0, keys.size, 1.0, False, work.ahead)
        for n in range(ROWS):
            line, redone = target + (first + n) * build.TILE, exact + n * build.TILE
            for lane in range(lane0, lane1, build.LANES):
                is_coarse = load(lanes.steps + lane) * steps[first + n] > limit
                store(line + lane, where(is_coarse, load(redone + lane), load(line + lane)))


@native
def _keys_times_lanes(
    job: Job, work: Work, target: Reals, keys: Rounded, lanes: Rounded, error: float
) -> None:
    """The patch of `target = keys lanes`, with no element's expected error above `error`."""
    key0, lane0, row = work.key0, work.lane0, job.tiling.row
    limit, some, every = real(error / ERROR_PER_STEPS), real(0) != 0, real(0) == 0
    for n in range(key0 & -build.LANES, work.key1, build.LANES):
        some |= load(keys.final_steps + n) * lanes.most_step > limit
        every &= load(keys.final_steps + n) * lanes.least_step > limit
    if any_lane(some) and not lanes.is_turned:
        transpose(lanes.turned, lanes.count, lanes.reals, lanes.row, lanes.count, lanes.size)
        lanes.is_turned = 1
    if all_lanes(every):
        reals = keys.reals, keys.row
        keys_times_lanes(work, target, reals, (lanes.turned, lanes.count), keys.size, 1.0)
        return
    matmul(
        (target + (key0 * build.TILE + lane0), build.TILE),
        (keys.by_features + key0 * row, row, 1),
        (lanes.by_features + lane0, lanes.count),
        work.key1 - key0,
        work.lane1 - lane0,
        (keys.size + 1) >> 1,
        (keys.steps + key0, lanes.steps + lane0),
        False,
        work.ahead,
    )
    if any_lane(some):
        _redo_coarse(work, target, keys, lanes, limit)


@inline
def _measure_block(job: Job, work: Work) -> None:
    """Both passes round values alike, so a sharp row's `dO . V` cancels against its `dO . O`."""
    tiling, keys, count = job.tiling, work.rounded_keys, (work.count + 3) & -4
    measure(keys, (work.keys_at, work.keys_row), count, tiling.size, FINE)
    keys.by_features = work.key_words
    round_features(keys.by_features, tiling.row, keys)
    values = work.values_at, work.values_row
    measure(work.rounded_values, values, count, tiling.value_size, COARSE)


@native
def _allow_for_scales(work: Work, scales: Array) -> None:
    locate_places(work.addresses, work.places, work.count, scales, work.key_head)
    for n in range(work.count):
        work.rounded_keys.final_steps[n] *= abs(single_at(work.addresses[n]))


@inline
def _start_scores(job: Job, work: Work, tile: Tile) -> None:
    expect_mask(job, work, tile)
    _keys_times_lanes(
        job, work, work.scores, work.rounded_keys, tile.rounded_queries, job.score_error
    )


@inline
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    if not work.is_packed:
        wide.pack_block(job, work)
        _measure_block(job, work)
        if build.HAS_OWN_STORAGE and given(job.key_scale):
            _allow_for_scales(work, job.key_scale)
        round_rows(work.keys_by_rows, job.tiling.row, work.rounded_values)
    _start_scores(job, work, tile)


@inline
def _add_weighted_keys(
    job: Job, work: Work, tile: Tile, weights: Reals, keys: Rounded, is_signed: bool
) -> None:
    row, lane0 = job.tiling.row, work.lane0
    if not keys.is_finite:
        reals = keys.reals, keys.row
        add_weighted_keys(job, work, tile, (tile.sums, True), weights, reals, keys.size)
        return
    matmul(
        (tile.sums + lane0 * row, row),
        (round_weights_of_keys(work, weights, keys, is_signed), 1, build.TILE),
        (keys.by_rows + (work.key0 >> 1) * row, row),
        min(work.lane1, tile.count) - lane0,
        keys.size,
        (work.key1 - work.key0 + 1) >> 1,
        (work.factors + lane0,),
        True,
        work.ahead,
    )


@inline
def add_values(job: Job, work: Work, tile: Tile) -> None:
    fill_blank(job, tile)
    is_signed = build.HAS_OWN_STORAGE  # the weights then carry the values' scales
    _add_weighted_keys(job, work, tile, work.scores, work.rounded_values, is_signed)


@inline
def load_for_gradients(job: Job, work: Work, tile: Tile) -> None:
    row, out_grads = job.tiling.row, tile.rounded_out_grads
    load_queries(job, work, tile)
    places = tile.out_grad_rows, tile.out_grads, tile.out_grad_words
    _load_lanes(job, work, tile, out_grads, job.grads.out, 1.0, places)
    # Each form of words takes half of a matrix.
    round_rows(tile.query_words + BLOCK // 2 * row, row, tile.rounded_queries)
    round_rows(tile.out_grad_words + BLOCK // 2 * row, row, out_grads)


@inline
def pack_for_gradients(job: Job, work: Work) -> None:
    row, values = job.tiling.row, work.rounded_values
    wide.pack_for_gradients(job, work)
    _measure_block(job, work)
    round_rows(work.keys_by_rows, row, work.rounded_keys)
    values.by_features = work.value_words
    round_features(values.by_features, row, values)


@inline
def multiply_keys_and_values(job: Job, work: Work, tile: Tile) -> None:
    _start_scores(job, work, tile)
    values, out_grads = work.rounded_values, tile.rounded_out_grads
    _keys_times_lanes(job, work, work.score_grads, values, out_grads, _ANY_FINITE_ERROR)


@native
def _add_weighted_lanes(
    job: Job, work: Work, tile: Tile, sums: Reals, weights: Reals, lanes: Rounded
) -> None:
    row, sums_row = job.tiling.row, job.tiling.sums_row
    if not lanes.is_finite:
        wide.add_weighted_lanes(job, work, tile, sums, weights, lanes.reals, lanes.size)
        return
    matmul(
        (sums + work.key0 * sums_row, sums_row),
        (round_weights_of_lanes(work, weights, lanes), build.TILE, 1),
        (lanes.by_rows + (work.lane0 >> 1) * row, row),
        work.key1 - work.key0,
        lanes.size,
        (min(work.lane1, tile.count) - work.lane0 + 1) >> 1,
        (work.factors,),
        True,
        work.ahead,
    )


@inline
def add_gradients(job: Job, work: Work, tile: Tile, key_sums: Reals, value_sums: Reals) -> None:
    _add_weighted_lanes(job, work, tile, value_sums, work.scores, tile.rounded_out_grads)
    _add_weighted_lanes(job, work, tile, key_sums, work.score_grads, tile.rounded_queries)
    int16_noise.add_keys(work)
    _add_weighted_keys(job, work, tile, work.score_grads, work.rounded_keys, True)

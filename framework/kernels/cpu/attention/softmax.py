"""Online softmax: a tile's (maximum, total, sums), with start, update, merge and finish.

Only this module knows that a row may see no key.
"""

import math

from framework.kernels.cpu.attention.addressing import figure_rows, query_rows
from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.host.records import Reals, Vec
from framework.kernels.cpu.matmul.packing import clear, put_row
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.elementary import exp, exp_in_step, log, weight_of
from framework.kernels.cpu.simd.language import I64, Builder, Value, inline, native, primitive
from framework.kernels.cpu.simd.memory import (
    fetch_kind,
    load,
    load_vector,
    reals_at,
    store,
    store_vector,
)
from framework.kernels.cpu.simd.structs import given
from framework.kernels.cpu.simd.vectors import any_lane, first_lane, fma, maximum, real, where

State = tuple[Reals, Reals, Reals]  # maxima, totals and sums
# A row's reference point may lag its true maximum by this much, so sums are rarely rescaled.
_SLACK = 5.0
_RUN = build.INSTRUCTIONS.exp_run  # keys whose weights are computed in step


@inline
def shift_for(top: Vec) -> Vec:
    """What to subtract from a row's scores, given their maximum."""
    return where(top == -math.inf, 0, top)


@inline
def reciprocal(total: Vec) -> Vec:
    return where(total == 0, 0, 1 / total)


@inline
def factors_of_union(mine: Vec, theirs: Vec) -> tuple[Vec, Vec, Vec]:
    """The larger of two maxima, and what each side's sums are multiplied by to share it."""
    top = maximum(mine, theirs)
    return top, exp(mine - shift_for(top)), exp(theirs - shift_for(top))


@native
def start(job: Job, tile: Tile, with_sinks: bool) -> None:
    tile.is_blank = 1
    for lane in range(0, tile.width, build.LANES):
        store(tile.maximum + lane, -math.inf)
        store(tile.total + lane, 0.0)
    if with_sinks and given(job.sinks):
        for lane in range(tile.width):
            sink = job.sinks.data + tile.head[lane] * job.sinks.strides[0]
            tile.maximum[lane] = first_lane(fetch_kind(job.sinks_kind, sink, 0, 1))
            tile.total[lane] = tile.maximum[lane] != -math.inf
        fill_blank(job, tile)


@inline
def fill_blank(job: Job, tile: Tile) -> None:
    """Zero the sums if nothing has been written to them."""
    if tile.is_blank:
        clear(tile.sums, tile.count * job.tiling.row)
        tile.is_blank = 0


@native
def _rescale(job: Job, work: Work, tile: Tile, lane: int, factors: Vec) -> None:
    store(work.factors, factors)
    for n in range(min(build.LANES, tile.count - lane)):
        sums, factor = tile.sums + (lane + n) * job.tiling.row, work.factors[n]
        for feature in range(0, 0 if factor == 1 else job.tiling.value_size, build.LANES):
            store(sums + feature, load(sums + feature) * factor)


@primitive
def _weigh_run(builder: Builder, column: Value, shift: Value) -> Value:
    """Turn a run of a column's scores into weights, and give their sum."""
    cells = [builder.gep(column, [I64(n * build.TILE)]) for n in range(_RUN)]
    shifted = [builder.fsub(load_vector(builder, cell), shift) for cell in cells]
    weights = exp_in_step(builder, shifted, for_weights=True)
    for cell, weight in zip(cells, weights, strict=True):
        store_vector(builder, cell, weight)
    while len(weights) > 1:
        weights = list(map(builder.fadd, weights[::2], weights[1::2]))
    return weights[0]


@native
def update(job: Job, work: Work, tile: Tile) -> None:
    """Turn the patch's scores into weights, and take them into the state."""
    row = build.TILE
    first, end = work.key0 * row, work.key1 * row
    for lane in range(work.lane0, work.lane1, build.LANES):
        column = work.scores + lane
        top = real(-math.inf)
        for n in range(first, end, 4 * row):
            at = column + n
            upper, lower = (
                maximum(load(at), load(at + row)),
                maximum(load(at + 2 * row), load(at + 3 * row)),
            )
            top = maximum(maximum(upper, lower), top)
        reference, total = load(tile.maximum + lane), load(tile.total + lane)
        has_grown = top > reference + _SLACK
        if any_lane(has_grown):
            top = where(has_grown, top, reference)
            factor = exp(reference - shift_for(top))
            if any_lane(total != 0):
                _rescale(job, work, tile, lane, factor)
            reference, total = top, total * factor
            store(tile.maximum + lane, reference)

        shift, added, n = shift_for(reference), real(0), first
        while n + _RUN * row <= end:
            added += _weigh_run(column + n, shift)
            n += _RUN * row
        while n < end:
            weight = weight_of(load(column + n) - shift)
            store(column + n, weight)
            added, n = added + weight, n + row
        # Padding keys weigh nothing.
        for n in range(end, ((work.key1 + 3) & -4) * row, row):
            store(column + n, 0.0)
        store(tile.total + lane, total + added)


@inline
def state_of(tile: Tile) -> State:
    return tile.maximum, tile.total, tile.sums


@inline
def saved_at(start: Reals) -> State:
    return start, start + build.TILE, start + 2 * build.TILE


@inline
def state_reals(job: Job) -> int:
    return (job.tiling.row + 2) * build.TILE


@native
def copy(job: Job, tile: Tile, target: State, source: State) -> None:
    for lane in range(0, tile.width, build.LANES):
        store(target[0] + lane, load(source[0] + lane))
        store(target[1] + lane, load(source[1] + lane))
    for at in range(0, tile.count * job.tiling.row, build.LANES):
        store(target[2] + at, load(source[2] + at))


@native
def merge(job: Job, work: Work, tile: Tile, state: State, other: State) -> None:
    """Take `other` into `state`."""
    factors, others, row = work.factors, work.other_factors, job.tiling.row
    for lane in range(0, tile.width, build.LANES):
        top, mine, theirs = factors_of_union(load(state[0] + lane), load(other[0] + lane))
        store(state[0] + lane, top)
        store(state[1] + lane, fma(load(state[1] + lane), mine, load(other[1] + lane) * theirs))
        store(factors + lane, mine)
        store(others + lane, theirs)
    for lane in range(tile.count):
        sums, added = state[2] + lane * row, other[2] + lane * row
        mine, theirs = real(factors[lane]), real(others[lane])
        for at in range(0, job.tiling.value_size, build.LANES):
            store(sums + at, fma(load(sums + at), mine, load(added + at) * theirs))


@native
def finish(job: Job, work: Work, tile: Tile, whole: State) -> None:
    """Write the tile's outputs."""
    (maxima, totals, sums), factors, logs = whole, work.factors, work.logs
    for lane in range(0, tile.width, build.LANES):
        total = load(totals + lane)
        store(factors + lane, reciprocal(total) * job.gain)
        if given(job.lse):
            store(logs + lane, load(maxima + lane) + log(total))
    rows = query_rows(work, tile, job.out)[0]
    for lane in range(tile.count):
        put_row(rows[lane], sums + lane * job.tiling.row, job.tiling.value_size, factors[lane])
    if given(job.state):
        rows = figure_rows(work, tile, job.state)
        for lane in range(tile.count):
            state = reals_at(rows[lane])
            state[0], state[1] = maxima[lane], totals[lane]
    if given(job.lse):
        rows = figure_rows(work, tile, job.lse)
        for lane in range(tile.count):
            reals_at(rows[lane])[0] = logs[lane]


@native
def resume(job: Job, work: Work, tile: Tile) -> None:
    """Load forward's state, so that a weight is `exp(score - maximum) * total`.

    That is 0 in empty rows, whose `delta` is cleared too, and in the lanes that repeat a row.
    """
    rows = figure_rows(work, tile, job.state)
    for lane in range(tile.width):
        state = reals_at(rows[lane])
        if lane >= tile.count or state[1] == 0:
            tile.maximum[lane], tile.total[lane], tile.delta[lane] = math.inf, 0.0, 0.0
        else:
            tile.maximum[lane], tile.total[lane] = state[0], 1 / state[1]

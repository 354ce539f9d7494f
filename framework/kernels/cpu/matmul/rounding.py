"""Rounds rows of reals to the int16 operands of `matmul`, each row in steps of its own.

No int32 sum can overflow. Over features, that is because each row's 2-norm is at most `NORM`
steps. Over rows, an element is at most `COARSE` steps, and the weights of one sum add up to at
most `_HEAVIEST` times `FINE`.
"""

import functools
import math

from numba.core import cgutils

from framework.kernels.cpu.attention.records import Rounded, Work
from framework.kernels.cpu.host.records import Reals, Vec
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.int16 import SHRINK_BITS, counted, pair_across, pair_neighbours
from framework.kernels.cpu.simd.language import I64, Builder, Value, inline, native, primitive
from framework.kernels.cpu.simd.memory import load, load_vector, store, store_vector
from framework.kernels.cpu.simd.vectors import (
    absolute,
    all_lanes,
    fma,
    maximum,
    real,
    spread,
    sqrt,
    sums_of,
    sums_of_runs,
    where,
)

FINE, COARSE = 32767.0, 8191.0  # the most steps in an element
NORM = 46300.0  # under 2**15.5, with room for the rounding of 4,096 elements
# Each element is off by up to half a step. So the error of a sum over features has at most this
# standard deviation, times the two rows' steps.
ERROR_PER_STEPS = NORM * math.sqrt(2 / 12)
_HEAVIEST = 8
_LEAST_PEAK = 2.0**-110  # a smaller one's step would be subnormal
LEAST_STEP = _LEAST_PEAK / 2**11  # rows of zeros have smaller steps than this
_LARGEST_STEP = 1e28  # a larger one, times an int32, could overflow
_LEAST_SQUARES = 1e-30
# A weight times a plain step could underflow where its product with the row does not.
GAIN = 2.0**11
_SUM_UNIT = 2.0**SHRINK_BITS / (GAIN * FINE)
_ACROSS = build.INSTRUCTIONS.wide_vectors


@primitive
def _row_maxima(builder: Builder, square: Value) -> Value:
    larger = functools.partial(maximum.source, builder)
    return sums_of_runs(builder, _rows_of(builder, square), build.LANES, larger)[0]


@primitive
def _row_sums(builder: Builder, square: Value) -> Value:
    return sums_of(builder, _rows_of(builder, square))


def _rows_of(builder: Builder, square: Value) -> list[Value]:
    starts = (builder.gep(square, [I64(n * build.LANES)]) for n in range(build.LANES))
    return [load_vector(builder, start) for start in starts]


@inline
def step_for(peak: Vec, squares: Vec, size: int, most_steps: float) -> Vec:
    """Of rows with these largest sizes and sums of squares. It is finite if the rows are."""
    peak = maximum(peak, _LEAST_PEAK)
    # Where the squares overflowed or underflowed, the peak bounds the norm.
    is_summed = (squares > _LEAST_SQUARES) & (squares < math.inf)
    by_norm = where(is_summed, sqrt(squares) * (1 / NORM), peak * (sqrt(real(size)) * (1 / NORM)))
    return maximum(peak * (1 / most_steps), by_norm)


@inline
def usable(step: Vec, squares: Vec) -> Vec:
    """An infinite step says that sums over the row's features must be left to the reals."""
    return where((step < _LARGEST_STEP) & (squares == squares), step, math.inf)


@native
def measure(
    rounded: Rounded, reals: tuple[Reals, int], count: int, size: int, most_steps: float
) -> None:
    """Choose the steps of up to 64 rows, which have zeros up to a whole vector.

    `most_steps` is for sums over features.
    """
    start, row = reals
    rounded.reals, rounded.row, rounded.count, rounded.size = start, row, count, size
    is_finite = real(0) == 0
    for first in range(0, count, build.LANES):
        for n in range(build.LANES):
            line, peak, squares = start + min(first + n, count - 1) * row, real(0), real(0)
            for at in range(0, size, build.LANES):
                x = load(line + at)
                peak, squares = maximum(absolute(x), peak), fma(x, x, squares)
            store(rounded.peaks + n * build.LANES, peak)
            store(rounded.sums + n * build.LANES, squares)
        peak, squares = _row_maxima(rounded.peaks), _row_sums(rounded.sums)
        is_finite &= (peak < math.inf) & (squares == squares)
        step = usable(step_for(peak, squares, size, most_steps), squares)
        coarse_step = step_for(peak, squares, size, COARSE)
        store(rounded.steps + first, step)
        store(rounded.final_steps + first, step)
        store(rounded.inverse_steps + first, 1 / step)
        store(rounded.gains + first, coarse_step * GAIN)
        store(rounded.inverse_coarse_steps + first, 1 / coarse_step)
    rounded.is_finite = all_lanes(is_finite)


@native
def round_features(target: Reals, target_row: int, rounded: Rounded) -> None:
    """`[row][word]`, for a product that sums over features."""
    start, row, size = rounded.reals, rounded.row, rounded.size
    whole = (size + build.LANES - 1) & (-2 * build.LANES)
    for n in range(rounded.count):
        line, words = start + n * row, target + n * target_row
        inverse = real(rounded.inverse_steps[n])
        for at in range(0, whole >> 1, build.LANES):
            x, y = load(line + 2 * at), load(line + (2 * at + build.LANES))
            store(words + at, pair_neighbours(counted(x, inverse), counted(y, inverse)))
        if whole < size:
            x = counted(load(line + whole), inverse)
            store(words + (whole >> 1), pair_neighbours(x, x))


@native
def round_rows(target: Reals, target_row: int, rounded: Rounded) -> None:
    """`[word][feature]`, for a product that sums over an even number of rows."""
    start, row, size = rounded.reals, rounded.row, rounded.size
    inverses = rounded.inverse_coarse_steps
    rounded.by_rows = target
    for n in range(0, rounded.count, 2):
        line, words = start + n * row, target + (n >> 1) * target_row
        even, odd = real(inverses[n]), real(inverses[n + 1])
        for at in range(0, size, build.LANES):
            x, y = load(line + at), load(line + (row + at))
            store(words + at, pair_across(counted(x, even), counted(y, odd)))


@inline
def _weight_scale(units: Reals, peak: Vec, total: Vec) -> Vec:
    """The inverse step of each sum's weights. `units` gets what `matmul` scales that sum by."""
    top = maximum(_LEAST_PEAK, maximum(peak, total * (1 / _HEAVIEST)))  # NaN if the total is
    store(units, top * _SUM_UNIT)
    return FINE / top


@primitive
def _weigh_columns(
    builder: Builder,
    results: list[Value],
    columns: Value,
    gains: Value,
    fours: Value,
    signed: Value,
) -> None:
    """Of weights times their keys' gains: a bound on each lane's largest size, and the sizes' sum.

    `_ACROSS` vectors of lanes share each load of a gain.
    """
    zero = real.source(builder, I64(0))
    peaks = [cgutils.alloca_once_value(builder, zero) for _ in range(_ACROSS)]
    totals = [cgutils.alloca_once_value(builder, zero) for _ in range(_ACROSS)]
    with cgutils.for_range(builder, fours) as loop:
        keys = [builder.add(builder.mul(loop.index, I64(4)), I64(n)) for n in range(4)]
        factors = [spread(builder, builder.load(builder.gep(gains, [key]))) for key in keys]
        rows = [builder.gep(columns, [builder.mul(key, I64(build.TILE))]) for key in keys]
        for vector, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
            four = zero
            for row, factor in zip(rows, factors, strict=True):
                weight = load_vector(builder, builder.gep(row, [I64(vector * build.LANES)]))
                size = builder.select(signed, absolute.source(builder, weight), weight)
                four = fma.source(builder, size, factor, four)
            builder.store(maximum.source(builder, builder.load(peak), four), peak)
            builder.store(builder.fadd(builder.load(total), four), total)
    for target, cells in zip(results, (peaks, totals), strict=True):
        for vector, cell in enumerate(cells):
            place = builder.gep(target, [I64(vector * build.LANES)])
            store_vector(builder, place, builder.load(cell))


@inline
def round_weights_of_keys(work: Work, weights: Reals, keys: Rounded, is_signed: bool) -> Reals:
    """A patch of `weights`, for a sum over `keys`. Gives its start; `work.factors` has scales."""
    key0, lane0, lane1, row = work.key0, work.lane0, work.lane1, build.TILE
    first, gains, fours = weights + key0 * row, keys.gains + key0, (work.key1 - key0 + 3) >> 2
    peaks, totals, inverses, group = (
        keys.peaks,
        keys.sums,
        work.other_factors,
        _ACROSS * build.LANES,
    )
    for lane in range(lane0 & -group, lane1, group):
        _weigh_columns((peaks + lane, totals + lane), first + lane, gains, fours, is_signed)
    for lane in range(lane0, lane1, build.LANES):
        units = work.factors + lane
        store(inverses + lane, _weight_scale(units, load(peaks + lane), load(totals + lane)))
    for four in range(fours):
        lines, words, gain = first + 4 * four * row, work.pairs + 2 * four * row, gains + 4 * four
        g0, g1, g2, g3 = real(gain[0]), real(gain[1]), real(gain[2]), real(gain[3])
        for lane in range(lane0, lane1, build.LANES):
            at, inverse = lines + lane, load(inverses + lane)
            a, b = counted(load(at) * g0, inverse), counted(load(at + row) * g1, inverse)
            c, d = (
                counted(load(at + 2 * row) * g2, inverse),
                counted(load(at + 3 * row) * g3, inverse),
            )
            store(words + lane, pair_across(a, b))
            store(words + (row + lane), pair_across(c, d))
    return work.pairs + lane0


@native
def round_weights_of_lanes(work: Work, weights: Reals, lanes: Rounded) -> Reals:
    """A patch of `weights`, for a sum over `lanes`. Likewise."""
    key0, end, count = work.key0, (work.key1 + 3) & -4, work.lane1 - work.lane0
    gains, pairs, inverses = lanes.gains + work.lane0, work.pairs, work.other_factors
    start, row = weights + work.lane0, build.TILE
    for first in range(key0, end, build.LANES):
        keys = min(build.LANES, end - first)
        for n in range(keys):
            line, sizes = start + (first + n) * row, real(0)
            for at in range(0, count, build.LANES):
                sizes = fma(absolute(load(line + at)), load(gains + at), sizes)
            store(lanes.sums + n * build.LANES, sizes)
        units = work.factors + (first - key0)
        store(inverses, _weight_scale(units, _row_maxima(lanes.sums), _row_sums(lanes.sums)))
        for n in range(keys):
            line, words = start + (first + n) * row, pairs + (first + n) * row
            inverse = real(inverses[n])
            for at in range(0, count, 2 * build.LANES):
                x = load(line + at) * load(gains + at)
                y = load(line + (at + build.LANES)) * load(gains + (at + build.LANES))
                store(words + (at >> 1), pair_neighbours(counted(x, inverse), counted(y, inverse)))
    return pairs + key0 * row

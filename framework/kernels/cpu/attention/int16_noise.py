"""Backward's estimate of what rounding to int16 did to the gradients of queries and keys.

They are differences: of `dO . V` from its mean, and of keys. An outlier or a common part sets the
steps and then cancels, so only the results can show whether the steps were fine enough.
A hidden key has no weight, and so adds nothing here.
"""

from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.host.records import Vec
from framework.kernels.cpu.matmul.packing import clear
from framework.kernels.cpu.matmul.rounding import ERROR_PER_STEPS, GAIN
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import load, store
from framework.kernels.cpu.simd.vectors import fma, lane_sum, real

# Sums of squares, in the order of `int16_launch.Retry`.
_SCORE_ERRORS, _SCORE_GRADS, _QUERY_ERRORS, _QUERY_GRADS = range(4)
# A weight of 1 cancels its value's error, but not the rounding of the weight itself.
_ONE = 1.15
_WEIGHT_FEATURES = 128  # rounding a block's weights costs at most what this many features do


@inline
def begin(work: Work) -> None:
    clear(work.noise, 4 * build.LANES)


@inline
def _add(work: Work, which: int, squares: Vec) -> None:
    at = work.noise + which * build.LANES
    store(at, load(at) + squares)


@native
def add_scores(work: Work, tile: Tile) -> None:
    """From the patch's weights, and its scores' gradients before the hook's share."""
    gains = work.rounded_values.gains
    for lane in range(work.lane0, work.lane1, build.LANES):
        steps = load(tile.rounded_out_grads.steps + lane) * (ERROR_PER_STEPS / GAIN)
        weights, grads = work.scores + lane, work.score_grads + lane
        errors, sizes = real(0), real(0)
        for n in range(work.key0, work.key1):
            weight, grad = load(weights + n * build.TILE), load(grads + n * build.TILE)
            error = weight * (_ONE - weight) * gains[n] * steps
            errors, sizes = fma(error, error, errors), fma(grad, grad, sizes)
        _add(work, _SCORE_ERRORS, errors)
        _add(work, _SCORE_GRADS, sizes)


@native
def add_keys(work: Work) -> None:
    """From the scores' gradients, as they are about to weigh the keys."""
    keys, errors = work.rounded_keys, real(0)
    for n in range(work.key0, work.key1):
        grads, gain, squares = work.score_grads + n * build.TILE, real(keys.gains[n]), real(0)
        for lane in range(work.lane0, work.lane1, build.LANES):
            error = load(grads + lane) * gain
            squares = fma(error, error, squares)
        errors += squares
    _add(work, _QUERY_ERRORS, errors * ((keys.size + _WEIGHT_FEATURES) / (12 * GAIN * GAIN)))


@native
def add_queries(job: Job, work: Work, tile: Tile) -> None:
    """From the tile's finished sums."""
    sizes = real(0)
    for lane in range(tile.count):
        for at in range(0, job.tiling.size, build.LANES):
            grad = load(tile.sums + (lane * job.tiling.row + at))
            sizes = fma(grad, grad, sizes)
    _add(work, _QUERY_GRADS, sizes)


@inline
def end(job: Job, work: Work) -> None:
    for which in range(4):
        job.grads.noise[4 * work.task + which] += lane_sum(load(work.noise + which * build.LANES))

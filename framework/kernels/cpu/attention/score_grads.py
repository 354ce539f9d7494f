"""What backward does between its products, with the weights recomputed from each row's state.

With P the weights and G the dropout gains: dV = (P G)^T dO, dS = P (G dO V^T - delta),
dQ = scale dS K and dK = scale dS^T Q.
"""

from framework.kernels.cpu.attention import int16_noise, softmax
from framework.kernels.cpu.attention.addressing import (
    column_stride,
    figure_rows,
    mask_rows,
    query_rows,
)
from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.attention.scores import (
    finish_scores,
)
from framework.kernels.cpu.attention.visibility import (
    FAINT,
    HIDDEN,
    classify,
    highest_score,
    underflows,
)
from framework.kernels.cpu.matmul.packing import (
    put_row,
)
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.dropout import kept
from framework.kernels.cpu.simd.elementary import weight_of
from framework.kernels.cpu.simd.int16 import nearest
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import doubles_at, load, locate, reals_at, store
from framework.kernels.cpu.simd.rows import get, open_row
from framework.kernels.cpu.simd.structs import given
from framework.kernels.cpu.simd.vectors import fma, lane_sum, real, where


@native
def load_rows(job: Job, work: Work, tile: Tile) -> None:
    """Each row's softmax state, and its delta: dO . O, less the gradient of the log-sum-exp."""
    grads, size, rounded = job.grads, job.tiling.value_size, tile.rounded_out_grads
    rows = query_rows(work, tile, grads.out)[0]
    for lane in range(tile.count):
        start = locate(job.out, work.sequence, work.query_start + tile.row[lane], tile.head[lane])
        out, total = open_row(start, job.out.strides[3], size), real(0)
        out_grad = open_row(rows[lane], grads.out.strides[3], size)
        for at in range(0, size, build.LANES):
            x = get(out_grad, at)
            if build.INT16:  # as `dO . V` has it, so that their rounding cancels
                x = nearest(x, rounded.steps[lane], rounded.inverse_steps[lane])
            total = fma(get(out, at), x, total)
        tile.delta[lane] = lane_sum(total)
    if given(grads.lse):
        cells = figure_rows(work, tile, grads.lse)
        for lane in range(tile.count):
            tile.delta[lane] -= reals_at(cells[lane])[0]
    softmax.resume(job, work, tile)
    if job.phase == 0 and given(grads.delta):
        cells = figure_rows(work, tile, grads.delta)
        for lane in range(tile.count):
            reals_at(cells[lane])[0] = tile.delta[lane]


@inline
def is_needed(job: Job, work: Work, tile: Tile) -> bool:
    """Whether the block has any weight for this tile."""
    level = classify(job, work, tile)
    if level == HIDDEN or level > FAINT:
        return level != HIDDEN
    return not underflows(tile, tile.maximum, highest_score(job, work, tile, level))


@native
def _score_gradients(job: Job, work: Work, tile: Tile) -> None:
    """Turn scores into weights after dropout, and the weights' gradients into the scores'."""
    index, drops, threshold, gain = (
        work.index,
        given(job.seed_offset),
        job.threshold,
        real(job.gain),
    )
    for lane in range(work.lane0, work.lane1, build.LANES):
        shift, reciprocal = load(tile.maximum + lane), load(tile.total + lane)
        low, high, delta = (
            load(tile.random_low + lane),
            load(tile.random_high + lane),
            load(tile.delta + lane),
        )
        scores, grads = work.scores + lane, work.score_grads + lane
        for n in range(work.key0, (work.key1 + 3) & -4):
            at = n * build.TILE
            weight = weight_of(load(scores + at) - shift) * reciprocal
            dropped = weight
            if drops:
                dropped = where(kept(low, high, index[n], threshold), weight * gain, 0)
                store(grads + at, dropped * load(grads + at) - weight * delta)
            else:
                store(grads + at, weight * (load(grads + at) - delta))
            store(scores + at, dropped)


@inline
def _add_at(address: int, is_double: int, amount: float) -> None:
    if is_double:
        doubles_at(address)[0] += amount
    else:
        reals_at(address)[0] += amount


@native
def _add_mask_gradient(job: Job, work: Work, tile: Tile) -> None:
    mask, rows, index, grads = job.grads.mask, work.addresses, work.index, work.score_grads
    mask_rows(rows, work, tile, mask)
    stride, copy = column_stride(mask), work.task * job.grads.mask_copy_bytes
    is_double = job.grads.mask_is_double
    if mask.shape[1] == 1 and mask.shape[2] == 1 and not build.NARROW:
        for n in range(work.key0, work.key1):
            total = real(0)
            for lane in range(work.lane0, work.lane1, build.LANES):
                total += load(grads + (n * build.TILE + lane))
            _add_at(rows[0] + copy + index[n] * stride, is_double, lane_sum(total))
        return
    for lane in range(work.lane0, min(work.lane1, tile.count)):
        for n in range(work.key0, work.key1):
            _add_at(rows[lane] + copy + index[n] * stride, is_double, grads[n * build.TILE + lane])


@native
def differentiate(job: Job, work: Work, tile: Tile) -> None:
    """From the patch's two dot products, Q K^T and dO V^T, to P G and dS in their places."""
    if build.hook.CHANGES_SCORES:
        for at in range(work.key0 * build.TILE, work.key1 * build.TILE, build.LANES):
            store(work.raw_scores + at, load(work.scores + at))
    finish_scores(job, work, tile)
    _score_gradients(job, work, tile)
    if build.INT16:
        int16_noise.add_scores(work, tile)
    if given(job.grads.mask):
        _add_mask_gradient(job, work, tile)
    for lane in range(work.lane0, work.lane1, build.LANES):
        build.hook.score_grad(job, work, tile, lane)


@inline
def put_query_grads(job: Job, work: Work, tile: Tile) -> None:
    rows = query_rows(work, tile, job.grads.query)[0]
    for lane in range(tile.count):
        put_row(rows[lane], tile.sums + lane * job.tiling.row, job.tiling.size, job.scale)

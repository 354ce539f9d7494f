"""Attention and its gradients, with the whole score matrix in memory."""

import operator

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, BOOL, FLOAT64, INT64, Tensor
from framework.kernels.dropout import kept
from framework.kernels.guards import guarded
from framework.kernels.lowering.problem import Problem
from framework.kernels.math.hooks import ArrayHook
from framework.kernels.math.product import product
from framework.kernels.math.sequences import ALL, Sequences
from framework.kernels.shared_gradients import adding_both_uses

_SCORES_AT_A_TIME = 2**22  # in a search for bad indices


class _Scores:
    """A problem's queries, keys and scores, as dense `[B, H, rows, columns]` arrays."""

    def __init__(self, given: Problem, rows: slice = ALL) -> None:
        problem, device = guarded(given), device_of(given.query)
        xp = self.xp = device.xp
        real = self.real = ACCUMULATOR[problem.query.dtype]
        batch, _, key_length = problem.sizes
        heads, self.key_heads = problem.query.shape[2], problem.key.shape[2]
        queries = self.queries = Sequences(xp, problem.query, problem.queries, part=rows)
        keys = self.keys = Sequences(xp, problem.key, problem.keys, problem.block_table)
        shape = (batch, heads, queries.row.size, key_length)

        offset = keys.lengths - queries.lengths if problem.offset is None else problem.offset
        start = xp.asarray(offset).astype(INT64).reshape(-1, 1)
        position = start[..., None, None] + queries.row.T
        visible = queries.present[:, None, :, None] & keys.present[:, None, None, :]
        bias, self.used = None, keys.present & ~keys.lost
        if problem.left is not None:
            visible = visible & (keys.row >= position - problem.left)
            self.used = self.used & (keys.row >= start - problem.left)
        if problem.right is not None:
            visible = visible & (keys.row <= position + problem.right)
        if problem.mask is not None:
            mask = problem.mask[:, :, ALL if problem.mask.shape[2] == 1 else queries.part]
            mask = mask[..., :key_length]
            if mask.dtype != BOOL:
                bias = _to_bias(xp, mask, real)
                mask = bias != -np.inf
            visible = visible & mask
            if problem.pads_keys and shape[2]:
                self.used = self.used & mask[:, 0, 0]

        self.q = queries.gather(problem.query, real)
        self.k = keys.scaled(
            keys.gather(problem.key, real, self.used), problem.key_scale, self.used
        )
        score = self.raw_score = self.by_group(self.q, self.k.swapaxes(2, 3)) * problem.scale
        self.hook = None
        if problem.hook is not None and score.size:
            b, h = xp.arange(batch).reshape(-1, 1, 1, 1), xp.arange(heads).reshape(-1, 1, 1)
            places = {"b": b, "h": h, "i": position, "j": keys.row, "r": queries.row.T}
            self.hook = ArrayHook(problem.hook, device, real, **places)
            if self.hook.code.score is not None:
                score = self.hook.run(self.hook.code.score, score=score)[0]
            if self.hook.code.keep is not None:
                visible = visible & self.hook.run(self.hook.code.keep)[0]
            if problem is not given and xp is np:
                self.hook.refuse_bad_indices(self.raw_score, visible)
        score = xp.where(
            keys.lost[:, None, None, :], np.nan, score if bias is None else score + bias
        )
        self.score = xp.where(visible, xp.broadcast_to(score, shape), -np.inf)

    def _stacked(self, x: Tensor) -> Tensor:
        """`[B, H, S, n]` with each key head's group of query heads stacked along the rows."""
        batch, heads, rows, columns = x.shape
        return x.reshape(batch, self.key_heads, heads // self.key_heads * rows, columns)

    def by_group(self, per_query: Tensor, per_key: Tensor) -> Tensor:
        stacked = product(self._stacked(per_query), per_key)
        return stacked.reshape(*per_query.shape[:3], per_key.shape[3])

    def over_group(self, left: Tensor, right: Tensor) -> Tensor:
        """`left^T right`, summed over each key head's group."""
        return product(self._stacked(left).swapaxes(2, 3), self._stacked(right))


class _Softmax(_Scores):
    """Those, with the values and the weights."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        xp, real, shape = self.xp, self.real, self.score.shape
        stored = self.keys.gather(problem.value, real, self.used)
        self.v = self.keys.scaled(stored, problem.value_scale, self.used)
        sink = xp.full((*shape[:3], 1), -np.inf, real)
        if problem.sinks is not None:
            sink[...] = problem.sinks.astype(real).reshape(-1, 1, 1)
        logits = xp.concatenate([self.score, sink], axis=3)
        del self.score
        self.maximum = logits.max(axis=3, keepdims=True)
        weights = xp.exp(logits - xp.where(self.maximum == -np.inf, 0, self.maximum))
        self.total = _sum(weights, 3)
        weights /= xp.where(self.total == 0, 1, self.total)
        self.weights, self.sink_weight = weights[..., :-1], weights[..., -1:]
        self.gain: Tensor = 1
        if problem.dropout is not None:
            self.gain = kept(xp, problem.dropout, shape).astype(real) * problem.dropout.gain
        self.spoiled = self.queries.bad | self.keys.bad

    def store_rows(self, columns: Tensor, tensor: Tensor) -> None:
        """Write per-row figures to a `[B, H, Sq, n]` tensor."""
        self.queries.scatter(columns, tensor.transpose(0, 2, 1, 3), self.spoiled)


def _sum(x: Tensor, *axes: int) -> Tensor:
    return x.sum(axis=axes, dtype=FLOAT64, keepdims=True).astype(x.dtype, copy=False) if axes else x


def _to_bias(xp: Tensor, mask: Tensor, real: np.dtype[np.generic]) -> Tensor:
    """A float mask in the accumulator dtype. Finite values stay finite, so they never hide."""
    if mask.dtype.itemsize > real.itemsize:
        largest = float(np.finfo(np.float32).max)
        mask = xp.where(xp.isinf(mask), mask, xp.clip(mask, -largest, largest))
    return mask.astype(real)


@np.errstate(all="ignore")
def refuse_bad_indices(problem: Problem) -> None:
    """After a guarded kernel on the host: raise if a bad index is why some row is NaN."""
    result = problem.out if problem.lse is None else problem.lse.transpose(0, 2, 1)[..., None]
    firsts = Sequences(np, problem.query, problem.queries).gather(result[..., :1], FLOAT64)
    spoiled = np.isnan(firsts).any(axis=(0, 1, 3))
    batch, _, key_length = problem.sizes
    step = max(1, _SCORES_AT_A_TIME // (batch * problem.query.shape[2] * key_length))
    for part in np.unique(np.flatnonzero(spoiled) // step):
        _Scores(problem, slice(part * step, (part + 1) * step))


@np.errstate(all="ignore")
def forward(problem: Problem) -> None:
    softmax = _Softmax(problem)
    xp = softmax.xp
    dropped = softmax.weights * softmax.gain
    softmax.queries.scatter(softmax.by_group(dropped, softmax.v), problem.out, softmax.spoiled)
    if problem.state is not None:
        softmax.store_rows(xp.concatenate([softmax.maximum, softmax.total], axis=3), problem.state)
    if problem.lse is not None:
        softmax.store_rows(softmax.maximum + xp.log(softmax.total), problem.lse[..., None])
    if problem.weights is not None:
        weights = problem.weights
        weights[:, :, : dropped.shape[2], : dropped.shape[3]] = dropped.astype(weights.dtype)


@np.errstate(all="ignore")
def key_weights(problem: Problem, sums: Tensor) -> None:
    if problem.lse is None:
        forward(problem)
    scores = _Scores(problem)
    xp, queries, keys = scores.xp, scores.queries, scores.keys
    figures: Tensor = problem.state if problem.lse is None else problem.lse[..., None]
    figures = queries.gather(figures.transpose(0, 2, 1, 3), scores.real)
    shift, total = figures[..., :1], figures[..., 1:] if problem.lse is None else 1
    weights = xp.exp(scores.score - xp.where(shift == -np.inf, np.inf, shift)) / total
    weights = xp.where(scores.score == -np.inf, 0, weights)
    by_key = sums.transpose(0, 2, 1)[..., None]
    keys.scatter(_sum(weights, 2).swapaxes(2, 3), by_key, queries.bad | keys.bad)


@np.errstate(all="ignore")
def backward(problem: Problem, grads: Problem) -> None:
    with adding_both_uses(grads, device_of(problem.query).xp.zeros, operator.call) as apart:
        _backward(problem, apart)


def _backward(problem: Problem, grads: Problem) -> None:
    softmax = _Softmax(problem)
    queries, keys, spoiled = softmax.queries, softmax.keys, softmax.spoiled
    out_grad = queries.gather(grads.out, softmax.real)

    weights_grad = softmax.by_group(out_grad, softmax.v.swapaxes(2, 3)) * softmax.gain
    delta = _sum(softmax.weights * weights_grad, 3)
    if grads.lse is not None:
        lse_grad = queries.gather(grads.lse.transpose(0, 2, 1)[..., None], softmax.real)
        delta = delta - softmax.xp.where(softmax.total == 0, 0, lse_grad)
    score_grad = softmax.weights * (weights_grad - delta)

    if grads.mask is not None:
        axes = tuple(axis for axis, size in enumerate(grads.mask.shape) if size == 1)
        total = _sum(score_grad, *axes)
        grads.mask[:, :, : total.shape[2], : total.shape[3]] = total.astype(grads.mask.dtype)
    if grads.sinks is not None:
        total = -_sum(softmax.sink_weight * delta, 0, 2, 3).ravel()
        grads.sinks[...] = total.astype(grads.sinks.dtype)
    if softmax.hook is not None and softmax.hook.code.score is not None:
        score_grad = softmax.hook.backward(softmax.raw_score, score_grad, grads.hook_tensors)
    score_grad = score_grad * problem.scale

    queries.scatter(softmax.by_group(score_grad, softmax.k), grads.query, spoiled)
    key_grad = softmax.over_group(score_grad, softmax.q)
    value_grad = softmax.over_group(softmax.weights * softmax.gain, out_grad)
    keys.scatter(keys.scaled(key_grad, problem.key_scale, softmax.used), grads.key, spoiled)
    keys.scatter(keys.scaled(value_grad, problem.value_scale, softmax.used), grads.value, spoiled)

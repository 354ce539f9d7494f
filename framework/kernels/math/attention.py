"""Attention and its gradients, with the whole score matrix in memory."""

import numpy as np

from framework.devices import device_of
from framework.dtypes import ACCUMULATOR, BOOL, INT64, Tensor
from framework.kernels.dropout import kept
from framework.kernels.math.hooks import ArrayHook
from framework.kernels.math.product import product
from framework.kernels.math.sequences import Sequences
from framework.kernels.problem import Problem


class _Softmax:
    """A problem's operands and weights, as dense `[B, H, rows, columns]` arrays."""

    def __init__(self, problem: Problem) -> None:
        device = device_of(problem.query)
        xp = self.xp = device.xp
        real = self.real = ACCUMULATOR[problem.query.dtype]
        batch, query_length, key_length = problem.sizes
        heads, self.key_heads = problem.query.shape[2], problem.key.shape[2]
        shape = (batch, heads, query_length, key_length)
        queries = self.queries = Sequences(xp, problem.query, problem.queries)
        keys = self.keys = Sequences(xp, problem.key, problem.keys, problem.block_table)

        offset = keys.lengths - queries.lengths if problem.offset is None else problem.offset
        position = xp.asarray(offset).astype(INT64).reshape(-1, 1, 1, 1) + queries.row.T
        visible = queries.present[:, None, :, None] & keys.present[:, None, None, :]
        if problem.left is not None:
            visible = visible & (keys.row >= position - problem.left)
        if problem.right is not None:
            visible = visible & (keys.row <= position + problem.right)
        bias, used = None, keys.present & ~keys.lost
        if problem.mask is not None:
            mask = problem.mask[:, :, :query_length, :key_length]
            if mask.dtype != BOOL:
                bias = _to_bias(xp, mask, real)
                mask = bias != -np.inf
            visible = visible & mask
            if problem.pads_keys and query_length:
                used = used & mask[:, 0, 0]

        self.q = queries.gather(problem.query, real)
        self.k = keys.gather(problem.key, real, used)
        self.v = keys.gather(problem.value, real, used)
        score = self.raw_score = self.by_group(self.q, self.k.swapaxes(2, 3)) * problem.scale
        self.hook = None
        if problem.hook is not None and score.size:
            b, h = xp.arange(batch).reshape(-1, 1, 1, 1), xp.arange(heads).reshape(-1, 1, 1)
            self.hook = ArrayHook(problem.hook, device, real, b=b, h=h, i=position, j=keys.row)
            if self.hook.code.score is not None:
                score = self.hook.run(self.hook.code.score, score=score)[0]
            if self.hook.code.keep is not None:
                visible = visible & self.hook.run(self.hook.code.keep)[0]
        score = xp.where(
            keys.lost[:, None, None, :], np.nan, score if bias is None else score + bias
        )
        score = xp.where(visible, xp.broadcast_to(score, shape), -np.inf)

        sink = xp.full((*shape[:3], 1), -np.inf, real)
        if problem.sinks is not None:
            sink[...] = problem.sinks.astype(real).reshape(-1, 1, 1)
        logits = xp.concatenate([score, sink], axis=3)
        self.maximum = logits.max(axis=3, keepdims=True)
        weights = xp.exp(logits - xp.where(self.maximum == -np.inf, 0, self.maximum))
        self.total = weights.sum(axis=3, keepdims=True)
        weights /= xp.where(self.total == 0, 1, self.total)
        self.weights, self.sink_weight = weights[..., :-1], weights[..., -1:]
        self.gain: Tensor = 1
        if problem.dropout is not None:
            self.gain = kept(xp, problem.dropout, shape).astype(real) * problem.dropout.gain
        self.spoiled = queries.bad | keys.bad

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

    def store_rows(self, columns: Tensor, tensor: Tensor) -> None:
        """Write per-row figures to a `[B, H, Sq, n]` tensor."""
        self.queries.scatter(columns, tensor.transpose(0, 2, 1, 3), self.spoiled)


def _to_bias(xp: Tensor, mask: Tensor, real: np.dtype[np.generic]) -> Tensor:
    """A float mask in the accumulator dtype. Finite values stay finite, so they never hide."""
    if mask.dtype.itemsize > real.itemsize:
        largest = float(np.finfo(np.float32).max)
        mask = xp.where(xp.isinf(mask), mask, xp.clip(mask, -largest, largest))
    return mask.astype(real)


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
def backward(problem: Problem, grads: Problem) -> None:
    softmax = _Softmax(problem)
    queries, keys, spoiled = softmax.queries, softmax.keys, softmax.spoiled
    out_grad = queries.gather(grads.out, softmax.real)

    weights_grad = softmax.by_group(out_grad, softmax.v.swapaxes(2, 3)) * softmax.gain
    delta = (softmax.weights * weights_grad).sum(axis=3, keepdims=True)
    if grads.lse is not None:
        delta = delta - softmax.xp.where(softmax.total == 0, 0, grads.lse[..., None])
    score_grad = softmax.weights * (weights_grad - delta)

    if grads.mask is not None:
        axes = tuple(axis for axis, size in enumerate(grads.mask.shape) if size == 1)
        total = score_grad.sum(axis=axes, keepdims=True)
        grads.mask[:, :, : total.shape[2], : total.shape[3]] = total.astype(grads.mask.dtype)
    if grads.sinks is not None:
        total = -(softmax.sink_weight * delta).sum(axis=(0, 2, 3))
        grads.sinks[...] = total.astype(grads.sinks.dtype)
    if softmax.hook is not None and softmax.hook.code.score is not None:
        score_grad = softmax.hook.backward(softmax.raw_score, score_grad, grads.hook_tensors)
    score_grad = score_grad * problem.scale

    queries.scatter(softmax.by_group(score_grad, softmax.k), grads.query, spoiled)
    keys.scatter(softmax.over_group(score_grad, softmax.q), grads.key, spoiled)
    keys.scatter(softmax.over_group(softmax.weights * softmax.gain, out_grad), grads.value, spoiled)

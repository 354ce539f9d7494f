"""The twin of `math`'s attention, which knows nothing of masks, windows or patterns.

`math` gives the weights `w` as constants. If each score moves by `d`, they become
`w exp(d) / sum(w exp(d))`. So `d`, which is 0 but has the score's derivatives, is all that is new.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from framework.base.dtypes import ACCUMULATOR, BOOL
from framework.base.view import View
from framework.interop.torch.plain.hooks import hooked
from framework.interop.torch.plain.memory import Memories
from framework.kernels.dropout import kept
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.lowering.sparse import SparseProblem
from framework.kernels.math import attention, sparse


def _constants(problem: Problem) -> tuple[np.ndarray, ...]:
    """The weights, the log-sum-exp as `[B, S, H, 1]`, and dropout's factors."""
    (entries, stored, heads, _), (batch, *lengths) = problem.query.shape, problem.sizes
    real, shape = ACCUMULATOR[problem.query.dtype], (batch, heads, lengths[0], lengths[1])
    weights, lse = np.zeros(shape, real), np.zeros((entries, heads, stored), real)
    out = np.empty_like(problem.out)
    attention.forward(replace(problem, out=out, state=None, dropout=None, weights=weights, lse=lse))
    dropout = problem.dropout
    gain = 1 if dropout is None else kept(np, dropout, shape).astype(real) * dropout.gain
    return weights, lse.transpose(0, 2, 1)[..., None], np.asarray(gain, real)


class _Side:
    """Moves rows between `[B, S, H, n]` storage and a `[sequence, H, row, n]` grid."""

    def __init__(self, memories: Memories, stored: View, rows: Rows | None) -> None:
        self.entries, self.stored = stored.shape[:2]
        self.row = memories.range(self.stored if rows is None else rows.longest)
        self.lengths = memories.read(self.stored if rows is None else rows.lengths).reshape(-1, 1)
        starts = memories.range(self.entries) * self.stored
        if rows is not None and rows.starts is not None:
            starts = memories.read(rows.starts)
        # Rows that do not exist share one more row of storage.
        places = starts[:, None] + self.row
        self.places = places.where(self.row < self.lengths, self.entries * self.stored)

    def gather(self, tensor: Tensor) -> Tensor:
        rows = torch.cat([tensor.flatten(0, 1), tensor.new_zeros((1, *tensor.shape[2:]))])
        return rows[self.places].transpose(1, 2)

    def scatter(self, grid: Tensor) -> Tensor:
        rows = grid.new_zeros((self.entries * self.stored + 1, grid.shape[1], grid.shape[3]))
        rows = rows.index_add(0, self.places.flatten(), grid.transpose(1, 2).flatten(0, 1))
        return rows[:-1].unflatten(0, (self.entries, self.stored))


def _attend(memories: Memories, problem: Problem, constants: Sequence[Tensor]) -> None:
    (weights, stored_lse, gain), read = constants, memories.read
    queries = _Side(memories, problem.query, problem.queries)
    keys = _Side(memories, problem.key, problem.keys)
    (batch, heads, rows, columns), real, visible = weights.shape, weights.dtype, weights != 0

    def for_each_head(stored: View, scale: View | None) -> Tensor:
        """Keys that no query sees may hold anything."""
        is_seen, grid = visible.any(2)[..., None], weights.new_ones(())
        for view in filter(None, (stored, scale and scale[..., None])):
            factor = keys.gather(read(view).to(real))
            grid = grid * factor.repeat_interleave(heads // stored.shape[2], 1).where(is_seen, 0)
        return grid

    def movement(x: Tensor) -> Tensor:
        return (x - x.detach()).to(real).where(visible, 0)

    query = queries.gather(read(problem.query).to(real))
    score = query @ for_each_head(problem.key, problem.key_scale).mT * problem.scale
    if problem.hook is not None and problem.hook.code.score is not None and score.numel():
        offset = keys.lengths - queries.lengths if problem.offset is None else read(problem.offset)
        b, h, r = memories.range(batch, -4), memories.range(heads, -3), queries.row[:, None]
        places = {"b": b, "h": h, "i": offset.reshape(-1, 1, 1, 1) + r, "j": keys.row, "r": r}
        score = hooked(memories, problem.hook, score, visible, **places)
    moved = movement(score)
    if problem.mask is not None and problem.mask.dtype != BOOL:
        moved = moved + movement(read(problem.mask[:, :, :rows, :columns]))

    lse, total = queries.gather(stored_lse), 1 + (weights * moved.expm1()).sum(3, keepdim=True)
    if problem.sinks is not None:
        sinks = read(problem.sinks).to(real)[:, None, None]
        sink_weight = (sinks.detach() - lse).exp().nan_to_num(0, 0)
        total = total + sink_weight * (sinks - sinks.detach()).where(sink_weight != 0, 0).expm1()
    dropped = weights * moved.exp() / total * gain
    value = for_each_head(problem.value, problem.value_scale)
    memories.write(problem.out, queries.scatter(dropped @ value))
    if problem.lse is not None:
        memories.write(problem.lse, (stored_lse + queries.scatter(total.log()))[..., 0].mT)
    if problem.weights is not None:
        memories.write(problem.weights[:, :, :rows, :columns], dropped)


def dense(memories: Memories, problem: Problem) -> None:
    _attend(memories, problem, memories.on_host(_constants, problem))


def patterned(memories: Memories, problem: SparseProblem) -> None:
    with np.errstate(all="ignore"):  # a key that is not stored has the bias log(0)
        constants = memories.on_host(lambda x: _constants(sparse.as_dense(x)[0]), problem)
    _attend(memories, sparse.length_first(problem), constants)

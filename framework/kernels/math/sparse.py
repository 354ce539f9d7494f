"""Sparse attention as dense attention: a column stored `n` times has the bias `log(n)`."""

import math
from typing import Any

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, BOOL, INT64, Tensor
from framework.kernels.lowering.problem import Problem
from framework.kernels.lowering.sparse import SparseProblem
from framework.kernels.math import attention


def _tally(xp: Any, shape: tuple[int, ...], index: Tensor, amounts: Tensor) -> Tensor:
    """Sums of `amounts` by pattern and flat `index`. Integer sums do not depend on their order."""
    totals = xp.zeros(math.prod(shape), np.int32)
    starts = xp.arange(0, totals.size, math.prod(shape[2:])).reshape(*shape[:2], 1)
    np.add.at(totals, starts + index, amounts.astype(np.int32))
    return totals.reshape(shape)


def _counts(xp: Any, problem: SparseProblem) -> tuple[Tensor, Tensor]:
    """How often each row stores each key, and which rows are malformed. Nothing syncs."""
    offsets, columns = (xp.asarray(x).astype(INT64) for x in (problem.offsets, problem.columns))
    patterns = problem.patterns
    rows, keys, entries = problem.query.shape[2], problem.key.shape[2], columns.shape[2]
    start, end = offsets[..., :-1], offsets[..., 1:]
    row = xp.arange(rows)
    valid = (start >= 0) & (start <= end) & (end <= entries) & ((row > 0) | (start == 0))

    def spread(per_row: Tensor) -> Tensor:
        """For each entry, the sum of `per_row` over the rows that hold it."""
        rises, falls = (
            _tally(xp, (*patterns, entries + 1), xp.clip(edge, 0, entries), per_row * valid)
            for edge in (start, end)
        )
        return (rises - falls).cumsum(axis=2)[..., :-1]

    holders, owner = spread(xp.ones_like(row)), xp.clip(spread(row), 0, rows)
    column = xp.where((columns < 0) | (columns >= keys), keys, columns)
    cell = owner * (keys + 1) + column  # the last column collects those out of range
    counts = _tally(xp, (*patterns, rows + 1, keys + 1), cell, holders)[:, :, :-1]
    overlapping = (holders > 1).any(axis=2, keepdims=True)
    return counts[..., :-1], ~valid | overlapping | (counts[..., -1] > 0)


def as_dense(problem: SparseProblem) -> tuple[Problem, Tensor]:
    """The dense problem, and its rows that must be NaN as `[B, H, Sq, 1]`."""
    xp, real = device_of(problem.query).xp, ACCUMULATOR[problem.query.dtype]
    counts, malformed = _counts(xp, problem)
    key, value, stored, spoiled = problem.key, problem.value, counts > 0, malformed[..., None]
    bias = xp.log(counts.astype(real))
    key_mask = None if problem.key_mask is None else problem.key_mask[:, None, None, :]
    for mask in (key_mask, problem.pair_mask):
        if mask is not None:
            bias = xp.where(mask.astype(BOOL), bias, -np.inf)
            spoiled = spoiled | (stored & (mask < 0)).any(axis=3, keepdims=True)
    if key_mask is not None:  # padding may hold NaN
        present = key_mask.astype(BOOL).swapaxes(2, 3)
        key, value = (xp.where(present, x, xp.zeros((), x.dtype)) for x in (key, value))
    dense = length_first(problem._replace(key=key, value=value))
    dense.mask = xp.where(spoiled, np.nan, bias)
    return dense, spoiled


def length_first(problem: SparseProblem) -> Problem:
    query, key, value, out = (x.swapaxes(1, 2) for x in (*problem[:3], problem.out))
    return Problem(query, key, value, out, problem.scale, problem.state)


@np.errstate(all="ignore")
def forward(problem: SparseProblem) -> None:
    dense, spoiled = as_dense(problem)
    attention.forward(dense)
    if problem.key.shape[2] == 0:  # there is no score to carry the NaN
        problem.out[...] = device_of(spoiled).xp.where(spoiled, np.nan, 0).astype(problem.out.dtype)


@np.errstate(all="ignore")
def backward(problem: SparseProblem, grads: SparseProblem) -> None:
    attention.backward(as_dense(problem)[0], length_first(grads))

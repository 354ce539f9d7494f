"""Decides whether a hook's indices must be checked as it runs. Most calls can show none is bad.

A checked hook gives NaN for a bad read. On a GPU that is the answer. On the host, `math` looks
again at the rows that came out NaN, and raises.
"""

import dataclasses
import functools

import numpy as np

from framework.base.devices import CPU
from framework.base.dtypes import FLOAT64, Tensor
from framework.base.hooks import BoundHook, Hook, Program
from framework.base.view import Slot, View
from framework.kernels.lowering.indices import extremes
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.math.hooks import ArrayHook

Ends = tuple[int, int]
_ANY_OFFSET = (-(2**60), 2**60)


def _ends(values: int | Slot | Tensor, unknown: Ends) -> Ends:
    """Only `math` has an array's values."""
    if isinstance(values, int):
        return values, values
    return extremes(values) if isinstance(values, np.ndarray) else unknown


def _lengths(rows: Rows | None, longest: int) -> Ends:
    if rows is None:
        return longest, longest
    return _ends(rows.lengths, (0, rows.bound if isinstance(rows.lengths, View) else longest))


def _box(problem: Problem) -> tuple[Ends, ...]:
    """The least and the largest `b`, `h`, `i`, `j` and `r`."""
    batch, query_length, key_length = problem.sizes
    queries, keys = _lengths(problem.queries, query_length), _lengths(problem.keys, key_length)
    if isinstance(problem.key, View) and problem.key.growing:  # its length is only a bound
        keys = 0, key_length
    if problem.offset is None:
        positions = keys[0] - queries[1], keys[1] - 1
    else:
        least, most = _ends(problem.offset, _ANY_OFFSET)
        positions = least, most + queries[1] - 1
    heads = problem.query.shape[2]
    return (0, batch - 1), (0, heads - 1), positions, (0, keys[1] - 1), (0, queries[1] - 1)


@functools.lru_cache(maxsize=1024)
def _is_safe(
    code: Hook, ints: tuple[int, ...], shapes: tuple[tuple[int, ...], ...], box: tuple[Ends, ...]
) -> bool:
    assert code.guard is not None
    hook = ArrayHook(BoundHook(dataclasses.replace(code, tensors=()), (), ints, ()), CPU, FLOAT64)
    names: dict[str, Tensor] = {f"tensor{n}": shape for n, shape in enumerate(shapes)}
    for name, (low, high) in zip("bhijr", box, strict=True):
        names |= {f"{name}_lo": np.int64(low), f"{name}_hi": np.int64(high)}
    with np.errstate(all="ignore"):
        return bool(hook.run(code.guard.is_safe, extent=tuple.__getitem__, **names)[0])


@functools.cache
def _checking(code: Hook) -> Hook:
    assert code.guard is not None
    return dataclasses.replace(
        code,
        score=code.guard.score,
        score_grad=code.score_grad or Program((), ("grad",)),
        keep=code.guard.keep,
        bounds=code.guard.bounds,
    )


def guarded(problem: Problem) -> Problem:
    """`problem` itself if no index can be bad, and otherwise a copy whose hook checks them."""
    hook = problem.hook
    if hook is None or hook.code.guard is None or 0 in problem.sizes:
        return problem
    if _is_safe(hook.code, hook.ints, tuple(tuple(x.shape) for x in hook.tensors), _box(problem)):
        return problem
    return dataclasses.replace(problem, hook=hook._replace(code=_checking(hook.code)))

"""Each key's weights, summed over a head's queries: a `Problem` with no values, and the sums.

A backend has `key_weights(program, problem, sums)`. It reads `problem.lse`, or without one runs
forward for `problem.state`. `sums` is `[B, H, Sk]` in the accumulator dtype, and arrives zeroed.
Packed keys lie in its batch entry 0, and paged ones by their position. A hidden key gets nothing
from a row, even from one that is NaN.
"""

from typing import Any

from framework.base.dtypes import ACCUMULATOR
from framework.base.hooks import Variant
from framework.base.view import View
from framework.kernels.lowering import attention
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder


def _normalised(program: Builder, problem: Problem, lse: View | None) -> Problem:
    real, (entries, rows, heads, _) = ACCUMULATOR[problem.query.dtype], problem.query.shape
    if lse is None:
        problem.state = program.empty((entries, heads, rows, 2), real)
    else:
        problem.lse = lse if lse.dtype == real else program.dense(lse, real)
    return problem


def key_weights(program: Builder, hooks: Variant, args: dict[str, Any]) -> tuple[Problem, View]:
    featureless = {"value": args["key"][..., :0], "out": args["query"][..., :0]}
    given = args | featureless | {"softmax_state": None, "seed_offset": None}
    problem, sums = attention.variant(program, hooks, given), args["weights"]
    return _normalised(program, problem, problem.lse), sums[None] if sums.ndim == 2 else sums


def reduced_scores(
    program: Builder, query: View, key: View, softmax_lse: View, sums: View
) -> tuple[Problem, View]:
    problem = attention.sdpa(
        program, query, key, key[..., :0], None, 0.0, False, None, query[..., :0], None, None
    )
    return _normalised(program, problem, softmax_lse[:, :, : query.shape[1]]), sums[:, :, 0]

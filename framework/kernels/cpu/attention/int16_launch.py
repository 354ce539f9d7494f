"""Whether an attention call's wide kernels multiply int16, and within what error."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.base.dtypes import Tensor
from framework.kernels.cpu.attention.job import Fields, storage_of
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.matmul.int16_launch import MOST_ERROR, note_products, objection_for
from framework.kernels.hook_slope import steepest_slope
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder, Launch, Record

_LEAST_FEATURES = 48  # of a key and a value together; with fewer, softmax takes most of the time
_MOST_SIZE = 256  # past this, rounding a value with one large element would cost over 6e-4


def _slope(problem: Problem) -> float:
    return 1.0 if problem.hook is None else max(steepest_slope(problem.hook), 1.0)


def objection_to_int16(program: Builder, problem: Problem) -> str | None:
    sizes = problem.query.shape[3], problem.value.shape[3]
    if objection := objection_for(program, problem.query.dtype):
        return objection
    if sum(sizes) < _LEAST_FEATURES or max(sizes) > _MOST_SIZE:
        return f"int16 is for head sizes from {_LEAST_FEATURES // 2} to {_MOST_SIZE}"
    if _slope(problem) == math.inf:
        return "the score expression could magnify an error without limit"
    return None


def product_fields(program: Builder, problem: Problem, narrow: bool, exact: bool) -> Fields:
    """They are empty unless the kernel is to multiply int16."""
    dtype, objection = problem.query.dtype, objection_to_int16(program, problem)
    if narrow:
        objection = "a key head has few query rows"
    elif exact:
        objection = objection or "a gradient sums many terms that may cancel"
    build = Build(dtype, flags=("narrow",) * narrow, storage=storage_of(problem))
    note_products(program, "products", build, objection)
    return {} if objection else {"score_error": MOST_ERROR[dtype] / _slope(problem)}


class Retry(NamedTuple):
    """After a backward on int16: launches that repeat it in float32, if its error was too large."""

    noise: Record  # each task's sums of squares: errors and then gradients, of scores and queries
    most_error: float
    launches: Sequence[Launch]

    def starter(self, words: Tensor, team: Any) -> Callable[[], None]:
        noise = words[self.noise.first :][: self.noise.count].view(np.float64).reshape(-1, 4)
        limit, starts = self.most_error**2, list[Callable[[], None]]()

        def start() -> None:
            score_errors, scores, query_errors, queries = noise.sum(0).tolist()
            noise.fill(0)
            if score_errors <= limit * scores and query_errors <= limit * queries:
                return
            if not starts:  # most data never needs these kernels compiled
                starts[:] = [launch.starter(words, team) for launch in self.launches]
            for each in starts:
                each()

        return start

    def __str__(self) -> str:
        return "Forward and backward again in float32, if the gradients' error is too large"

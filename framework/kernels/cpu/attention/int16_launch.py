"""Whether an attention call's wide kernels multiply int16, and within what error."""

import math

from framework.kernels.cpu.attention.job import Fields, storage_of
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.matmul.int16_launch import MOST_ERROR, note_products, objection_for
from framework.kernels.hook_slope import steepest_slope
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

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

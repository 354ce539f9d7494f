"""A pass before backward, for the gradients that `needs_exact_deltas` names."""

import dataclasses

from framework.base.dtypes import ACCUMULATOR
from framework.base.numbers import ceil_div
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.records import ExactDeltasParams
from framework.kernels.cuda.attention.shared.tiling import QUERY_GRAD
from framework.kernels.cuda.attention.shared.variants import kernel_of, variant_of
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder


def like(query_grad: Kernel) -> Kernel:
    """It has the tiles of the dQ kernel, whose first two products it repeats."""
    unit = query_grad.unit._replace(file="exact_deltas.cu")
    return query_grad._replace(unit=unit, name="exact_deltas")


def corrected(program: Builder, problem: Problem, grads: Problem, tensor_cores: bool) -> Problem:
    """`grads`, with a gradient of `lse` that also makes up for the output's rounding."""
    entries, length, heads, _ = problem.query.shape
    _, query_length, key_length = problem.sizes
    lse_grad = program.empty((entries, heads, length), ACCUMULATOR[problem.query.dtype])
    kernel, tiling = kernel_of(program.device, variant_of(QUERY_GRAD, problem, tensor_cores))
    tiles = ceil_div(query_length * (heads // problem.key.shape[2]), tiling.rows) or 1
    blocks, schedule = params.schedule(program, problem, tiles, 1, 1, key_length)
    arguments = ExactDeltasParams(
        problem=params.tile_problem(program, problem),
        schedule=schedule,
        results=params.results(problem),
        out_grad=params.matrix(grads.out),
        lse_grad=params.rows_first(grads.lse),
        corrected=params.rows_first(lse_grad),
    )
    launch_kernel(program, like(kernel), blocks, arguments)
    return dataclasses.replace(grads, lse=lse_grad)

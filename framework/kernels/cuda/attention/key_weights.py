"""Launches the kernel that sums each key's weights, after forward's if no `lse` is given."""

import math

from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cuda.attention import forward
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.records import KeyWeightsParams
from framework.kernels.cuda.attention.shared.tiling import KEY_WEIGHTS
from framework.kernels.cuda.attention.shared.variants import kernel_of, variant_of
from framework.kernels.cuda.host.arguments import divisor
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

_FOLDS = (1, 2, 4, 8)  # the lanes of a row hold columns that are 8 apart


def run(program: Builder, problem: Problem, sums: View, tensor_cores: bool) -> None:
    batch, query_length, key_length = problem.sizes
    if problem.lse is None:
        forward.run(program, problem, tensor_cores)
    group = problem.query.shape[2] // problem.key.shape[2]
    kernel, tiling = kernel_of(program.device, variant_of(KEY_WEIGHTS, problem, tensor_cores))
    fills_tiles = math.prod(problem.query.shape[:2]) >= batch * tiling.columns
    fold = 1 if fills_tiles else next((n for n in _FOLDS if n >= group), _FOLDS[-1])
    tiles = ceil_div(key_length if problem.keys is None else problem.keys.bound, tiling.rows) or 1
    shares = tiles, ceil_div(group, fold), 1, query_length * group
    blocks, schedule = params.schedule(program, problem, *shares)
    arguments = KeyWeightsParams(
        problem=params.tile_problem(program, problem),
        schedule=schedule,
        results=params.results(problem),
        sums=params.rows_first(sums),
        fold=divisor(fold),
    )
    launch_kernel(program, kernel, blocks, arguments)

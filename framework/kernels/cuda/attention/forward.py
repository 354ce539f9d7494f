"""Launches the forward kernel, splitting the keys when the queries alone leave the GPU idle."""

import functools

from framework.base.dtypes import ACCUMULATOR, BOOL
from framework.base.numbers import ceil_div
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.records import ForwardParams, MergeParams, Partials
from framework.kernels.cuda.attention.shared.tiling import FORWARD, Tiling, row_class
from framework.kernels.cuda.attention.shared.variants import kernel_of, variant_of
from framework.kernels.cuda.host.arguments import strided
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, limits, typed_unit
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

_RESIDENT_WARPS = 8  # per multiprocessor, as registers allow
_LEAST_TILES_PER_SPLIT = 2
_MOST_SPLITS = 256


def _defers_scale(problem: Problem) -> bool:
    """Whether the largest dot product gives the largest score, with room for the factor."""
    mask, hook = problem.mask, problem.hook
    is_plain = (mask is None or mask.dtype == BOOL) and (hook is None or hook.code.score is None)
    return is_plain and 1e-30 < problem.scale < 1e30


def _splits(problem: Problem, tiling: Tiling, blocks: int, multiprocessors: int) -> int:
    """Chosen from bounds that the host knows. The kernel shares out the keys that there are."""
    _, query_length, keys = problem.sizes
    if problem.left is not None and problem.right is not None:
        keys = min(keys, problem.left + problem.right + query_length)
    room = multiprocessors * _RESIDENT_WARPS // (blocks * tiling.warps)
    return max(1, min(room, keys // (_LEAST_TILES_PER_SPLIT * tiling.columns), _MOST_SPLITS))


def run(program: Builder, problem: Problem, tensor_cores: bool) -> None:
    batch, query_length, key_length = problem.sizes
    dtype, heads = problem.query.dtype, problem.query.shape[2]
    key_heads, value_size = problem.value.shape[2:]
    rows = query_length * (heads // key_heads)
    if batch == 0:
        return
    variant = variant_of(
        *(FORWARD, problem, tensor_cores),
        few_rows=row_class(rows, tensor_cores),
        defers_scale=_defers_scale(problem),
    )
    common, results = params.tile_problem(program, problem), params.results(problem)
    arguments = functools.partial(ForwardParams, problem=common, results=results)
    if hopper.takes(program, FORWARD, problem, tensor_cores, problem.out):
        hopper.launch(program, variant, problem, arguments)
        return
    kernel, tiling = kernel_of(program.device, variant)
    tiles = ceil_div(rows, tiling.rows) or 1
    slabs = tiling.slabs(FORWARD, problem.key.shape[3], value_size)
    unsplit = batch * key_heads * tiles * slabs
    splits = _splits(problem, tiling, unsplit, limits(program.device).multiprocessors)
    blocks, schedule = params.schedule(program, problem, tiles, slabs, splits, key_length)
    if splits == 1:
        launch_kernel(program, kernel, blocks, arguments(schedule=schedule))
        return

    shape, real = (splits * batch, query_length, heads), ACCUMULATOR[dtype]
    partials = Partials(
        out=params.matrix(program.empty((*shape, value_size), real)),
        state=strided(program.empty((*shape, 2), real)[..., 0]),
    )
    launch_kernel(program, kernel, blocks, arguments(schedule=schedule, partials=partials))
    merge = Kernel(typed_unit("merge.cu", dtype), "merge_splits", 128)
    merged = MergeParams(layout=common.layout, results=results, partials=partials, splits=splits)
    launch_kernel(program, merge, batch * query_length * heads, merged)

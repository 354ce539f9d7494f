"""Launches backward: a record for each query, then dQ, then dK and dV.

Each output element has one block that owns it, or is an exact sum, so the bits never vary.
"""

import functools
import math

from framework.base.dtypes import ACCUMULATOR, BYTE, Tensor
from framework.base.hooks import BadInputError
from framework.base.numbers import ceil_div
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.exact_sum import SummedGradient
from framework.kernels.cuda.attention.shared.records import (
    BackwardParams,
    Layout,
    QueryRecordsParams,
)
from framework.kernels.cuda.attention.shared.tiling import KEY_VALUE_GRAD, QUERY_GRAD, RECORD_BYTES
from framework.kernels.cuda.attention.shared.variants import kernel_of, variant_of
from framework.kernels.cuda.host.arguments import Strided, dropout, strided
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, typed_unit
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

_RECORDS_PER_BLOCK = 16


def _sum_shares(shares: Tensor, grad: Tensor) -> None:
    grad[...] = shares.sum(axis=(0, 2))


def _make_records(
    program: Builder, problem: Problem, grads: Problem, layout: Layout
) -> Strided | None:
    """Also fills the sinks' gradient."""
    entries, rows, heads, _ = problem.query.shape
    batch, query_length, _ = problem.sizes
    dtype, shares = problem.query.dtype, None
    if grads.sinks is not None:
        shares = program.zeros((entries, heads, rows), ACCUMULATOR[dtype])
    blocks = ceil_div(query_length * heads, _RECORDS_PER_BLOCK)
    arguments = QueryRecordsParams(
        layout=layout,
        results=params.results(problem),
        out_grad=params.matrix(grads.out),
        lse_grad=params.rows_first(grads.lse),
        dropout=dropout(problem.dropout),
        records=params.rows_first(program.empty((entries, heads, rows, RECORD_BYTES), BYTE), 3),
        sink_shares=params.rows_first(shares, 3),
        blocks_per_sequence=blocks,
    )
    kernel = Kernel(typed_unit("query_records.cu", dtype), "make_query_records", 128)
    launch_kernel(program, kernel, batch * blocks, arguments)
    if shares is not None:
        program.call(_sum_shares, shares, grads.sinks)
    return arguments.records


class _ScoreSums:
    """The gradients that are sums over scores: the mask's, and those of the hook's tensors."""

    def __init__(self, program: Builder, problem: Problem, grads: Problem) -> None:
        batch, query_length, key_length = problem.sizes
        shape = (batch, problem.query.shape[2], query_length, key_length)
        scores, real = math.prod(shape), ACCUMULATOR[problem.query.dtype]
        scatters = () if problem.hook is None else problem.hook.code.scatters
        by_tensor = {
            number: SummedGradient(program, gradient, scores * scatters.count(number), real)
            for number, gradient in enumerate(grads.hook_tensors)
            if gradient is not None and number in scatters
        }
        self.has_hook_grads = bool(by_tensor)
        self.mask_grad, of_mask = None, None
        if grads.mask is not None and scores:
            gradient = grads.mask[:, :, :query_length, :key_length]
            if gradient.shape == shape:
                self.mask_grad = strided(gradient)
            else:
                of_mask = SummedGradient(program, gradient, scores // gradient.size, real)
                self.mask_grad = Strided(data=None, strides=of_mask.element_strides)
        in_order = of_mask, *map(by_tensor.get, scatters)
        self.sums = [None if each is None else each.sum for each in in_order]
        self.gradients = [each for each in (*by_tensor.values(), of_mask) if each is not None]


def run(program: Builder, problem: Problem, grads: Problem, tensor_cores: bool) -> None:
    if problem.block_table is not None:
        raise BadInputError("a call with a block_table has no gradients")
    _, query_length, key_length = problem.sizes
    group_rows = query_length * (problem.query.shape[2] // problem.key.shape[2])
    common, sums = params.tile_problem(program, problem), _ScoreSums(program, problem, grads)
    arguments = functools.partial(
        BackwardParams,
        problem=common,
        out_grad=params.matrix(grads.out),
        query_grad=params.matrix(grads.query),
        key_grad=params.matrix(grads.key),
        value_grad=params.matrix(grads.value),
        records=_make_records(program, problem, grads, common.layout),
        mask_grad=sums.mask_grad,
        sums=sums.sums,
    )
    tiled = grads.out, grads.query, grads.key, grads.value
    on_hopper = hopper.takes(program, QUERY_GRAD, problem, tensor_cores, *tiled)
    passes = ((QUERY_GRAD, group_rows, key_length), (KEY_VALUE_GRAD, key_length, group_rows))
    for name, rows, rows_read in passes:
        variant = variant_of(
            name,
            problem,
            tensor_cores,
            mask_grad=sums.mask_grad is not None,
            hook_grads=sums.has_hook_grads,
        )
        if on_hopper:
            hopper.launch(program, variant, problem, arguments, grads.out)
            continue
        kernel, tiling = kernel_of(program.device, variant)
        tiles = ceil_div(rows, tiling.rows) or 1
        slabs = tiling.slabs(name, problem.key.shape[3], problem.value.shape[3])
        blocks, schedule = params.schedule(program, problem, tiles, slabs, 1, rows_read)
        launch_kernel(program, kernel, blocks, arguments(schedule=schedule))
    for gradient in sums.gradients:
        gradient.write(program)

"""Attention over a CSR pattern on the GPU."""

import math
from typing import Annotated

import numpy as np

from framework.base.dtypes import ACCUMULATOR, BOOL, INT64, Tensor
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cuda.host.arguments import (
    Floats2,
    Indices2,
    Indices3,
    Strided4,
    floats,
    indices,
    strided,
)
from framework.kernels.cuda.host.launch import launch_warps
from framework.kernels.cuda.host.runtime import typed_unit
from framework.kernels.cuda.host.structs import I64, Int, Pointer, Real, Struct
from framework.kernels.lowering.sparse import SparseProblem
from framework.kernels.program import Builder

_PANEL = 128  # PanelSum::kFeatures


class KeepMask(Struct):
    flags: Indices2 = None
    numbers: Floats2 = None


class SparseTensors(Struct):
    query: Strided4
    key: Strided4
    value: Strided4
    out: Strided4


class SparseParams(SparseTensors):
    offsets: Indices3
    columns: Indices3
    key_mask: KeepMask
    pair_mask: KeepMask
    states: Annotated[Pointer, "Softmax*"]  # [batch, heads, rows], or null
    batch: I64
    heads: I64
    group: I64
    rows: I64
    keys: I64
    entries: I64
    size: Int
    value_size: Int
    scale: Real


class SparseGradParams(Struct):
    problem: SparseParams
    grads: SparseTensors
    deltas: Annotated[Pointer, "Real*"]  # [batch, heads, rows]: out . out's gradient
    # The transposed pattern. An entry's cell is (pattern * keys + column) * rows + row. Sorted,
    # they give each key its rows in a fixed order, so that its gradient needs no float atomics.
    cells: Annotated[Pointer, "i64*"]  # [pattern batch, pattern heads, entries]
    pattern_batch: I64
    pattern_heads: I64


def _tasks(tensor: View, features: int = 0) -> int:
    """One for each panel of each of the tensor's rows."""
    return math.prod(tensor.shape[:3]) * ceil_div(max(tensor.shape[3], features, 1), _PANEL)


def _keep_mask(program: Builder, mask: View | None) -> KeepMask:
    if mask is not None and mask.dtype == BOOL:
        return KeepMask(flags=indices(program, mask))
    return KeepMask(numbers=floats(mask))


def _tensors(problem: SparseProblem) -> SparseTensors:
    query, key, value, out = map(strided, (problem.query, problem.key, problem.value, problem.out))
    return SparseTensors(query=query, key=key, value=value, out=out)


def _parameters(program: Builder, problem: SparseProblem) -> SparseParams:
    batch, heads, rows, size = problem.query.shape
    _, key_heads, keys, value_size = problem.value.shape
    return SparseParams(
        **vars(_tensors(problem)),
        offsets=indices(program, problem.offsets),
        columns=indices(program, problem.columns),
        key_mask=_keep_mask(program, problem.key_mask),
        pair_mask=_keep_mask(program, problem.pair_mask),
        states=problem.state,
        batch=batch,
        heads=heads,
        group=heads // key_heads,
        rows=rows,
        keys=keys,
        entries=problem.columns.shape[2],
        size=size,
        value_size=value_size,
        scale=problem.scale,
    )


def forward(program: Builder, problem: SparseProblem) -> None:
    unit, arguments = typed_unit("sparse.cu", problem.query.dtype), _parameters(program, problem)
    launch_warps(program, unit, "sparse_forward", _tasks(problem.out), arguments)


def _sort(cells: Tensor) -> None:
    cells.sort()


def backward(program: Builder, problem: SparseProblem, grads: SparseProblem) -> None:
    query, patterns = problem.query, problem.patterns
    cells = program.empty((math.prod(patterns) * problem.columns.shape[2],), INT64)
    arguments = SparseGradParams(
        problem=_parameters(program, problem),
        grads=_tensors(grads),
        deltas=program.empty(query.shape[:3], ACCUMULATOR[query.dtype]),
        cells=cells,
        pattern_batch=patterns[0],
        pattern_heads=patterns[1],
    )

    def launch(name: str, tasks: int) -> None:
        launch_warps(program, typed_unit("sparse.cu", query.dtype), name, tasks, arguments)

    program.copy(cells, np.iinfo(np.int64).max)
    launch("sparse_list_cells", math.prod(patterns) * query.shape[2])
    program.call(_sort, cells)
    launch("sparse_query_grad", _tasks(query))
    launch("sparse_key_grad", _tasks(problem.value, query.shape[3]))

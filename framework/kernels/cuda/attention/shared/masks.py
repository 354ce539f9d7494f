"""Summarises a mask tensor in cells, which tell the attention kernels what tiles to skip."""

import math
from typing import Annotated

import numpy as np

from framework.base.dtypes import ACCUMULATOR, BOOL, BYTE, INT64, DType
from framework.base.numbers import ceil_div
from framework.base.view import Slot, View
from framework.kernels.cuda.attention.shared.records import MaskTensor
from framework.kernels.cuda.host.arguments import Strided4, strided
from framework.kernels.cuda.host.launch import launch_warps
from framework.kernels.cuda.host.runtime import Unit, limits, typed_unit
from framework.kernels.cuda.host.structs import I64, Int, Pointer, Struct
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

LEAST_SCORES_WORTH_BOUNDING = 2**26  # as that takes four more launches
_CELL_SIZE = 32
_RESIDENT_WARPS = 64


class MaskCellsParams(Struct):
    mask: Strided4
    cells: Annotated[Pointer, "unsigned char*"]
    levels: Annotated[Pointer, "CellLevel*"]  # null unless faint cells are to be skipped
    any_faint: Annotated[Pointer, "unsigned*"]
    count: I64  # of the cells
    heads: I64
    rows: I64
    columns: I64
    across: Int  # cells, which may reach further than the columns


class LongestRowParams(Struct):
    tensor: Strided4
    count: I64
    rows: I64
    heads: I64
    size: I64
    side: I64
    findings: Annotated[Pointer, "Findings*"]


class FaintCellsParams(Struct):
    cells: Annotated[Pointer, "unsigned char*"]
    levels: Annotated[Pointer, "const CellLevel*"]
    bands: I64
    across: I64
    findings: Annotated[Pointer, "const Findings*"]
    scale: Annotated[float, "float"]


def cells_unit(mask: DType, dtype: DType) -> Unit:
    return Unit("mask_cells.cu", (("Mask", mask), ("Real", ACCUMULATOR[dtype])))


def _may_skip_faint_cells(problem: Problem, mask: View) -> bool:
    """Only the mask may hide keys or change scores, or a row's strong element might not count."""
    others = problem.left, problem.right, problem.queries, problem.keys, problem.hook
    scores = math.prod(problem.sizes) * problem.query.shape[2]
    is_plain = all(other is None for other in (*others, problem.key.growing))
    is_worthwhile = mask.dtype != BOOL and scores >= LEAST_SCORES_WORTH_BOUNDING
    return is_worthwhile and is_plain and not problem.has_own_storage


def _hide_faint_cells(
    program: Builder, problem: Problem, cells: View, levels: View | None, findings: View
) -> None:
    unit = typed_unit("faint_cells.cu", problem.query.dtype)
    for side, tensor in enumerate((problem.query, problem.key)):
        count, (_, rows, heads, size) = math.prod(tensor.shape[:3]), tensor.shape
        tasks = min(ceil_div(count, 4), limits(program.device).multiprocessors * _RESIDENT_WARPS)
        search = LongestRowParams(
            tensor=strided(tensor),
            count=count,
            rows=rows,
            heads=heads,
            size=size,
            side=side,
            findings=findings,
        )
        launch_warps(program, unit, "find_longest_row", tasks, search)
    bands, across = math.prod(cells.shape[:3]), cells.shape[3]
    arguments = FaintCellsParams(
        cells=cells,
        levels=levels,
        bands=bands,
        across=across,
        findings=findings,
        scale=problem.scale,
    )
    launch_warps(program, unit, "hide_faint_cells", bands, arguments)


def summarised(program: Builder, problem: Problem, keys: int | Slot) -> MaskTensor | None:
    """Adds the steps that fill its cells. `keys` is the longest key length."""
    mask, (batch, query_length, key_length) = problem.mask, problem.sizes
    if mask is None or not (query_length and key_length):
        return None
    scores = batch, problem.query.shape[2], query_length, key_length
    varies = [
        size != 1 and stride != 0 for size, stride in zip(mask.shape, mask.strides, strict=True)
    ]
    entries, heads, rows, columns = (n if v else 1 for n, v in zip(scores, varies, strict=True))
    keys = mask.shape_words[3] if mask.growing else keys  # lengths leave those only a bound
    shape = (entries, heads, ceil_div(rows, _CELL_SIZE), ceil_div(columns, _CELL_SIZE))
    cells, levels, findings = program.empty(shape, BYTE), None, None
    if _may_skip_faint_cells(problem, mask):
        levels, findings = program.empty(shape, INT64), program.zeros((3,), np.dtype(np.uint32))
    arguments = MaskCellsParams(
        mask=strided(mask),
        cells=cells,
        levels=levels,
        any_faint=findings,
        count=cells.size,
        heads=heads,
        rows=rows,
        columns=keys if varies[3] else 1,
        across=shape[3],
    )
    unit = cells_unit(mask.dtype, problem.query.dtype)
    launch_warps(program, unit, "summarise_mask", cells.size, arguments)
    if findings is not None:
        _hide_faint_cells(program, problem, cells, levels, findings)
    return MaskTensor(values=strided(mask), cells=strided(cells), pads_keys=problem.pads_keys)

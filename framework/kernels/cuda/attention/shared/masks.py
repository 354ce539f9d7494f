"""Summarises a mask tensor in cells, which tell the attention kernels what tiles to skip."""

import math

import numpy as np

from framework.base.dtypes import ACCUMULATOR, BOOL, BYTE, FLOAT32, INT64, DType, Tensor
from framework.kernels.cuda.host import warps
from framework.kernels.cuda.host.arguments import Temporaries, Words, real, strided
from framework.kernels.cuda.host.runtime import Unit, limits
from framework.kernels.lowering.problem import Problem

LEAST_SCORES_WORTH_BOUNDING = 2**26  # as that takes four more launches
_CELL_SIZE = 32
_RESIDENT_WARPS = 64
_NO_MASK = (0,) * 11


def cells_unit(mask: DType, dtype: DType) -> Unit:
    return Unit("mask_cells.cu", (("Mask", mask), ("Real", ACCUMULATOR[dtype])))


def _may_skip_faint_cells(problem: Problem, mask: Tensor) -> bool:
    """Only the mask may hide keys or change scores, or a row's strong element might not count."""
    others = problem.left, problem.right, problem.queries, problem.keys, problem.hook
    scores = math.prod(problem.sizes) * problem.query.shape[2]
    is_plain = all(other is None for other in others)
    return mask.dtype != BOOL and is_plain and scores >= LEAST_SCORES_WORTH_BOUNDING


def _hide_faint_cells(
    problem: Problem, temporaries: Temporaries, cells: Tensor, levels: int, findings: int
) -> None:
    device, unit = temporaries.device, warps.unit("faint_cells.cu", problem.query.dtype)
    for side, tensor in enumerate((problem.query, problem.key)):
        rows = math.prod(tensor.shape[:3])
        tasks = min(-(-rows // 4), limits(device).multiprocessors * _RESIDENT_WARPS)
        words = (*strided(tensor, 4), rows, *tensor.shape[1:], side, findings)
        warps.launch(device, unit, "find_longest_row", tasks, words)
    bands = math.prod(cells.shape[:3])
    words = (cells.data.ptr, levels, bands, cells.shape[3], findings, real(problem.scale, FLOAT32))
    warps.launch(device, unit, "hide_faint_cells", bands, words)


def summarised(problem: Problem, temporaries: Temporaries) -> Words:
    """A `MaskTensor`, whose cells the kernels that are launched here will fill."""
    mask, (batch, query_length, key_length) = problem.mask, problem.sizes
    if mask is None or not (query_length and key_length):
        return _NO_MASK
    values, scores = strided(mask, 4), (batch, problem.query.shape[2], query_length, key_length)
    entries, heads, rows, columns = (
        size if stride else 1 for stride, size in zip(values[1:], scores, strict=True)
    )
    shape = (entries, heads, -(-rows // _CELL_SIZE), -(-columns // _CELL_SIZE))
    cells, levels, findings = temporaries.empty(shape, BYTE), 0, 0
    if _may_skip_faint_cells(problem, mask):
        levels = temporaries.empty(shape, INT64).data.ptr
        findings = temporaries.zeros((3,), np.dtype(np.uint32)).data.ptr
    words = (*values, cells.data.ptr, levels, findings, cells.size, heads, rows, columns)
    unit = cells_unit(mask.dtype, problem.query.dtype)
    warps.launch(temporaries.device, unit, "summarise_mask", cells.size, words)
    if findings:
        _hide_faint_cells(problem, temporaries, cells, levels, findings)
    return (*values, *strided(cells, 4), problem.pads_keys)

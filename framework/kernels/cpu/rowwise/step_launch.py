"""The fused step on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.cpu.host import pool
from framework.kernels.cpu.host.compiler import Build, kernel
from framework.kernels.cpu.host.records import KINDS, round_up, size_of
from framework.kernels.cpu.rowwise.records import MOST_LANES, BandSumJob, StepJob, StepWork
from framework.kernels.lowering.step import MOST_BAND_ROWS, Step
from framework.kernels.tracing import allocate

_ELEMENT_COST = 30  # operations that take as long as one element's passes through memory
_LEAST_TASK = 16384  # elements
_ENOUGH_TASKS = 128


def _bands(step: Step) -> tuple[int, int]:
    """The rows of a task, and the tasks. They fix the order of sums, so they ignore the threads."""
    rows, columns = step.x.shape
    band = max(-(-_LEAST_TASK // (columns or 1)), -(-rows // _ENOUGH_TASKS))
    band = min(band, MOST_BAND_ROWS)
    return band, -(-rows // band)


def _kinds(parameters: Sequence[Tensor | None]) -> list[int]:
    return [0 if array is None else KINDS[array.dtype] for array in parameters]


def _launch(function: str, step: Step, out: Tensor, *grads: Tensor | None) -> None:
    x, _, _, activation, dropout, gain, residual, norm = step
    if not x.size:
        return
    band, tasks = _bands(step)
    fields: tuple[Any, ...] = (
        *(x, out, residual, *step.parameters, *_kinds(step.parameters), activation),
        *(
            (None, 0, 0)
            if dropout is None
            else (dropout.seed_offset, dropout.flip, dropout.threshold)
        ),
        *(gain, -1.0 if norm is None else norm.epsilon, band, *grads),
    )
    row_bytes = round_up(x.shape[1], MOST_LANES) * ACCUMULATOR[x.dtype].itemsize
    entry = kernel(function, StepJob, Build(x.dtype))
    pool.launch(
        entry, StepJob(*fields), tasks, x.size * _ELEMENT_COST, size_of(StepWork, row_bytes)
    )


def forward(step: Step) -> None:
    _launch("rowwise.step:forward", step, step.out, None, None, None)


def backward(step: Step, grads: Step) -> None:
    columns, real = step.x.shape[1], ACCUMULATOR[step.x.dtype]
    sums = allocate(np, (_bands(step)[1], 3, round_up(columns, MOST_LANES)), real, True)
    _launch("rowwise.step:backward", step, grads.out, grads.x, grads.residual, sums)
    fields: tuple[Any, ...] = (sums, *grads.parameters, *_kinds(grads.parameters))
    entry = kernel("rowwise.step:sum_bands", BandSumJob, Build(real))
    pool.launch(entry, BandSumJob(*fields), 3, sums.size * _ELEMENT_COST)

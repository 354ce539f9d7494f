"""The fused step on the CPU."""

from typing import Any

from framework.base.dtypes import ACCUMULATOR
from framework.base.numbers import ceil_div, round_up
from framework.base.view import View
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.host.records import KINDS, size_of
from framework.kernels.cpu.rowwise.records import MOST_LANES, BandSumJob, StepJob, StepWork
from framework.kernels.lowering.step import MOST_BAND_ROWS, Step
from framework.kernels.program import Builder

_ELEMENT_COST = 30  # operations that take as long as one element's passes through memory
_LEAST_TASK = 16384  # elements
_ENOUGH_TASKS = 128


def _bands(step: Step) -> tuple[int, int]:
    """The rows of a task, and the tasks. They fix the order of sums, so they ignore the threads."""
    rows, columns = step.x.shape
    band = max(ceil_div(_LEAST_TASK, columns or 1), ceil_div(rows, _ENOUGH_TASKS))
    band = min(band, MOST_BAND_ROWS)
    return band, ceil_div(rows, band)


def _parameter_fields(step: Step) -> dict[str, Any]:
    views = dict(zip(("bias", "scale", "shift"), step.parameters, strict=True))
    return views | {f"{name}_kind": KINDS[x.dtype] if x else 0 for name, x in views.items()}


def _launch(program: Builder, path: str, step: Step, out: View, **grads: Any) -> None:
    x, dropout = step.x, step.dropout
    if not x.size:
        return
    band, tasks = _bands(step)
    job = StepJob(
        x=x,
        out=out,
        residual=step.residual,
        activation=step.activation,
        seed_offset=dropout and dropout.seed_offset,
        flip=dropout.flip if dropout else 0,
        threshold=dropout.threshold if dropout else 0,
        gain=step.gain,
        epsilon=-1.0 if step.norm is None else step.norm.epsilon,
        centres=step.norm is not None and step.norm.centres,
        residual_gain=step.residual_gain,
        gated=step.gated,
        gated_bias=step.gated_bias,
        band=band,
        **_parameter_fields(step),
        **grads,
    )
    row_bytes = round_up(x.shape[1], MOST_LANES) * ACCUMULATOR[x.dtype].itemsize
    work, scratch_bytes = x.size * _ELEMENT_COST, size_of(StepWork, row_bytes)
    launch_kernel(program, path, Build(x.dtype), job, tasks, work, scratch_bytes)


def forward(program: Builder, step: Step) -> None:
    _launch(program, "rowwise.step:forward", step, step.out)


def backward(program: Builder, step: Step, grads: Step) -> None:
    columns, real = step.x.shape[1], ACCUMULATOR[step.x.dtype]
    sums = program.zeros((_bands(step)[1], 3, round_up(columns, MOST_LANES)), real)
    results = {"x_grad": grads.x, "residual_grad": grads.residual, "column_sums": sums}
    _launch(program, "rowwise.step:backward", step, grads.out, **results)
    job = BandSumJob(column_sums=sums, **_parameter_fields(grads))
    launch_kernel(program, "rowwise.step:sum_bands", Build(real), job, 3, sums.size * _ELEMENT_COST)

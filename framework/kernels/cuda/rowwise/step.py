"""The fused step on the GPU."""

from typing import Annotated

from framework.base.dtypes import ACCUMULATOR
from framework.base.numbers import ceil_div
from framework.kernels.cuda.host.arguments import (
    Dropout,
    Floats1,
    Strided2,
    dropout,
    floats,
    strided,
)
from framework.kernels.cuda.host.launch import launch_warps
from framework.kernels.cuda.host.runtime import typed_unit
from framework.kernels.cuda.host.structs import I64, Int, Pointer, Real, Struct
from framework.kernels.lowering.step import MOST_BAND_ROWS, Step
from framework.kernels.program import Builder

_STRIP = 128  # kStrip
_LEAST_BAND_ROWS, _ENOUGH_BANDS = 8, 256


class StepTensors(Struct):
    x: Strided2
    out: Strided2
    residual: Strided2
    bias: Floats1
    scale: Floats1
    shift: Floats1


class StepParams(StepTensors):
    dropout: Dropout | None
    gated: Strided2
    gated_bias: Floats1
    flip: Annotated[int, "u64"]
    rows: I64
    columns: Int
    activation: Int
    has_norm: Int
    centres: Int
    residual_gain: Real
    gain: Real
    epsilon: Real


class StepGradParams(Struct):
    step: StepParams
    grads: StepTensors
    summaries: Annotated[Pointer, "RowSummary*"]  # [rows]
    partial_sums: Annotated[Pointer, "Real*"]  # [bands, 3, columns]: the bias, scale and shift
    bands: I64
    band_rows: I64


def _tensors(step: Step) -> StepTensors:
    bias, scale, shift = map(floats, step.parameters)
    x, out, residual = map(strided, (step.x, step.out, step.residual))
    return StepTensors(x=x, out=out, residual=residual, bias=bias, scale=scale, shift=shift)


def _parameters(step: Step) -> StepParams:
    return StepParams(
        **vars(_tensors(step)),
        dropout=dropout(step.dropout),
        gated=strided(step.gated),
        gated_bias=floats(step.gated_bias),
        flip=0 if step.dropout is None else step.dropout.flip,
        rows=step.x.shape[0],
        columns=step.x.shape[1],
        activation=step.activation,
        has_norm=step.norm is not None,
        centres=step.norm is not None and step.norm.centres,
        residual_gain=step.residual_gain,
        gain=step.gain,
        epsilon=0 if step.norm is None else step.norm.epsilon,
    )


def forward(program: Builder, step: Step) -> None:
    rows, columns = step.x.shape
    tasks = rows * (ceil_div(columns, _STRIP) if step.norm is None else 1)
    unit = typed_unit("step.cu", step.x.dtype)
    launch_warps(program, unit, "step_forward", tasks, _parameters(step))


def backward(program: Builder, step: Step, grads: Step) -> None:
    (rows, columns), real = step.x.shape, ACCUMULATOR[step.x.dtype]
    band_rows = min(max(_LEAST_BAND_ROWS, ceil_div(rows, _ENOUGH_BANDS)), MOST_BAND_ROWS)
    bands, normed_rows = ceil_div(rows, band_rows), 0 if step.norm is None else rows
    has_sums = any(grad is not None for grad in grads.parameters)
    with program.scope():
        arguments = StepGradParams(
            step=_parameters(step),
            grads=_tensors(grads),
            summaries=program.empty((normed_rows, 4), real),
            partial_sums=program.empty((bands, 3, columns), real),
            bands=bands,
            band_rows=band_rows,
        )
        for name, tasks in (
            ("step_summarise", normed_rows),
            ("step_backward", bands * ceil_div(columns, _STRIP)),
            ("step_sum_bands", ceil_div(columns, 32) if has_sums else 0),
        ):
            launch_warps(program, typed_unit("step.cu", step.x.dtype), name, tasks, arguments)

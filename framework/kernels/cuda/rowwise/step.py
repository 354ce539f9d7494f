"""The fused step on the GPU."""

import functools

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR
from framework.kernels.cuda.host import warps
from framework.kernels.cuda.host.arguments import Temporaries, Words, floats, real, strided
from framework.kernels.lowering.step import MOST_BAND_ROWS, Step

_STRIP = 128  # kStrip
_LEAST_BAND_ROWS, _ENOUGH_BANDS = 8, 256


def _tensors(step: Step) -> Words:
    """A `StepTensors`."""
    bias, scale, shift = step.parameters
    rows = (*strided(step.x, 2), *strided(step.out, 2), *strided(step.residual, 2))
    return (*rows, *floats(bias), *floats(scale), *floats(shift))


def _parameters(step: Step) -> Words:
    """A `StepParams`."""
    dropout, norm, accumulator = step.dropout, step.norm, ACCUMULATOR[step.x.dtype]
    return (
        *_tensors(step),
        *(
            (0, 0, 0)
            if dropout is None
            else (dropout.seed_offset.data.ptr, dropout.threshold, dropout.flip)
        ),
        *(*step.x.shape, step.activation, norm is not None),
        *(real(step.gain, accumulator), real(0 if norm is None else norm.epsilon, accumulator)),
    )


def forward(step: Step) -> None:
    rows, columns = step.x.shape
    tasks = rows * (-(-columns // _STRIP) if step.norm is None else 1)
    unit = warps.unit("step.cu", step.x.dtype)
    warps.launch(device_of(step.x), unit, "step_forward", tasks, _parameters(step))


def backward(step: Step, grads: Step) -> None:
    (rows, columns), device = step.x.shape, device_of(step.x)
    band_rows = min(max(_LEAST_BAND_ROWS, -(-rows // _ENOUGH_BANDS)), MOST_BAND_ROWS)
    bands = -(-rows // band_rows)
    temporaries, accumulator = Temporaries(device), ACCUMULATOR[step.x.dtype]
    summaries = temporaries.empty((0 if step.norm is None else rows, 4), accumulator)
    partial_sums = temporaries.empty((bands, 3, columns), accumulator)
    words = (*_parameters(step), *_tensors(grads), summaries.data.ptr, partial_sums.data.ptr)
    unit = warps.unit("step.cu", step.x.dtype)
    launch = functools.partial(warps.launch, device, unit, words=(*words, bands, band_rows))
    launch("step_summarise", len(summaries))
    launch("step_backward", bands * -(-columns // _STRIP))
    if any(grad is not None for grad in grads.parameters):
        launch("step_sum_bands", -(-columns // 32))

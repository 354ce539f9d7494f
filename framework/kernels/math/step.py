"""The fused step and its gradients, as array code."""

from typing import Any

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.dropout import kept
from framework.kernels.lowering import normal
from framework.kernels.lowering.step import GELU, RELU, SILU, Step


def _activate(xp: Any, activation: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """The activation's value and its slope."""
    if activation == RELU:
        return xp.where(x < 0, 0, x), x > 0
    if activation == SILU:
        return x / (1 + xp.exp(-x)), None
    if activation != GELU:
        return x, 1
    distance, bell = xp.minimum(abs(x), normal.FARTHEST), xp.exp(-0.5 * x * x)
    u, polynomial = (distance - normal.CENTRE) / (distance + normal.CENTRE), 0.0
    for coefficient in normal.tail_coefficients(x.itemsize):
        polynomial = polynomial * u + coefficient
    below = xp.where(x < 0, bell * polynomial, 1 - bell * polynomial)
    return x * below, below + x * bell * normal.DENSITY_AT_ZERO


class _Rows:
    """A step's rows just before the norm's scale and shift, in the accumulator dtype."""

    def __init__(self, step: Step) -> None:
        xp = self.xp = device_of(step.x).xp
        real = self.real = ACCUMULATOR[step.x.dtype]
        self.step, self.kept = step, None
        if step.dropout is not None:
            rows, columns = step.x.shape
            self.kept = kept(xp, step.dropout, (1, 1, rows, columns))[0, 0]
        bias, self.scale, self.shift = (
            default if parameter is None else parameter.astype(real)
            for parameter, default in zip(step.parameters, (0, 1, 0), strict=True)
        )
        activated, self.slope = _activate(xp, step.activation, step.x.astype(real) + bias)
        if step.gated is not None:
            gated_bias = 0 if step.gated_bias is None else step.gated_bias.astype(real)
            activated = activated * (step.gated.astype(real) + gated_bias)
        self.values = self.drop(activated)
        if step.residual is not None:
            self.values = self.values + step.residual.astype(real) * step.residual_gain
        if step.norm is not None:
            centred = self.values - _mean(self.values) if step.norm.centres else self.values
            self.inverse_deviation = 1 / xp.sqrt(_mean(centred * centred) + step.norm.epsilon)
            self.values = centred * self.inverse_deviation

    def drop(self, rows: Tensor) -> Tensor:
        return (rows if self.kept is None else self.xp.where(self.kept, rows, 0)) * self.step.gain


def _mean(rows: Tensor) -> Tensor:
    return rows.sum(axis=1, keepdims=True) / rows.shape[1]


def store(tensor: Tensor | None, values: Tensor) -> None:
    if tensor is not None:
        tensor[...] = values.astype(tensor.dtype, copy=False)


@np.errstate(all="ignore")
def forward(step: Step) -> None:
    rows = _Rows(step)
    store(step.out, rows.values * rows.scale + rows.shift)


@np.errstate(all="ignore")
def backward(step: Step, grads: Step) -> None:
    rows = _Rows(step)
    bias_grad, scale_grad, shift_grad = grads.parameters
    grad = grads.out.astype(rows.real)
    if step.norm is not None:
        store(shift_grad, grad.sum(axis=0, dtype=np.float64))
        store(scale_grad, (grad * rows.values).sum(axis=0, dtype=np.float64))
        grad = grad * rows.scale
        grad = (
            grad - _mean(grad) - rows.values * _mean(grad * rows.values)
        ) * rows.inverse_deviation
    store(grads.residual, grad)
    grad = rows.drop(grad) * rows.slope
    store(bias_grad, grad.sum(axis=0, dtype=np.float64))
    store(grads.x, grad)

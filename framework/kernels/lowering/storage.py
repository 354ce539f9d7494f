"""Keys and values that are stored with scales, or in another dtype than the query's."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.base.view import View
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder


def row_scales(program: Builder, scale: View | None, stored: View) -> View | None:
    """One for each row, on the program's device."""
    return None if scale is None else program.on_device(scale).broadcast_to(*stored.shape[:-1])


@np.errstate(all="ignore")  # unused rows may hold anything
def _widen(target: Tensor, stored: Tensor, scale: Tensor | None) -> None:
    target[...] = stored
    if scale is not None:
        target *= scale[..., None]


@np.errstate(all="ignore")
def _add_narrowed(grad: Tensor, wide: Tensor, scale: Tensor | None) -> None:
    if scale is not None:
        wide = device_of(wide).xp.where(wide == 0, 0, wide * scale[..., None])
    grad[...] = (grad.astype(wide.dtype) + wide).astype(grad.dtype)


def backward_in_one_dtype(
    program: Builder,
    problem: Problem,
    grads: Problem,
    forward: Callable[[Builder, Problem], None],
    backward: Callable[[Builder, Problem, Problem], None],
) -> None:
    """Runs a backend's `backward` on copies in the accumulator dtype, which holds them all."""
    real = ACCUMULATOR[problem.query.dtype]
    scales = {"query": None, "key": problem.key_scale, "value": problem.value_scale}
    copies: dict[str, Tensor] = {}
    sums: dict[str, Tensor] = {}
    for name, scale in scales.items():
        if (stored := getattr(problem, name)).dtype != real or scale is not None:
            copies[name], sums[name] = (program.zeros(stored.shape, real) for _ in range(2))
            program.call(_widen, copies[name], stored, scale)
            program.copy(getattr(grads, name), 0)  # a hook that reads it adds its share here
    wide = replace(problem, **copies, key_scale=None, value_scale=None)
    if problem.out.dtype != real:  # a rounded output is too coarse for some gradients
        wide.out = program.zeros(problem.out.shape, real)
        forward(program, replace(wide, state=None, lse=None))
    backward(program, wide, replace(grads, **sums, out=program.dense(grads.out, real)))
    for name, total in sums.items():
        program.call(_add_narrowed, getattr(grads, name), total, scales[name])

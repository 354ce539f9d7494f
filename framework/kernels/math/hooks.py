"""Runs hook programs on whole arrays."""

import functools
from types import CodeType
from typing import Any

import numpy as np

from framework.base.devices import Device
from framework.base.dtypes import INT64, DType, Tensor
from framework.base.hooks import BadInputError, BoundHook, Program


@functools.cache
def _compiled(program: Program) -> CodeType:
    lines = [f"{name} = {expression}" for name, expression in program.steps]
    return compile(
        "\n".join([*lines, f"results = {', '.join(program.results)},"]), "<hook>", "exec"
    )


class ArrayHook:
    """A hook evaluated at every `[b, h, i, j]`."""

    def __init__(self, hook: BoundHook, device: Device, real: DType, **positions: Tensor) -> None:
        xp = self.xp = device.xp
        self.code = hook.code
        self.tensors = [
            xp.asarray(tensor, dtype=real if spec.is_real else INT64).copy()  # in C order
            for spec, tensor in zip(hook.code.tensors, hook.tensors, strict=True)
        ]

        def trunc(x: Tensor) -> Tensor:
            return xp.clip(xp.where(x == x, x, 0), -(2.0**62), 2.0**62).astype(INT64)

        self.names: dict[str, Any] = {
            **{name: getattr(xp, name) for name in ("exp", "log", "log2", "sqrt", "floor")},
            **{name: getattr(xp, name) for name in ("tanh", "sin", "cos")},
            **{name: getattr(xp, name) for name in ("absolute", "minimum", "maximum")},
            **{f"real{n}": real.type(value) for n, value in enumerate(hook.reals)},
            **{f"int{n}": np.int64(value) for n, value in enumerate(hook.ints)},
            **{f"tensor{n}": tensor for n, tensor in enumerate(self.tensors)},
            **positions,
            "true": True,
            "false": False,
            "real": lambda x: xp.asarray(x, dtype=real),
            "trunc": trunc,
            "infinity": lambda: real.type(np.inf),
            "plus": xp.add,
            "minus": xp.subtract,
            "times": xp.multiply,
            "floordiv": xp.floor_divide,
            "mod": xp.remainder,
            "where": lambda condition, x, y: xp.where(xp.asarray(condition), x, y),
            "both": xp.logical_and,
            "either": xp.logical_or,
            "negate": xp.logical_not,
            "extent": lambda tensor, axis: tensor.shape[axis],
            "at": lambda tensor, *indices: tensor[self._clamped(tensor, indices)],
            "among": self._among,
        }

    def _among(self, tensor: Tensor, *indices_and_value: Tensor) -> Tensor:
        *indices, value = indices_and_value
        columns = (tensor[..., n] for n in range(tensor.shape[-1]))
        matches = (column[self._clamped(column, tuple(indices))] == value for column in columns)
        return functools.reduce(self.xp.logical_or, matches)

    def _clamped(self, tensor: Tensor, indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(
            self.xp.clip(self.xp.asarray(index), 0, size - 1)
            for index, size in zip(indices, tensor.shape, strict=True)
        )

    def run(self, program: Program, **values: Tensor) -> tuple[Tensor, ...]:
        names = self.names | values
        exec(_compiled(program), names)  # codegen printed this text from allow-listed nodes
        return names["results"]

    def refuse_bad_indices(self, score: Tensor, visible: Tensor) -> None:
        """On the host: raise for the first visible pair that reads outside a tensor."""
        assert self.code.guard is not None
        occurs, *details = self.run(self.code.guard.fault, score=score)
        if not (bad := np.broadcast_to(occurs & visible, score.shape)).any():
            return
        first = np.unravel_index(bad.argmax(), bad.shape)
        number, axis, index, *pair = (
            np.broadcast_to(x, bad.shape)[first]
            for x in (*details, *(self.names[n] for n in "bhij"))
        )
        name, shape = self.code.tensors[number].name, self.tensors[number].shape
        where = ", ".join(f"{n}={x}" for n, x in zip("bhij", pair, strict=True))
        raise BadInputError(
            f"{name} has shape {shape}, so its index on axis {axis} must be from 0 to "
            f"{shape[axis] - 1}, but the expression gives {index} at {where}; pass a tensor of the "
            f"right size, or clamp the index: min(max(index, 0), {shape[axis] - 1})"
        )

    def backward(self, score: Tensor, grad: Tensor, wanted: tuple[Tensor | None, ...]) -> Tensor:
        """Fill the wanted tensor gradients and return the score's."""
        xp = self.xp
        assert self.code.score_grad is not None
        results = iter(self.run(self.code.score_grad, score=score, grad=grad))
        # A hidden score has no gradient, even where the expression's slope is not finite.
        live = grad != 0
        score_grad = xp.where(live, next(results), 0)
        totals = [xp.zeros(tensor.size, np.float64) for tensor in self.tensors]
        for number in self.code.scatters:
            tensor = self.tensors[number]
            amount = xp.where(live, next(results), 0)
            indices = self._clamped(tensor, tuple(next(results) for _ in tensor.shape))
            if wanted[number] is not None:
                flat = sum(
                    i * (s // tensor.itemsize) for i, s in zip(indices, tensor.strides, strict=True)
                )
                totals[number] += _sum_by_index(xp, flat, amount, tensor.size)
        for gradient, total in zip(wanted, totals, strict=True):
            if gradient is not None:
                gradient[...] = total.reshape(gradient.shape).astype(gradient.dtype)
        return score_grad


def _sum_by_index(xp: Any, index: Tensor, amount: Tensor, size: int) -> Tensor:
    """A scatter-add in a fixed order: CuPy's own uses atomics, whose rounding varies by run."""
    index = xp.broadcast_to(index, amount.shape).ravel()
    order = xp.argsort(index)
    index, running = index[order], amount.ravel()[order].astype(np.float64)
    step = 1
    while step < index.size:
        running[step:] += xp.where(index[step:] == index[:-step], running[:-step], 0)
        step *= 2
    slots = xp.arange(size)
    last = xp.maximum(xp.searchsorted(index, slots, side="right") - 1, 0)
    return xp.where(index[last] == slots, running[last], 0)

"""A program's memory as flat tensors that are replaced, never written, so that autograd follows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.base.view import Memory, Slot, View
from framework.interop.torch.slices import one_at_a_time, slices_first
from framework.interop.torch.views import TORCH_DTYPES, to_array, to_tensor
from framework.kernels.program import Allocation, Call, Program
from framework.runtime.python_steps import mapped


class _OnHost(torch.autograd.Function):
    """NumPy code that gives constants. This way it gets bare tensors under any transform."""

    @staticmethod
    def forward(function: Callable[..., Sequence[Any]], *tensors: Tensor) -> tuple[Tensor, ...]:
        results = function(*(to_array(tensor.cpu().contiguous()) for tensor in tensors))
        return tuple(to_tensor(np.array(result, order="C")) for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *given: Any) -> tuple[tuple[Tensor, ...], int]:
        values, varying = slices_first(given, in_dims)
        return one_at_a_time(lambda x: _OnHost.apply(*x), values, varying, info.batch_size), 0


def views_in(operands: Any) -> list[View]:
    found: list[Any] = []
    mapped(operands, found.append)
    return [value for value in found if isinstance(value, View)]


class Memories:
    def __init__(self, program: Program, inputs: Sequence[Tensor], device: torch.device) -> None:
        self.program, self.device = program, device
        self._flat: dict[int | Memory, Tensor] = {
            slot: tensor.to(device).reshape(-1) for slot, tensor in enumerate(inputs)
        }
        self._flat.update(enumerate(map(self._zeros, program.outputs), program.given_slots))
        self._flat.update((memory, self._zeros(x)) for memory, x in program.temporaries.items())

    def _zeros(self, allocation: Allocation) -> Tensor:
        zero = torch.zeros((), dtype=TORCH_DTYPES[allocation.dtype], device=self.device)
        return zero.expand(math.prod(allocation.shape))

    def _key(self, view: View) -> int | Memory:
        return view.memory if view.memory in self.program.temporaries else view.address.index

    def _number(self, slot: Slot) -> View:
        program = self.program
        return program.numbers[slot.index - program.given_slots - len(program.outputs)]

    def range(self, size: int, axis: int = -1) -> Tensor:
        """The numbers below `size`, along an axis that is counted from the end."""
        return torch.arange(size, device=self.device).reshape(size, *[1] * (-1 - axis))

    def _places(self, view: View) -> Tensor:
        places = torch.tensor(view.offset, device=self.device)
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            places = places + stride * self.range(size, axis - view.ndim)
        return places // view.itemsize

    def read(self, operand: View | Slot | int) -> Tensor:
        if isinstance(operand, Slot):
            return self.read(self._number(operand)) + operand.offset
        if not isinstance(operand, View):
            return torch.tensor(operand, device=self.device)
        flat = self._flat[self._key(operand)]
        if flat.dtype != (dtype := TORCH_DTYPES[operand.dtype]):
            flat = flat.view(dtype)
        if operand.is_contiguous and operand.size == len(flat):
            return flat.reshape(operand.shape)
        return flat[self._places(operand)]

    def write(self, view: View, values: Tensor) -> None:
        flat = self._flat[key := self._key(view)]
        values = values.to(flat.dtype).expand(view.shape).reshape(-1)
        if not (view.is_contiguous and view.size == len(flat)):
            values = flat.index_put((self._places(view).reshape(-1),), values)
        self._flat[key] = values

    def output(self, slot: int) -> Tensor:
        allocation = self.program.outputs[slot - self.program.given_slots]
        return self._flat[slot].reshape(allocation.shape).contiguous()

    def on_host(self, function: Callable[..., Sequence[Any]], *operands: Any) -> list[Tensor]:
        """`function` gets an array for each view, and gives arrays, which have no derivatives."""
        keys = [*{self._key(view) for view in views_in((operands, self.program.numbers))}]

        def run(*arrays: np.ndarray) -> Sequence[Any]:
            def found(value: Any) -> Any:
                if isinstance(value, Slot):
                    return int(found(self._number(value))) + value.offset
                if not isinstance(value, View):
                    return value
                if not value.size:
                    return np.empty(value.shape, value.dtype)
                flat = arrays[keys.index(self._key(value))].view(np.uint8)
                return np.ndarray(value.shape, value.dtype, flat, value.offset, value.strides)

            return function(*mapped(operands, found))

        results = _OnHost.apply(run, *(self._flat[key].detach() for key in keys))
        return [result.to(self.device) for result in results]

    def check(self, call: Call) -> None:
        self.on_host(lambda *args: call.function(*args) or [True], *call.args)

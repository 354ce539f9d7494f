"""Paddle tensors in dynamic mode: views, autograd and AMP."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from framework.base.devices import Device
from framework.base.dtypes import BFLOAT16, FLOAT16, Tensor
from framework.base.registry import Op
from framework.interop.autocast import autocast
from framework.interop.library import Library, Result
from framework.interop.tape import NO_SECOND_DERIVATIVE, Tape, refuse_inplace, tensor_positions
from framework.kernels.cuda.host.context import OnDevice, on_stream
from framework.kernels.tracing import Allocation
from framework.runtime import replay
from framework.runtime.script import Allocator


class _Recorded(paddle.autograd.PyLayer):
    """Takes the tensors that want gradients as one list, and all tensors out of Paddle's sight.

    Given separate tensors, `paddle.grad` demands None for those that it does not need, and a
    PyLayer cannot learn which they are.
    """

    @staticmethod
    def forward(
        ctx: Any, sources: list[Tensor], tape: Tape, inputs: Callable[[], list[Tensor]]
    ) -> tuple[Tensor, ...]:
        returned, constant, saved = tape.forward()
        ctx.tape, ctx.wanted = tape, [not tensor.stop_gradient for tensor in inputs()]
        ctx.versions = [tensor.inplace_version for tensor in saved]
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(returned)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any]:
        saved, name = ctx.saved_tensor(), ctx.tape.op.name
        # Paddle checks the tensors that its own ops save, but not those of a PyLayer.
        if any(x.inplace_version > then for x, then in zip(saved, ctx.versions, strict=True)):
            raise RuntimeError(f"{name}: a tensor that backward needs was modified in place")
        if paddle.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE.format(name) + "; leave create_graph False")
        return (list(itertools.compress(ctx.tape.backward(saved, grads, ctx.wanted), ctx.wanted)),)


class _HostTensors(replay.Arrays):
    """Tensors as a replay takes them. Those on a GPU take the direct path."""

    def sign(self, key: list[Any], positions: Sequence[int]) -> list[int] | None:
        addresses = []
        for position in positions:
            if (tensor := key[position]) is not None:
                if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense():
                    return None
                if tensor.is_dist() or not tensor.place.is_cpu_place():
                    return None
                addresses.append(tensor.data_ptr())
                key[position] = (tuple(tensor.shape), tuple(tensor.strides), tensor.dtype, self)
        return None if 0 in addresses else addresses

    def host_indices(self, value: Any) -> tuple[Any, ...] | None:
        is_tensor = isinstance(value, paddle.Tensor) and value.place.is_cpu_place()
        return super().host_indices(self.to_array(value) if is_tensor else value)

    def to_array(self, tensor: Tensor) -> Tensor:
        return PADDLE.to_array(tensor)

    def allocator(self, device: Device, allocation: Allocation) -> Allocator:
        make = super().allocator(device, allocation)
        return lambda: (PADDLE.from_array((made := make())[0], None), made[1])

    def next_seed(self, device: Device) -> tuple[Tensor, int]:
        return (state := _random_state(paddle.CPUPlace())), state.data_ptr()

    def run(self, like: Tensor, function: Callable[[], Any]) -> Any:
        return function()


def _place_of(tensor: Tensor) -> Any:
    """`Tensor.place` is of a base class, which some of Paddle's functions refuse."""
    place = tensor.place
    return paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else place


def _random_state(place: Any) -> Tensor:
    with paddle.device.device_guard(place):
        return paddle.randint(0, 2**31 - 1, [2], dtype="int64")


class PaddleLibrary(Library):
    kind = "a Paddle tensor"
    tensor_type = paddle.Tensor
    replayable = _HostTensors()

    def to_array(self, tensor: Tensor) -> Tensor:
        if not tensor.is_dense() or tensor.is_dist():
            raise TypeError("must be a dense tensor on one device")
        tensor = tensor.detach()
        if tensor.place.is_gpu_place():
            return importlib.import_module("cupy").from_dlpack(paddle.to_dlpack(tensor))
        if not tensor.place.is_cpu_place():
            raise TypeError(f"must be on the CPU or a CUDA device, got {tensor.place}")
        # NumPy imports no bfloat16, so its bits travel as int16.
        if tensor.dtype == paddle.bfloat16:
            return np.from_dlpack(tensor.view("int16")).view(BFLOAT16)
        return np.from_dlpack(tensor)

    def from_array(self, array: Tensor, like: Tensor) -> Tensor:
        if array.dtype == BFLOAT16:
            return self.from_array(array.view(np.int16), like).view("bfloat16").detach()
        return paddle.from_dlpack(array)

    def draw_seed(self, like: Tensor) -> Tensor:
        return self.to_array(_random_state(_place_of(like)))

    def mark_written(self, tensor: Tensor) -> None:
        tensor._bump_inplace_version()

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(tensors, axis)

    def run(self, like: Tensor, function: Callable[[], Result]) -> Result:
        if not like.place.is_gpu_place():
            return function()
        cuda, place = importlib.import_module("cupy").cuda, _place_of(like)
        with OnDevice(cuda, place.get_device_id()):
            stream = cuda.Stream.from_external(paddle.device.current_stream(place))
            return on_stream(cuda, stream, function)

    def call(self, op: Op, args: list[Any]) -> Any:
        args = op.unpacked(args)
        if paddle.is_autocast_enabled():
            dtype = BFLOAT16 if "bfloat16" in str(paddle.get_autocast_dtype()) else FLOAT16
            args = autocast(self, op, args, dtype, lambda x, dtype: x.astype(dtype.name))
        tensors = [args[position] for position in tensor_positions(self, op, args)]
        sources = [tensor for tensor in tensors if not tensor.stop_gradient]
        if not (sources and paddle.is_grad_enabled()):
            plan, outputs = self.forward(op, args)
            return op.result(outputs, plan.returned)
        refuse_inplace(op)
        tape = Tape(self, op, args)
        returned = _Recorded.apply(sources, tape, lambda: tensors)
        return tape.result(returned if isinstance(returned, tuple | list) else [returned])


PADDLE = PaddleLibrary()

"""Paddle tensors in dynamic mode: views, autograd and AMP."""

import functools
import importlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from framework.base.devices import CPU, Device
from framework.base.dtypes import BFLOAT16, FLOAT8, FLOAT16, Tensor
from framework.base.registry import Op
from framework.base.view import ALIGNMENT
from framework.interop.autocast import autocast
from framework.interop.paddle import static
from framework.interop.tape import NO_SECOND_DERIVATIVE, Tape, refuse_inplace, tensor_positions
from framework.kernels.cuda.host.context import OnDevice, on_stream
from framework.kernels.program import Allocation
from framework.runtime.adapter import Adapter, Maker, Result
from framework.runtime.planning import constants

_set_eval_frame = paddle.framework.core.set_eval_frame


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


def _refuse_second_pass(name: str, tape: weakref.ref[Tape], grad: Tensor) -> None:
    """Paddle frees a PyLayer at its first `backward()`, and would crash on reaching it again."""
    if tape() is None:
        raise RuntimeError(
            f"{name}: Paddle lets backward() pass here only once, even with retain_graph; add the "
            "losses first, or use paddle.grad(..., retain_graph=True) for the earlier passes"
        )


def _untranslated(method: Callable[..., Result]) -> Callable[..., Result]:
    """After a break in its graph, `to_static` would go on to translate each function that runs."""

    @functools.wraps(method)
    def run(*args: Any, **named: Any) -> Result:
        translator = _set_eval_frame(None)
        try:
            return method(*args, **named)
        finally:
            _set_eval_frame(translator)

    return run


def _place(device: Device) -> Any:
    return paddle.CPUPlace() if device is CPU else paddle.CUDAPlace(device.ordinal)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor._is_initialized() else 0


def from_array(array: Tensor) -> Tensor:
    if array.dtype in (BFLOAT16, FLOAT8):
        bits = from_array(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(paddle, array.dtype.name)).detach()
    return paddle.from_dlpack(array)


class PaddleLibrary(Adapter):
    kind = "a Paddle tensor"
    tensor_type = paddle.Tensor
    counts_elements = True
    forward, backward = _untranslated(Adapter.forward), _untranslated(Adapter.backward)

    def to_array(self, tensor: Tensor) -> Tensor:
        if not tensor.is_dense() or tensor.is_dist():
            raise TypeError("must be a dense tensor on one device")
        tensor = tensor.detach()
        if tensor.dtype == paddle.float8_e4m3fn:  # which neither NumPy nor CuPy imports
            return self.to_array(tensor.view("int8")).view(FLOAT8)
        if tensor.place.is_gpu_place():
            return importlib.import_module("cupy").from_dlpack(paddle.to_dlpack(tensor))
        if not tensor.place.is_cpu_place():
            raise TypeError(f"must be on the CPU or a CUDA device, got {tensor.place}")
        # NumPy imports no bfloat16, so its bits travel as int16.
        if tensor.dtype == paddle.bfloat16:
            return np.from_dlpack(tensor.view("int16")).view(BFLOAT16)
        return np.from_dlpack(tensor)

    def describe_data(
        self, op: Op, values: list[Any], positions: Sequence[int], key: list[Any]
    ) -> list[int]:
        addresses = []
        for position in positions:
            if (tensor := values[position]) is None:
                continue
            if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense() or tensor.is_dist():
                self.admit(op, position, tensor, self.to_array)  # which refuses it
            addresses.append(address := _address(tensor))
            place = (
                None if tensor.place.is_cpu_place() else (str(tensor.place), address % ALIGNMENT)
            )
            key[position] = tuple(tensor.shape), tuple(tensor.strides), tensor.dtype, place
        return addresses

    def maker(self, device: Device, allocation: Allocation) -> Maker:
        if device is CPU:
            # Not NumPy's memory: a static graph's threads can deadlock on the GIL as they free it.
            shape, dtype = list(allocation.shape), getattr(paddle, allocation.dtype.name)
            allocate, place = paddle.zeros if allocation.zeroed else paddle.empty, _place(device)
            return lambda: (x := allocate(shape, dtype, device=place), _address(x))
        make = super().maker(device, allocation)
        return lambda: (from_array((made := make())[0]), made[1])

    def next_seed(self, device: Device) -> tuple[Tensor, int]:
        with paddle.device.device_guard(_place(device)):
            state = paddle.randint(0, 2**31 - 1, [2], dtype="int64")
        return state, state.data_ptr()

    def mark_written(self, op: Op, position: int, tensor: Tensor) -> None:
        self.admit(op, position, tensor, paddle.Tensor._bump_inplace_version)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.place.is_cpu_place()

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(tensors, axis)

    def within(
        self, device: Device, allocates: bool, function: Callable[..., Result], *args: Any
    ) -> Result:
        if device is CPU:
            return function(*args)
        with OnDevice(cuda := device.xp.cuda, device.ordinal):
            stream = cuda.Stream.from_external(paddle.device.current_stream(_place(device)))
            return on_stream(cuda, stream, lambda: function(*args))

    @_untranslated
    def call(self, op: Op, args: list[Any]) -> Any:
        args = op.unpacked(args)
        if not paddle.in_dynamic_mode():
            return static.call(self, op, args)
        if paddle.is_autocast_enabled():
            dtype = BFLOAT16 if "bfloat16" in str(paddle.get_autocast_dtype()) else FLOAT16
            args = autocast(self, op, args, dtype, lambda x, dtype: x.astype(dtype.name))
        positions = tensor_positions(self, op, args)
        for position in positions if op.backward else ():
            # Paddle's own backward ops fail on a gradient of None.
            if not args[position].stop_gradient and op.names[position] in constants(op):
                args[position] = args[position].detach()
        tensors = [args[position] for position in positions]
        sources = [tensor for tensor in tensors if not tensor.stop_gradient]
        # A PyLayer must return a tensor, which an op that gives only empty lists does not.
        is_empty = op.members and all(o.intermediate or o.name in op.members for o in op.outputs)
        # As Paddle's own do, an op that fills a cache on the way to its result records nothing.
        is_inference = op.forward_positions.written and not op.outputs[0].inplace
        if is_empty or is_inference or not (sources and paddle.is_grad_enabled()):
            return self.result(op, args)
        refuse_inplace(op)
        tape = Tape(self, op, args)
        returned = _Recorded.apply(sources, tape, lambda: tensors)
        returned = returned if isinstance(returned, tuple | list) else [returned]
        guard = functools.partial(_refuse_second_pass, op.name, weakref.ref(tape))
        for tensor in returned:
            if not tensor.stop_gradient:
                tensor._register_grad_hook(guard)
        return tape.result(returned)


PADDLE = PaddleLibrary()

"""Any other array that exports DLPack. Gradients come from `vjp` alone."""

import functools
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from framework.base.devices import Device
from framework.base.dtypes import BFLOAT16, FLOAT8, Tensor
from framework.base.registry import Op
from framework.kernels.cuda.host.context import OnDevice
from framework.kernels.cuda.host.graphs import is_capturing
from framework.runtime.adapter import Adapter
from framework.runtime.planning import Plan

_HOST_DEVICES = (1, 3)  # DLPack's codes: CPU, pinned
_CUDA_DEVICES = (2, 13)  # CUDA, managed


@contextmanager
def _idle_gpu(ordinal: int) -> Iterator[Any]:
    """Waits for a GPU, and gives CuPy with that one current.

    DLPack orders streams when memory is lent, but not when it is given back. So the other library
    must finish with our earlier results before we reuse their memory, and our kernels with its
    arrays before it does.
    """
    cupy = importlib.import_module("cupy")
    with OnDevice(cupy.cuda, ordinal):
        if not is_capturing(cupy.cuda):
            cupy.cuda.runtime.deviceSynchronize()
        yield cupy


class _NarrowSeeds(Adapter):
    """JAX narrows int64 by default, and a returned seed must still give the same mask."""

    def next_seed(self, device: Device) -> tuple[Tensor, int]:
        seed_offset, address = super().next_seed(device)
        seed_offset %= 2**31
        return seed_offset, address


_ARRAYS = _NarrowSeeds()


class DLPackLibrary(Adapter):
    """Such an array tells its address only through an export, so calls run on the exports."""

    def __init__(self, tensor_type: type) -> None:
        self.tensor_type = tensor_type
        self.kind = f"a DLPack array of type {tensor_type.__name__}"

    def to_array(self, tensor: Tensor) -> Tensor:
        try:
            code, ordinal = map(int, tensor.__dlpack_device__())
            if code in _CUDA_DEVICES:
                with _idle_gpu(ordinal) as cupy:
                    return cupy.from_dlpack(tensor)
            if code in _HOST_DEVICES:
                # NumPy imports neither of these through DLPack.
                is_foreign = getattr(tensor, "dtype", None) in (BFLOAT16, FLOAT8)
                return np.asarray(tensor) if is_foreign else np.from_dlpack(tensor)
        except (AttributeError, BufferError, RuntimeError) as error:
            raise TypeError(f"cannot be read through DLPack: {error}") from error
        raise TypeError(f"must be on the CPU or a CUDA device, got DLPack device type {code}")

    def _from_array(self, array: Tensor, like: Tensor) -> Tensor:
        on_host = isinstance(array, np.ndarray)
        with nullcontext() if on_host else _idle_gpu(array.device.id):
            if not hasattr(like, "__array_namespace__"):
                return array
            namespace = like.__array_namespace__()
            if on_host and array.dtype == BFLOAT16:
                return namespace.asarray(array, device=like.device)
            return namespace.from_dlpack(array)

    def forward(
        self, op: Op, args: list[Any], *options: Any, **named: Any
    ) -> tuple[Plan, list[Tensor]]:
        for position in op.forward_positions.written:
            # CuPy ignores DLPack's read-only flag. On the host, the array's own flag is checked.
            written = args[position]
            if (
                isinstance(written, self.tensor_type)
                and int(written.__dlpack_device__()[0]) in _CUDA_DEVICES
            ):
                raise TypeError(f"cannot write into {self.kind}; pass cupy.from_dlpack(array)")
        plan, outputs = _ARRAYS.forward(
            op, self.converted(op, args, self.to_array), *options, **named
        )
        for index in plan.made:
            recipe, like = plan.recipes[index], args[op.lead]
            outputs[index] = (
                args[recipe] if type(recipe) is int else self._from_array(outputs[index], like)
            )
        return plan, outputs

    def result(self, op: Op, args: list[Any]) -> Any:
        plan, outputs = self.forward(op, args)
        return op.result(outputs, plan.returned)

    def backward(self, op: Op, values: list[Any], *options: Any, **named: Any) -> dict[str, Tensor]:
        arrays = self.converted(op, values, self.to_array)
        for position in range(len(op.args), len(values)):
            if values[position] is not None:
                arrays[position] = self.admit(op, position, values[position], self.to_array)
        grads = _ARRAYS.backward(op, arrays, *options, **named)
        return {name: self._from_array(grad, values[op.lead]) for name, grad in grads.items()}

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tensors[0].__array_namespace__().concat(tensors, axis=axis)


library_for = functools.cache(DLPackLibrary)

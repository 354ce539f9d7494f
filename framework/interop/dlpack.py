"""Any other array that exports DLPack, such as JAX's. Gradients come from `vjp` alone."""

import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from framework.base.dtypes import BFLOAT16, Tensor
from framework.interop.library import Library
from framework.kernels.cuda.host.context import OnDevice
from framework.kernels.cuda.host.graphs import is_capturing
from framework.runtime import random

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


class DLPackLibrary(Library):
    def __init__(self, tensor_type: type) -> None:
        self.tensor_type = tensor_type
        self.kind = f"a DLPack array of type {tensor_type.__name__}"

    def to_array(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, getattr(sys.modules.get("jax.core"), "Tracer", ())):
            raise TypeError(
                "is being traced by jax.jit, jax.grad or jax.vmap, so it has no data; call the op "
                "outside them or through jax.pure_callback, and use framework.vjp for gradients"
            )
        try:
            code, ordinal = map(int, tensor.__dlpack_device__())
            if code in _CUDA_DEVICES:
                with _idle_gpu(ordinal) as cupy:
                    return cupy.from_dlpack(tensor)
            if code in _HOST_DEVICES:
                # NumPy imports no bfloat16 through DLPack.
                is_bfloat16 = getattr(tensor, "dtype", None) == BFLOAT16
                return np.asarray(tensor) if is_bfloat16 else np.from_dlpack(tensor)
        except (AttributeError, BufferError, RuntimeError) as error:
            raise TypeError(f"cannot be read through DLPack: {error}") from error
        raise TypeError(f"must be on the CPU or a CUDA device, got DLPack device type {code}")

    def from_array(self, array: Tensor, like: Tensor) -> Tensor:
        on_host = isinstance(array, np.ndarray)
        with nullcontext() if on_host else _idle_gpu(array.device.id):
            if not hasattr(like, "__array_namespace__"):
                return array
            namespace = like.__array_namespace__()
            if on_host and array.dtype == BFLOAT16:
                return namespace.asarray(array, device=like.device)
            return namespace.from_dlpack(array)

    def draw_seed(self, like: Tensor) -> Tensor:
        # JAX narrows int64 by default, and a returned seed must still give the same mask.
        return np.array(random.next_state()) % 2**31

    def mark_written(self, tensor: Tensor) -> None:
        # CuPy ignores DLPack's read-only flag. On the host, the op itself checks it.
        if int(tensor.__dlpack_device__()[0]) in _CUDA_DEVICES:
            raise TypeError(f"cannot write into {self.kind}; pass cupy.from_dlpack(array)")

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tensors[0].__array_namespace__().concat(tensors, axis=axis)


library_for = functools.cache(DLPackLibrary)

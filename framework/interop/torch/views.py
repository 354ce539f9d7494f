"""PyTorch tensors as NumPy or CuPy arrays, and back, on the same memory."""

import importlib
from typing import Any

import numpy as np
import torch

from framework.base.dtypes import BFLOAT16, DType, Tensor

_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)
NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): np.dtype(name) for name in _NAMES}
TORCH_DTYPES = {dtype: torch_dtype for torch_dtype, dtype in NUMPY_DTYPES.items()}


def numpy_dtype(tensor: torch.Tensor) -> DType:
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(f"has dtype {tensor.dtype}, which no op takes")
    return NUMPY_DTYPES[tensor.dtype]


class _Exporter:
    """DLPack without `Tensor.__dlpack__`, which is slow and refuses tensors that want gradients.

    `Tensor.numpy` is no alternative: it stops the storage from ever being resized, as FSDP does.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, dl_device: Any = None, copy: Any = None, max_version: Any = None) -> Any:
        return torch._C._to_dlpack_versioned(self.tensor)


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy if its values are not in its memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("must be a dense tensor, got a sparse or nested one")
    if tensor._is_zerotensor():  # some of autograd's gradients
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(
            f"has no memory to read: it is a {type(tensor).__name__} on {tensor.device}"
        )
    return tensor.resolve_neg()


def to_array(tensor: torch.Tensor) -> Tensor:
    """Nothing is synchronised: use a CuPy array on PyTorch's current stream."""
    dtype, tensor = numpy_dtype(tensor), readable(tensor)
    if tensor.is_cuda:
        return importlib.import_module("cupy").from_dlpack(_Exporter(tensor).__dlpack__())
    if not tensor.is_cpu:
        raise TypeError(f"must be on the CPU or a CUDA device, got {tensor.device}")
    # NumPy's DLPack has no bfloat16, so its bits travel as int16.
    is_bfloat16 = tensor.dtype is torch.bfloat16
    exporter: Any = _Exporter(tensor.view(torch.int16) if is_bfloat16 else tensor)
    return np.from_dlpack(exporter).view(dtype) if is_bfloat16 else np.from_dlpack(exporter)


def _gpu_tensor(array: Tensor) -> torch.Tensor:
    """Memory that PyTorch allocated goes back as its own, or `record_stream` would ignore it."""
    memory, size = array.data.mem, array.itemsize
    if (storage := getattr(memory, "storage", None)) is None:
        return torch.from_dlpack(array)
    dtype, device = TORCH_DTYPES[array.dtype], torch.device("cuda", memory.device_id)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    layout = (array.data.ptr - memory.ptr) // size, array.shape, [n // size for n in array.strides]
    return torch.empty(0, dtype=dtype, device=device).set_(storage, *layout)


def to_tensor(array: Tensor) -> torch.Tensor:
    if not isinstance(array, np.ndarray):
        return _gpu_tensor(array)
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)

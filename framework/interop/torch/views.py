"""PyTorch tensors as NumPy or CuPy arrays, and back, on the same memory."""

import importlib
from typing import Any

import numpy as np
import torch

from framework.base.dtypes import DType, Tensor, as_dtype

_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn"),
)
NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): as_dtype(name) for name in _NAMES}
TORCH_DTYPES = {dtype: torch_dtype for torch_dtype, dtype in NUMPY_DTYPES.items()}
# NumPy's DLPack has neither of these and CuPy's no float8, so their bits travel as integers.
_CARRIERS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}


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
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"must be on the CPU or a CUDA device, got {tensor.device}")
    carrier = _CARRIERS.get(tensor.dtype)
    exporter: Any = _Exporter(tensor if carrier is None else tensor.view(carrier))
    if tensor.is_cuda:
        array = importlib.import_module("cupy").from_dlpack(exporter.__dlpack__())
    else:
        array = np.from_dlpack(exporter)
    return array if carrier is None else array.view(dtype)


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
    if (dtype := TORCH_DTYPES.get(array.dtype)) in _CARRIERS:
        return torch.from_numpy(array.view(NUMPY_DTYPES[_CARRIERS[dtype]])).view(dtype)
    return torch.from_numpy(array)

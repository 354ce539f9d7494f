"""DLPack capsules of emulated memory. They say "CPU", so that libraries without CUDA take them."""

import ctypes
from types import SimpleNamespace

import numpy as np

from framework.base.dtypes import BFLOAT16, BOOL

CUDA = 2
_KINDS, _BFLOAT, _BOOL = "iuf", 4, 6  # by DLPack's type code
_VERSIONED_HEADER_BYTES = 32

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule):
    skipped = {b"dltensor": 0, b"dltensor_versioned": _VERSIONED_HEADER_BYTES}[_name_of(capsule)]
    return _Tensor.from_address(_pointer_of(capsule, _name_of(capsule)) + skipped)


def owning(host, owner):
    """A view of `host` that keeps `owner` alive."""
    interface = host.view(f"u{host.itemsize}").__array_interface__
    holder = SimpleNamespace(__array_interface__=interface, host=host, owner=owner)
    return np.asarray(holder).view(host.dtype)


def export(host, owner, max_version):
    is_bfloat16 = host.dtype == BFLOAT16
    view = owning(host.view(np.uint16) if is_bfloat16 else host, owner)
    capsule = view.__dlpack__(**({} if max_version is None else {"max_version": max_version}))
    if is_bfloat16:
        _tensor_in(capsule).code = _BFLOAT
    return capsule


def read(capsule):
    """Its address, shape, dtype and strides. The memory lives as long as the capsule."""
    tensor = _tensor_in(capsule)
    dtype = {_BFLOAT: BFLOAT16, _BOOL: BOOL}.get(tensor.code)
    if dtype is None:
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    axes = range(tensor.ndim)
    strides = [tensor.strides[n] * dtype.itemsize for n in axes] if tensor.strides else None
    return tensor.data + tensor.byte_offset, tuple(tensor.shape[n] for n in axes), dtype, strides

"""Tensor maps, by which Hopper's copy engine finds the tiles of a `[B, S, H, D]` half tensor."""

import ctypes
import functools

from framework.base.devices import Device
from framework.base.dtypes import Tensor
from framework.base.view import Address
from framework.kernels.cuda.host import libraries
from framework.kernels.cuda.host.arguments import Words, in_chunks, strided

NO_MAP = (0,) * 16

_PANEL_WIDTH = 64
_MAP_BYTES, _MAP_ALIGNMENT = 128, 128
# From the enumerations in cuda.h.
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128_BYTES, _L2_FETCH_128_BYTES, _FILL_ZEROS = 1, 0, 3, 2, 0


def can_map(array: Tensor) -> bool:
    """Strides must be positive multiples of 16 bytes, and coordinates fit in 32 bits."""
    if not (array.size and in_chunks(strided(array, 4), array)):
        return False
    axes = zip(array.shape, array.strides, strict=True)
    return all(size == 1 or (size < 2**30 and 0 < stride < 2**40) for size, stride in axes)


def tensor_map(device: Device, array: Tensor, rows: int, heads: int = 1) -> Words:
    """A `TensorMap` whose box is one panel of `rows` rows in `heads` heads, heads fastest."""
    encode = functools.partial(_encode, device, array.shape, array.strides, rows, heads)
    if isinstance(address := array.data.ptr, Address):
        address.expand = encode
        return (address, *NO_MAP[1:])
    return tuple(encode(address))


@functools.lru_cache(maxsize=4096)
def _encode(
    device: Device, shape: Words, strides: Words, rows: int, heads: int, address: int
) -> memoryview:
    # An axis of size 1 may have any stride, which the driver would still check.
    steps = [strides[axis] if shape[axis] > 1 else 2 * shape[3] for axis in (2, 1, 0)]
    buffer = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    start = -ctypes.addressof(buffer) % _MAP_ALIGNMENT
    status = libraries.driver().cuTensorMapEncodeTiled(
        *(ctypes.byref(buffer, start), _UINT16, 4, ctypes.c_void_p(address)),
        *((ctypes.c_uint64 * 4)(*shape[::-1]), (ctypes.c_uint64 * 3)(*steps)),
        *((ctypes.c_uint32 * 4)(_PANEL_WIDTH, heads, rows, 1), (ctypes.c_uint32 * 4)(1, 1, 1, 1)),
        *(_NO_INTERLEAVE, _SWIZZLE_128_BYTES, _L2_FETCH_128_BYTES, _FILL_ZEROS),
    )
    if status:
        raise RuntimeError(
            f"CUDA error {status} on GPU {device.ordinal}: no tensor map "
            f"for shape {shape}, strides {strides} and a box of {rows} rows in {heads} heads"
        )
    return memoryview(buffer.raw[start : start + _MAP_BYTES]).cast("q")

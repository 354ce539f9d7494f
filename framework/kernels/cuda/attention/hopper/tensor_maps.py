"""Tensor maps, by which Hopper's copy engine finds the tiles of a `[B, S, H, D]` half tensor."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from framework.base.dtypes import INT64
from framework.base.view import View
from framework.kernels.cuda.host import libraries
from framework.kernels.cuda.host.arguments import in_chunks
from framework.kernels.cuda.host.structs import Struct
from framework.kernels.program import Encoded, Word

_PANEL_WIDTH = 64
_MAP_BYTES, _MAP_ALIGNMENT = 128, 128
# From the enumerations in cuda.h.
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128_BYTES, _L2_FETCH_128_BYTES, _FILL_ZEROS = 1, 0, 3, 2, 0


class TensorMap(Struct, alignment=64):
    opaque: Annotated[Sequence[Word], "u64[16]"]


@dataclass(frozen=True, eq=False)  # each call hashes it, which is quickest by identity
class _Boxes:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int
    heads: int


def can_map(view: View) -> bool:
    """Strides must be positive multiples of 16 bytes, and coordinates fit in 32 bits."""
    if not (view.size and in_chunks(view)):
        return False
    axes = zip(view.shape, view.strides, strict=True)
    return all(size == 1 or (size < 2**30 and 0 < stride < 2**40) for size, stride in axes)


def tensor_map(view: View, rows: int, heads: int = 1) -> TensorMap:
    """Its box is one panel of `rows` rows in `heads` heads, heads fastest."""
    encode = functools.partial(_encode, _Boxes(view.shape, view.strides, rows, heads))
    return TensorMap(opaque=[Encoded(view.address, encode), *[0] * (_MAP_BYTES // 8 - 1)])


@functools.lru_cache(maxsize=4096)
def _encode(boxes: _Boxes, address: int) -> Sequence[int]:
    shape, strides, rows, heads = boxes.shape, boxes.strides, boxes.rows, boxes.heads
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
            f"CUDA error {status}: no tensor map "
            f"for shape {shape}, strides {strides} and a box of {rows} rows in {heads} heads"
        )
    return np.frombuffer(buffer.raw[start : start + _MAP_BYTES], INT64).data

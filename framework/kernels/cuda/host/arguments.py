"""Arrays and numbers as the 8-byte words of a kernel's argument. `arrays.cuh` reads them."""

import functools
import struct

import numpy as np

from framework.base.devices import Device
from framework.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, Tensor
from framework.kernels import tracing

Words = tuple[int, ...]

_FRACTION_BITS = {BFLOAT16: 7, FLOAT16: 10, FLOAT32: 23, FLOAT64: 52}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


class Temporaries:
    """Device arrays that one call makes for its kernels. Hold it until they are launched."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._arrays: list[Tensor] = []

    def hold(self, array: Tensor) -> Tensor:
        self._arrays.append(array)
        return array

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.hold(tracing.allocate(self.device.xp, shape, dtype))

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.hold(tracing.allocate(self.device.xp, shape, dtype, True))

    def on_device(self, array: Tensor | None) -> Tensor | None:
        """An index array, copied over if it is on the host."""
        if not isinstance(array, np.ndarray):
            return array
        tracing.refuse()  # a kept copy could be freed while another stream reads it
        return self.hold(self.device.xp.asarray(array))


@functools.lru_cache(maxsize=1024)
def _broadcasting(shape: Words, strides: Words) -> Words:
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def strided(array: Tensor | None, rank: int) -> Words:
    """A `Strided<rank>`."""
    if array is None:
        return (0,) * (rank + 1)
    return (array.data.ptr, *_broadcasting(array.shape, array.strides))


def indices(array: Tensor | None, rank: int = 1) -> Words:
    """An `Indices<rank>`."""
    if array is None:
        return (0,) * (rank + 2)
    return (*strided(array, rank), -array.itemsize if array.dtype.kind == "i" else array.itemsize)


def floats(array: Tensor | None, rank: int = 1) -> Words:
    """A `Floats<rank>`."""
    return (*strided(array, rank), 0 if array is None else _FRACTION_BITS[array.dtype])


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> Words:
    """A `Divisor`. Rounding the multiplier up errs by too little to change a 31-bit quotient."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


def real(value: float, dtype: DType) -> int:
    """An `alignas(8) float` or a `double`."""
    if dtype == FLOAT64:
        return int.from_bytes(struct.pack("<d", value), "little", signed=True)
    if abs(value) >= _FLOAT32_OVERFLOW:  # which `struct` would refuse to round to infinity
        value *= float("inf")
    return int.from_bytes(struct.pack("<f", value), "little")


def in_chunks(words: Words, array: Tensor) -> bool:
    """Whether `array`, whose `Strided` is `words`, has rows made of aligned 16-byte chunks."""
    bits = array.shape[-1] * array.itemsize
    for word in words[:-1]:
        bits |= word
    return bits % 16 == 0 and words[-1] == array.itemsize

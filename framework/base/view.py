"""Arrays with a layout and no data, on which a call's host code is traced."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from framework.base.dtypes import DType, Tensor

ALIGNMENT = 16  # the most that host code may learn of an address


class NeedsDataError(TypeError):
    """The host code did something with a phantom other than take a view of it."""


class Memory(NamedTuple):
    """What phantoms are views of: one of a call's tensors, or something that it allocates."""

    slot: int
    array_type: type
    device: Any
    misalignment: int = 0


class Address(int):
    """A place in a slot's memory. As a number, only its alignment is true."""

    memory: Memory
    offset: int
    # If set, turns the real address into this word and the ones after it.
    expand: Callable[[int], memoryview] | None = None

    def __new__(cls, memory: Memory, offset: int) -> "Address":
        address = super().__new__(cls, ALIGNMENT + (memory.misalignment + offset) % ALIGNMENT)
        address.memory, address.offset = memory, offset
        return address

    def __add__(self, more: int) -> "Address":
        return Address(self.memory, self.offset + more)


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Phantom:
    """Takes views as an array does. Anything else raises, so no result can depend on its data."""

    def __init__(
        self,
        memory: Memory,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        offset: int = 0,
    ) -> None:
        self.memory, self.offset, self.device = memory, offset, memory.device
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.itemsize

    @classmethod
    def of(cls, array: Tensor, slot: int) -> "Phantom":
        if not array.size:  # its address may be null, which tells kernels that it is absent
            raise NeedsDataError
        misalignment = 0 if isinstance(array, np.ndarray) else array.data.ptr % ALIGNMENT
        memory = Memory(slot, type(array), array.device, misalignment)
        return cls(memory, array.shape, array.strides, array.dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A check that applies to host arrays alone must not pass this one by."""
        return self.memory.array_type

    def _needs_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsDataError

    __array__ = __bool__ = __eq__ = __ne__ = __iter__ = _needs_data

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def data(self) -> SimpleNamespace:
        return SimpleNamespace(ptr=Address(self.memory, self.offset))

    @property
    def flags(self) -> SimpleNamespace:
        axes = zip(self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True)
        is_dense = all(size == 1 or stride == dense for size, stride, dense in axes)
        return SimpleNamespace(c_contiguous=is_dense)

    def _view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Phantom":
        return Phantom(self.memory, tuple(shape), tuple(strides), self.dtype, self.offset + shift)

    def astype(self, dtype: DType, copy: bool = True) -> "Phantom":
        return self._needs_data() if copy or dtype != self.dtype else self

    def transpose(self, *axes: int) -> "Phantom":
        return self._view([self.shape[n] for n in axes], [self.strides[n] for n in axes])

    def swapaxes(self, first: int, second: int) -> "Phantom":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(*axes)

    @property
    def T(self) -> "Phantom":
        return self._view(self.shape[::-1], self.strides[::-1])

    def __getitem__(self, index: Any) -> "Phantom":
        parts = list(index) if type(index) is tuple else [index]
        if not any(part is ... for part in parts):
            parts.append(...)
        axes = zip(self.shape, self.strides, strict=True)
        kept, shift = [], 0
        for part in parts:
            if part is None:
                kept.append((1, 0))
            elif part is ...:
                kept += [next(axes) for _ in range(self.ndim + 1 - len(parts) + parts.count(None))]
            else:
                size, stride = next(axes)
                chosen = range(size)[part]
                if isinstance(chosen, range):
                    kept.append((len(chosen), stride * chosen.step))
                    chosen = chosen[0] if chosen else 0
                shift += chosen * stride
        if not kept:  # NumPy would give the element itself
            self._needs_data()
        return self._view([size for size, _ in kept], [stride for _, stride in kept], shift)

    def reshape(self, *sizes: Any) -> "Phantom":
        sizes = sizes[0] if type(sizes[0]) is tuple else sizes
        shape = [self.size // -math.prod(sizes) if size == -1 else size for size in sizes]
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        # From the last axis on, new axes are cut from a run of evenly spaced elements.
        strides, run, step = [], 1, self.itemsize
        for size in reversed(shape):
            while run % size:
                length, stride = axes.pop()
                if run > 1 and stride != run * step:
                    self._needs_data()
                run, step = run * length, step if run > 1 else stride
            strides.append(step)
            run, step = run // size, step * size
        return self._view(shape, strides[::-1])

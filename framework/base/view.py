"""What a program is built on: a tensor's layout, with no data behind it."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from framework.base.devices import Device, device_of
from framework.base.dtypes import DType, Tensor

ALIGNMENT = 16  # the most that a program may know of an address


@dataclass(frozen=True, slots=True)
class Slot:
    """A number that is known only as a program runs, such as an address, plus a constant."""

    index: int
    offset: int = 0

    def shifted(self, more: int) -> "Slot":
        return Slot(self.index, self.offset + more)


@dataclass(frozen=True, eq=False, slots=True)
class Memory:
    """One of a call's inputs or outputs, or a temporary."""

    name: str
    start: Slot | None  # None for a host temporary of a GPU program, which no kernel reads
    device: Device
    is_input: bool = False
    misalignment: int = 0  # known on a GPU only
    # For a host list with no negative integer: a bound on them, and if they are prefix sums, on
    # the rise from one to the next.
    ceiling: int | None = None
    steepest: int | None = None
    is_watched: bool = False  # a small `IntArray` on the host; see `program.Preparation`


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class View:
    """Takes views as an array does, and remembers how, so that a step can be given the array.

    A cache that grows from call to call has `growing` set. Its shape is then an upper bound, and
    its strides are true only in being zero or not and, for rows of one width on a GPU, in their
    alignment. Kernels must be told `shape_words` and `stride_words`.
    """

    memory: Memory
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    offset: int = 0
    growing: tuple[tuple[int | Slot, int | Slot], ...] | None = None  # each axis's size and stride
    path: tuple[Callable[[Tensor], Tensor], ...] = field(default=(), compare=False)

    @classmethod
    def dense(cls, memory: Memory, shape: Sequence[int], dtype: DType) -> "View":
        return cls(memory, tuple(shape), dense_strides(shape, dtype.itemsize), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> Device:
        return self.memory.device

    @property
    def address(self) -> Slot:
        assert self.memory.start is not None
        return self.memory.start.shifted(self.offset)

    @property
    def misalignment(self) -> int:
        return (self.memory.misalignment + self.offset) % ALIGNMENT

    @property
    def shape_words(self) -> tuple[int | Slot, ...]:
        return self.shape if self.growing is None else tuple(size for size, _ in self.growing)

    @property
    def stride_words(self) -> tuple[int | Slot, ...]:
        return self.strides if self.growing is None else tuple(step for _, step in self.growing)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True)
        return not self.size or all(size == 1 or step == dense for size, step, dense in axes)

    @property
    def reach(self) -> tuple[int, int]:
        """From its memory's address to its lowest byte, and to the one after its highest."""
        spans = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = (sum(pick(span, 0) for span in spans) for pick in (min, max))
        return self.offset + low, self.offset + high + self.itemsize

    def within(self, whole: Tensor) -> Tensor:
        """The same view of the array that its memory stands for."""
        for take in self.path:
            whole = take(whole)
        return whole

    def _taken(
        self, take: Callable[[Tensor], Tensor], axes: Sequence[tuple[int, int]], shift: int = 0
    ) -> "View":
        assert self.growing is None, "a growing cache is passed to kernels as it is"
        shape, strides = (tuple(axis[part] for axis in axes) for part in range(2))
        return View(
            self.memory, shape, strides, self.dtype, self.offset + shift, None, (*self.path, take)
        )

    def transpose(self, *order: int) -> "View":
        axes = [(self.shape[axis], self.strides[axis]) for axis in order]
        return self._taken(operator.methodcaller("transpose", *order), axes)

    def swapaxes(self, first: int, second: int) -> "View":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    @property
    def T(self) -> "View":
        return self.transpose(*reversed(range(self.ndim)))

    def __getitem__(self, index: Any) -> "View":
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
        return self._taken(operator.itemgetter(tuple(parts)), kept, shift)

    def corner(self, *sizes: int) -> "View":
        """At most the first `sizes` along each axis. One that grows must have grown that far."""
        shape, parts = tuple(map(min, self.shape, sizes)), tuple(map(slice, sizes))
        growing = self.growing and tuple(zip(shape, self.stride_words, strict=True))
        path: Any = (*self.path, operator.itemgetter(parts))
        return View(self.memory, shape, self.strides, self.dtype, self.offset, growing, path)

    def squeeze(self, axis: int) -> "View":
        """Without an axis of one element. It may grow."""
        shape, strides, growing = (
            each and (*each[:axis], *each[axis + 1 :])
            for each in (self.shape, self.strides, self.growing)
        )
        path = (*self.path, operator.methodcaller("squeeze", axis))
        return View(self.memory, shape, strides, self.dtype, self.offset, growing, path)  # type: ignore[arg-type]

    def broadcast_to(self, *shape: int) -> "View":
        """With a zero stride along every axis that is new or has one element. It may grow."""
        new = len(shape) - self.ndim
        own = zip(self.shape, self.strides, self.shape_words, self.stride_words, strict=True)
        axes = [(1, 0, 1, 0)] * new + [*own]
        axes = [(n, 0, n, 0) if axis[0] == 1 else axis for n, axis in zip(shape, axes, strict=True)]
        return replace(
            self,
            shape=shape,
            strides=tuple(axis[1] for axis in axes),
            growing=self.growing and tuple(axis[2:] for axis in axes),
            path=(*self.path, lambda array: device_of(array).xp.broadcast_to(array, shape)),
        )

    def with_dtype(self, dtype: DType) -> "View":
        """The same bits, as another dtype of the same size."""
        assert dtype.itemsize == self.itemsize
        return replace(self, dtype=dtype, path=(*self.path, operator.methodcaller("view", dtype)))

    def reshaped(self, *shape: int) -> "View | None":
        """None if that would take a copy."""
        assert math.prod(shape) == self.size
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        # From the last axis on, new axes are cut from a run of evenly spaced elements.
        kept, run, step = [], 1, self.itemsize
        for size in reversed(shape):
            while self.size and run % size:
                length, stride = axes.pop()
                if run > 1 and stride != run * step:
                    return None
                run, step = run * length, step if run > 1 else stride
            kept.append((size, step))
            run, step = run // (size or 1), step * (size or 1)
        return self._taken(operator.methodcaller("reshape", shape), kept[::-1])

    def reshape(self, *shape: int) -> "View":
        """For a view that is known to allow it, such as a temporary."""
        view = self.reshaped(*shape)
        assert view is not None
        return view


def home_of(tensor: View | Tensor) -> Device:
    return tensor.device if isinstance(tensor, View) else device_of(tensor)


def unbroadcast(tensor: Tensor) -> Tensor:
    """A view or an array, with size 1 along each axis on which it only repeats itself."""
    return tensor[(*(slice(None if stride else 1) for stride in tensor.strides), ...)]

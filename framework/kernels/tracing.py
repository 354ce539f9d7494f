"""Records what a call's host code would allocate and launch, so that `replay` can skip that code.

Under a trace, tensors are phantoms and nothing runs. Host code that may be traced gets its
temporaries from `allocate`, and reads whatever may change between calls through a `setting`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

from framework.base.dtypes import DType, Tensor
from framework.base.view import Address, Memory, NeedsDataError, Phantom, dense_strides

Value = TypeVar("Value")


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    zeroed: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Trace:
    def __init__(self, like: Memory, inputs: int) -> None:
        self._like, self._inputs = like, inputs
        self.allocations: dict[int, Allocation] = {}  # by slot
        self.addresses: list[tuple[memoryview, int, Address]] = []  # the word that each belongs in
        self.launches: list[Callable[[], None]] = []
        self.settings: dict[Callable[[], Any], Any] = {}
        self.kept: list[Any] = []  # what the launches' words point at
        # Pairs of inputs that it takes not to overlap, and the distances at which they would.
        self.apart: list[tuple[int, int, range]] = []
        self.seed_slot: int | None = None

    def allocate(self, allocation: Allocation) -> Phantom:
        slot, (shape, dtype, _) = self._inputs + len(self.allocations), allocation
        self.allocations[slot] = allocation
        memory = Memory(slot, self._like.array_type, self._like.device)
        return Phantom(memory, shape, dense_strides(shape, dtype.itemsize), dtype)

    def note_addresses(self, buffer: Any, words: Sequence[Any], first: int = 0) -> None:
        """`buffer` holds `words`, 8 bytes each, from word `first` on."""
        cells = memoryview(buffer).cast("B").cast("q")
        self.addresses += [
            (cells, at, word) for at, word in enumerate(words, first) if type(word) is Address
        ]


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def under(trace: Trace | None, function: Callable[..., Value], *args: Any) -> Value:
    """`function(*args)` with `trace` as the current one. No interrupt can leave it so.

    A public call that finds a trace is from a signal handler or a finalizer, and runs under None.
    """
    context = copy_context()
    context.run(current.set, trace)
    return context.run(function, *args)


def allocate(xp: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool = False) -> Tensor:
    if (trace := current.get()) is not None:
        return trace.allocate(Allocation(shape, dtype, zeroed))
    return xp.zeros(shape, dtype) if zeroed else xp.empty(shape, dtype)


def launch(start: Callable[[], None]) -> None:
    if (trace := current.get()) is None:
        start()
    else:
        trace.launches.append(start)


def refuse() -> None:
    """For host code that has to run on every call."""
    if current.get() is not None:
        raise NeedsDataError


def setting(read: Callable[[], Value]) -> Callable[[], Value]:
    """A trace that calls `read` is replayed only while it gives the same value."""

    @functools.wraps(read)
    def noted() -> Value:
        value = read()
        if (trace := current.get()) is not None:
            trace.settings[read] = value
        return value

    return noted

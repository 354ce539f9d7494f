"""A call as plain data: what to check, what to allocate, and the steps that fill its outputs.

Lowerings and backends add to a `Builder`, and see only views. Nothing is compiled, loaded or run
until the runtime gives a finished `Program` a frame: memory for its records, with the slots filled.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from framework.base.devices import CPU, Device
from framework.base.dtypes import DType, Tensor
from framework.base.hooks import BadInputError
from framework.base.numbers import round_up
from framework.base.view import Memory, Slot, View

KEPT, SCRATCH, ZEROS = -3, -2, -1  # the slots of the blocks that temporaries are cut from
MOST_REMEMBERED = 8192  # elements of index arrays, which a frame compares with its last run's
_TEMPORARY_ALIGNMENT = 256
_RECORD_ALIGNMENT = 8  # words


@dataclass(frozen=True, slots=True)
class Record:
    """A run of a program's words. As a word itself, it stands for their address on the host."""

    first: int
    count: int


@dataclass(frozen=True, slots=True)
class Encoded:
    """A word that `encode(address)` overwrites, along with those after it, at each call."""

    address: Slot
    encode: Callable[[int], Sequence[int]]


Word = int | float | Slot | Record | Encoded  # a float is stored as a double


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    zeroed: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Launch(Protocol):
    """A kernel and its arguments. As text, it is a line of `explain`."""

    def starter(self, words: Tensor, team: Any) -> Callable[[], None]:
        """Load the kernel. `words` is a frame's int64 array, and `team` the caller's threads."""


class Call(NamedTuple):
    """A Python function. It gets an array for each view in `args`, and a number for each slot."""

    function: Callable[..., None]
    args: tuple[Any, ...]

    def __str__(self) -> str:
        function = self.args[0] if self.function is store_result else self.function
        function = getattr(function, "func", function)
        module = (getattr(function, "__module__", None) or "").removeprefix("framework.kernels.")
        return f"Python: {module}.{getattr(function, '__name__', type(function).__name__)}"


class Preparation(Call):
    """A step that follows from small index arrays alone. A frame keeps its result.

    A model's layers share their indices, so it is skipped while those keep their values.
    """

    __slots__ = ()

    def __str__(self) -> str:
        return f"{super().__str__()}, if the indices have changed"


class Stretch(NamedTuple):
    """Launches that may run again, and the slots among their words, by place."""

    launches: list[Launch]
    slots: dict[int, Slot]


class Program(NamedTuple):
    device: Device
    given_slots: int  # the inputs' addresses, and then a growing cache's length and strides
    apart: tuple[tuple[int, int, range], ...]  # two inputs, and the distances at which they overlap
    filled: tuple[int, ...]  # the inputs, among those in an op's `may_write`, that it writes
    checks: tuple[Call, ...]  # of host inputs, before anything is allocated
    watched: tuple[int, ...]  # the inputs that its preparations read
    outputs: tuple[Allocation, ...]  # they take the slots after the given ones
    numbers: tuple[View, ...]  # host integers, whose values take the slots after those
    kept_bytes: int
    scratch_bytes: int
    zeroed_bytes: int
    temporaries: Mapping[Memory, Allocation]
    words: tuple[Word, ...]
    steps: tuple[Launch | Call, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        steps = (f"{number}. {step}" for number, step in enumerate(self.steps, 1))
        return "\n".join(
            [
                *self.notes,
                *(f"check in {check}" for check in self.checks),
                *steps,
                f"outputs: {sum(output.nbytes for output in self.outputs):,} bytes",
                f"scratch: {self.scratch_bytes + self.zeroed_bytes:,} bytes",
            ]
        )


def store(target: Tensor, source: Tensor) -> None:
    target[...] = source


def store_result(function: Callable[..., Tensor], target: Tensor, *args: Any) -> None:
    target[...] = function(*args)


def refuse_broadcast(target: View) -> None:
    """For what is written. PyTorch's expanded tensors are not read-only, as NumPy's are."""
    axes = zip(target.shape, target.strides, strict=True)
    if target.size and any(size > 1 and not step for size, step in axes):
        raise BadInputError(
            f"{target.memory.name} is written, and cannot be broadcast; got shape {target.shape} "
            "with a stride of 0"
        )


def _upload(device: Device, target: Tensor, source: Tensor) -> None:
    # A number goes as a kernel's argument, which a CUDA graph can hold.
    target[...] = device.xp.asarray(source) if source.ndim else source.item()


def _is_remembered(arg: Any) -> bool:
    """Whether a step's argument stays the same while a call's small index arrays do."""
    if isinstance(arg, View):
        memory = arg.memory
        return memory.is_watched or (memory.start is not None and memory.start.index == KEPT)
    if isinstance(arg, tuple):
        return not any(isinstance(x, View) or not _is_remembered(x) for x in arg)
    return not isinstance(arg, Slot | dict) and not hasattr(arg, "holds_tensors")


class Builder(ABC):
    def __init__(
        self, device: Device, threads: int, given_slots: int, precision: str = "highest"
    ) -> None:
        """`threads` is the most that a CPU kernel may use, and `precision` the user's level."""
        self.precision = precision
        self.device, self.threads, self._given_slots = device, threads, given_slots
        self._apart: list[tuple[int, int, range]] = []
        self._filled: list[int] = []
        self._checks: dict[Call, None] = {}
        self._watched: dict[int, None] = {}
        self._outputs: list[Allocation] = []
        self._numbers: list[View] = []
        self._temporaries: dict[Memory, Allocation] = {}
        self._used, self._most = (dict.fromkeys((KEPT, SCRATCH, ZEROS), 0) for _ in range(2))
        self._derived: dict[tuple[Any, ...], View] = {}
        self._words: list[Word] = []
        self._steps: list[Launch | Call] = []
        self._notes: list[str] = []

    @abstractmethod
    def op(self, which: Any, backend: str, /, **named: Any) -> Any:
        """Add the steps of another op, a function or its name, and give its result as views.

        `named` has its arguments, and views for any of its outputs. The others are temporaries.
        """

    @abstractmethod
    def op_backward(self, which: Any, backend: str, /, **named: Any) -> dict[str, Any]:
        """Likewise for its backward: `named` also has gradients, as `<name>_grad`."""

    def output(self, name: str, allocation: Allocation) -> View:
        assert not self._numbers
        slot = Slot(self._given_slots + len(self._outputs))
        self._outputs.append(allocation)
        return View.dense(Memory(name, slot, self.device), *allocation[:2])

    def _temporary(self, allocation: Allocation, device: Device, is_kept: bool = False) -> View:
        start = None
        if device == self.device:
            block = KEPT if is_kept else ZEROS if allocation.zeroed else SCRATCH
            start = Slot(block, self._used[block])
            self._used[block] += round_up(allocation.nbytes, _TEMPORARY_ALIGNMENT)
            self._most[block] = max(self._most[block], self._used[block], 1)
        self._temporaries[memory := Memory("a temporary", start, device)] = allocation
        return View.dense(memory, *allocation[:2])

    def empty(self, shape: Sequence[int], dtype: DType) -> View:
        return self._temporary(Allocation(tuple(shape), dtype), self.device)

    def zeros(self, shape: Sequence[int], dtype: DType) -> View:
        return self._temporary(Allocation(tuple(shape), dtype, True), self.device)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What `empty` gives within it may be given again afterwards."""
        used, derived = self._used[SCRATCH], dict(self._derived)
        yield
        self._used[SCRATCH], self._derived = used, derived

    def number(self, view: View) -> Slot:
        """The value of a host input that has one integer."""
        if view not in self._numbers:
            self._numbers.append(view)
        return Slot(self._given_slots + len(self._outputs) + self._numbers.index(view))

    def record(self, words: Sequence[Word]) -> Record:
        """Words that a kernel reads. They start on a cache line."""
        self._words += [0] * (-len(self._words) % _RECORD_ALIGNMENT)
        self._words += words
        return Record(len(self._words) - len(words), len(words))

    def launch(self, launch: Launch) -> None:
        self._steps.append(launch)

    @contextmanager
    def holding_back(self) -> Iterator[list[Launch]]:
        """Launches within it go to the list, for a step that runs them only if it must."""
        first, notes, held = len(self._steps), len(self._notes), list[Launch]()
        yield held
        held += (step for step in self._steps[first:] if not isinstance(step, Call))
        self._steps[first:] = (step for step in self._steps[first:] if isinstance(step, Call))
        del self._notes[notes:]

    def _standing(self) -> list[int]:
        """What a program has besides its steps, their words and their scratch memory."""
        lists: list[Sized] = [self._apart, self._filled, self._checks, self._watched]
        return [*map(len, lists), self._used[KEPT], self._used[ZEROS]]

    def stretch(self, add: Callable[[], None]) -> Stretch | None:
        """Call `add`. Gives None if running its launches again would not do all that it adds."""
        first_step, first_word, before = len(self._steps), len(self._words), self._standing()
        add()
        launches = [step for step in self._steps[first_step:] if not isinstance(step, Call)]
        if first_step + len(launches) < len(self._steps) or self._standing() != before:
            return None
        words = enumerate(self._words[first_word:], first_word)
        return Stretch(launches, {at: word for at, word in words if type(word) is Slot})

    def call(self, function: Callable[..., None], *args: Any) -> None:
        """A step in Python. Views may also lie within tuples, dicts and dataclasses."""
        self._steps.append(Call(function, args))

    def check(self, function: Callable[..., None], *args: Any) -> None:
        """Before the steps, `function` may refuse the values of inputs that are on the host."""
        views = [x for x in args if isinstance(x, View)]
        if all(view.memory.is_input for view in views):
            self._checks[Call(function, args)] = None
        elif self._follows_from_indices(args):
            self._prepare(function, *args)
        else:
            self.call(function, *args)

    def _follows_from_indices(self, args: Sequence[Any]) -> bool:
        has_views = any(isinstance(arg, View) for arg in args)
        return self.device is CPU and has_views and all(map(_is_remembered, args))

    def _prepare(self, function: Callable[..., None], *args: Any) -> None:
        inputs = (x for x in args if isinstance(x, View) and x.memory.is_input)
        self._watched |= dict.fromkeys(view.address.index for view in inputs)
        self._steps.append(Preparation(function, args))

    def keep_apart(self, source: View, target: View) -> None:
        """If the inputs may overlap, the call runs on a copy of `source`."""
        if source.size and target.size and source.memory.is_input and target.memory.is_input:
            (low, high), (target_low, target_high) = source.reach, target.reach
            distances = range(target_low - high + 1, target_high - low)
            self._apart.append((source.address.index, target.address.index, distances))

    def will_fill(self, target: View) -> None:
        """For an argument that is an output in some calls only."""
        refuse_broadcast(target)
        if target.memory.is_input:
            self._filled.append(target.address.index)

    def note(self, text: str) -> None:
        """A choice and its reason, for `explain`."""
        self._notes.append(text)

    def copy(self, target: View, source: View | int) -> None:
        if isinstance(source, View) and source.device != target.device:
            self.call(_upload, target.device, target, source)
        elif target.size:
            self.call(store, target, source)

    def _once(self, key: tuple[Any, ...], make: Callable[[], View]) -> View:
        """Backward lowers a call twice. What follows from inputs alone serves both times."""
        views = [x for x in key if isinstance(x, View)]
        settled = {view.memory for view in self._derived.values()}
        if not all(view.memory.is_input or view.memory in settled for view in views):
            return make()
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def derive(
        self, shape: Sequence[int], dtype: DType, function: Callable[..., Tensor], *args: Any
    ) -> View:
        """A temporary that holds `function(*args)`, on the device of the first of them."""

        def make() -> View:
            is_kept = math.prod(shape) <= MOST_REMEMBERED and self._follows_from_indices(args)
            target = self._temporary(Allocation(tuple(shape), dtype), args[0].device, is_kept)
            (self._prepare if is_kept else self.call)(store_result, function, target, *args)
            return target

        return self._once((function, dtype, *args), make)

    def dense(self, view: View, dtype: DType) -> View:
        """`view` on the program's device, in C order and in `dtype`."""
        if view.device == self.device and view.dtype == dtype and view.is_contiguous:
            return view

        def make() -> View:
            is_kept = self._follows_from_indices([view])
            target = self._temporary(Allocation(view.shape, dtype), self.device, is_kept)
            if is_kept:
                self._prepare(store, target, view)
            else:
                self.copy(target, view)
            return target

        return self._once((view, dtype), make)

    def on_device(self, view: View) -> View:
        """An index array, which may have been left on the host."""
        return view if view.device == self.device else self.dense(view, view.dtype)

    def reshape(self, view: View, *shape: int) -> View:
        """It may be a copy, so it is not for writing to unless `view` is contiguous."""
        return view.reshaped(*shape) or self.dense(view, view.dtype).reshape(*shape)

    def finish(self) -> Program:
        return Program(
            device=self.device,
            given_slots=self._given_slots,
            apart=tuple(self._apart),
            filled=tuple(self._filled),
            checks=tuple(self._checks),
            watched=tuple(self._watched),
            kept_bytes=self._most[KEPT],
            outputs=tuple(self._outputs),
            numbers=tuple(self._numbers),
            scratch_bytes=self._most[SCRATCH],
            zeroed_bytes=self._most[ZEROS],
            temporaries=self._temporaries,
            words=tuple(self._words),
            steps=tuple(self._steps),
            notes=tuple(dict.fromkeys(self._notes)),
        )

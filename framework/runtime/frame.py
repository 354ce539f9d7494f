"""Runs a program: checks, allocates, fills the slots, and takes the steps."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from framework.base.addresses import aligned_bytes
from framework.base.devices import CPU
from framework.base.dtypes import BYTE, Tensor
from framework.base.view import Memory, Slot, View
from framework.kernels.cpu.host import workspace
from framework.kernels.program import SCRATCH, ZEROS, Allocation, Call, Encoded, Program, Record

if TYPE_CHECKING:
    from framework.runtime.adapter import Adapter


class Routine(NamedTuple):
    """A program, and how it meets a call's values."""

    program: Program
    inputs: tuple[int, ...]  # the positions of the values that take the first slots
    results: tuple[int | None, ...]  # the slot of each: an output's, or a written input's
    drawn: int | None  # the output that is a fresh random state
    about: Any  # what the caller needs besides the results


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to all that its tuples, dicts and problem records hold."""
    if isinstance(value, tuple):
        members = (mapped(member, change) for member in value)
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(value, dict):
        return {name: mapped(member, change) for name, member in value.items()}
    if getattr(value, "holds_tensors", False):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value)(*(mapped(member, change) for member in fields))
    return change(value)


class _Arrays:
    """Gives Python steps the arrays behind their views, during one run."""

    __slots__ = ("_adapter", "_program", "found", "tensors", "words")

    def __init__(self, program: Program, adapter: "Adapter") -> None:
        self._program, self._adapter = program, adapter
        self.tensors: dict[int, Tensor] = {}  # by slot
        self.found: dict[Memory, Tensor] = {}
        self.words: Sequence[int] = ()

    def _whole(self, memory: Memory) -> Tensor:
        start, temporary = memory.start, self._program.temporaries.get(memory)
        if temporary is not None and (start is None or not temporary.nbytes):
            return memory.device.xp.zeros(temporary.shape, temporary.dtype)
        assert start is not None
        if type(array := self.tensors[start.index]) is not np.ndarray:
            array = self._adapter.to_array(array)
        if temporary is None:
            return array
        part = array[start.offset : start.offset + temporary.nbytes]
        return part.view(temporary.dtype).reshape(temporary.shape)

    def __call__(self, value: Any) -> Any:
        if type(value) is View:
            if (whole := self.found.get(value.memory)) is None:
                whole = self.found[value.memory] = self._whole(value.memory)
            return value.within(whole)
        return self.words[value.index] + value.offset if type(value) is Slot else value

    def step(self, call: Call) -> Callable[[], None]:
        function, args = call
        simple = [(at, x) for at, x in enumerate(args) if type(x) in (View, Slot)]
        nested = [
            (at, x)
            for at, x in enumerate(args)
            if isinstance(x, tuple | dict) or hasattr(x, "holds_tensors")
        ]

        def run() -> None:
            given = [*args]
            for at, x in simple:
                given[at] = self(x)
            for at, x in nested:
                given[at] = mapped(x, self)
            function(*given)

        return run


class Frame:
    """A routine, loaded for one tensor library. It holds one run's words, so runs take turns."""

    def __init__(self, routine: Routine, adapter: "Adapter") -> None:
        program, device = routine.program, routine.program.device
        self._routine, self._first_output = routine, program.given_slots
        memory, address = aligned_bytes(8 * len(program.words))
        words = memory.view(np.int64)
        self._cells, doubles = words.data, memory.view(np.float64)
        self._slots, self._encoded = [], []
        for at, word in enumerate(program.words):
            if isinstance(word, Slot):
                self._slots.append((at, word.index, word.offset))
            elif isinstance(word, Encoded):
                self._encoded.append((at, word.address.index, word.address.offset, word.encode))
            elif isinstance(word, float):
                doubles[at] = word
            else:
                words[at] = address + 8 * word.first if isinstance(word, Record) else word

        makers = [adapter.maker(device, output) for output in program.outputs]
        if routine.drawn is not None:
            makers[routine.drawn] = functools.partial(adapter.next_seed, device)
        self._blocks: list[Callable[[], tuple[Tensor, int]]] = []
        if program.scratch_bytes or program.zeroed_bytes:
            for size, zeroed in ((program.scratch_bytes, False), (program.zeroed_bytes, True)):
                block = functools.partial(workspace.temporary, size, zeroed)
                if size and device is not CPU:  # from the tensors' library, which knows its graphs
                    block = adapter.maker(device, Allocation((size,), BYTE, zeroed))
                self._blocks.append(block if size else lambda: workspace.NOTHING)

        arrays, team = _Arrays(program, adapter), adapter.team()
        self._checks = [arrays.step(check) for check in program.checks]
        self._steps = [
            arrays.step(step) if isinstance(step, Call) else step.starter(words, team)
            for step in program.steps
        ]
        self.calls_python = any(isinstance(step, Call) for step in program.steps)
        self._arrays = arrays if self.calls_python or self._checks else None
        self._numbers = [routine.inputs[view.address.index] for view in program.numbers]
        # Outputs that are no results follow those, to stay alive as long as they do.
        slots = [*routine.results, *range(self._first_output, self._first_output + len(makers))]
        self._makers = [(slots.index(slot), x) for slot, x in enumerate(makers, self._first_output)]
        self._blank = [None] * max((len(routine.results), *(at + 1 for at, _ in self._makers)))
        self._written = [
            (at, routine.inputs[slot])
            for at, slot in enumerate(routine.results)
            if slot is not None and slot < self._first_output
        ]

    def run(self, values: list[Any], words: list[int]) -> list[Tensor]:
        """`words` are the given slots. If this raises, the frame is not to be used again."""
        if (arrays := self._arrays) is not None:
            tensors = arrays.tensors
            for slot, position in enumerate(self._routine.inputs):
                tensors[slot] = values[position]
            for check in self._checks:
                check()
        results = self._blank.copy()
        for at, make in self._makers:
            results[at], address = make()
            if arrays is not None:
                tensors[len(words)] = results[at]
            words.append(address)
        for position in self._numbers:
            words.append(int(values[position]))
        if self._blocks:
            scratch, zeros = self._blocks[0](), self._blocks[1]()
            words += scratch[1], zeros[1]
            if arrays is not None:
                tensors[SCRATCH], tensors[ZEROS] = scratch[0], zeros[0]
        if arrays is not None:
            arrays.words = words

        cells = self._cells
        for at, index, offset in self._slots:
            cells[at] = words[index] + offset
        for at, index, offset, encode in self._encoded:
            encoded = encode(words[index] + offset)
            cells[at : at + len(encoded)] = encoded
        for step in self._steps:
            step()

        if self._blocks and self._routine.program.device is CPU:
            workspace.temporaries.give_back(scratch)
        if arrays is not None:
            tensors.clear()
            arrays.found.clear()
        for at, position in self._written:
            results[at] = values[position]
        return results

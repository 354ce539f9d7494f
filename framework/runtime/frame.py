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
from framework.kernels.program import Allocation, Call, Encoded, Program, Record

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
        if any(isinstance(x, tuple | dict) or hasattr(x, "holds_tensors") for x in args):
            return lambda: function(*mapped(args, self))
        return lambda: function(*map(self, args))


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

        self._makers = [adapter.maker(device, output) for output in program.outputs]
        if routine.drawn is not None:
            self._makers[routine.drawn] = functools.partial(adapter.next_seed, device)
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
        self._arrays = arrays if self.calls_python or self._checks or program.numbers else None
        # Each result's place among the outputs, then None, then the call's values.
        self._picks = [
            len(program.outputs)
            if slot is None
            else slot - program.given_slots
            if slot >= program.given_slots
            else len(program.outputs) + 1 + routine.inputs[slot]
            for slot in routine.results
        ]

    def run(self, values: list[Any], words: list[int]) -> list[Tensor]:
        """`words` are the given slots. If this raises, the frame is not to be used again."""
        if (arrays := self._arrays) is not None:
            arrays.tensors.update(enumerate(map(values.__getitem__, self._routine.inputs)))
            for check in self._checks:
                check()
        made = []
        for make in self._makers:
            tensor, address = make()
            made.append(tensor)
            words.append(address)
        if arrays is not None:
            arrays.tensors.update(enumerate(made, self._first_output))
            words += [int(arrays(view)) for view in self._routine.program.numbers]
            arrays.words = words
        if self._blocks:
            scratch, zeros = self._blocks[0](), self._blocks[1]()
            words += scratch[1], zeros[1]
            if arrays is not None:
                arrays.tensors.update(enumerate((scratch[0], zeros[0]), -2))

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
            arrays.tensors.clear()
            arrays.found.clear()
        made += None, *values
        return [*map(made.__getitem__, self._picks)]

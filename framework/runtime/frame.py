"""Runs a program: checks, allocates, fills the slots, and takes the steps.

Loops over so few items would cost a small call a tenth of its time. So a frame's `run` is printed
as Python with none, such as:

    def run(values, words):
        slot0, slot1, = words
        tensor2, slot2 = make2()
        cells[16] = slot0 + 0
        ...
        step0()
        return [tensor2, None]
"""

import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from framework.base.addresses import aligned_bytes
from framework.base.devices import CPU
from framework.base.dtypes import BYTE, Tensor
from framework.base.view import Slot
from framework.kernels.cpu.host import workspace
from framework.kernels.cpu.host.chain_launch import chained
from framework.kernels.program import (
    KEPT,
    SCRATCH,
    ZEROS,
    Allocation,
    Call,
    Encoded,
    Preparation,
    Program,
    Record,
    Word,
)
from framework.runtime.python_steps import Arrays

if TYPE_CHECKING:
    from framework.runtime.adapter import Adapter, Maker


class Routine(NamedTuple):
    """A program, and how it meets a call's values."""

    program: Program
    inputs: tuple[int, ...]  # the positions of the values that take the first slots
    results: tuple[int | None, ...]  # the slot of each: an output's, or a written input's
    drawn: int | None  # the output that is a fresh random state
    about: Any  # what the caller needs besides the results


class Frame(NamedTuple):
    """A routine, loaded for one tensor library. It holds one run's words, so runs take turns."""

    # Takes the call's values and the given slots. If it raises, the frame is not to be used again.
    run: Callable[[list[Any], list[int]], list[Tensor]]
    calls_python: bool


def _name(slot: int) -> str:
    return {KEPT: "_kept", SCRATCH: "_scratch", ZEROS: "_zeros"}.get(slot, str(slot))


def _makers(routine: Routine, adapter: "Adapter") -> dict[int, "Maker"]:
    """What allocates the outputs and the blocks of temporaries, by slot."""
    program, device = routine.program, routine.program.device
    outputs = enumerate(program.outputs, program.given_slots)
    makers = {slot: adapter.maker(device, output) for slot, output in outputs}
    if routine.drawn is not None:
        makers[program.given_slots + routine.drawn] = functools.partial(adapter.next_seed, device)
    for slot, size in ((SCRATCH, program.scratch_bytes), (ZEROS, program.zeroed_bytes)):
        if size and device is CPU:
            makers[slot] = functools.partial(workspace.temporary, size, slot == ZEROS)
        elif size:  # from the tensors' library, which knows its graphs
            makers[slot] = adapter.maker(device, Allocation((size,), BYTE, slot == ZEROS))
    return makers


def _filling(words: dict[int, Word]) -> Iterator[str]:
    for at, word in words.items():
        if isinstance(word, Slot):
            yield f"cells[{at}] = slot{_name(word.index)} + {word.offset}"
        elif isinstance(word, Encoded):
            yield f"part = encode{at}(slot{_name(word.address.index)} + {word.address.offset})"
            yield f"cells[{at} : {at} + len(part)] = part"


def _lines(
    routine: Routine, made: list[int], words: dict[int, Word], calls_python: bool
) -> Iterator[str]:
    program, inputs, given = routine.program, routine.inputs, routine.program.given_slots
    steps = list(enumerate(program.steps))
    yield "".join(f"slot{slot}, " for slot in range(given)) + "= words"
    if needs_arrays := calls_python or program.checks or program.watched:
        yield from (f"tensors[{slot}] = values[{position}]" for slot, position in enumerate(inputs))
    if any(type(x) is Slot for check in program.checks for x in check.args):
        yield "arrays.words = words"
    yield from (f"check{number}()" for number in range(len(program.checks)))
    if program.watched:
        yield f"tensors[{KEPT}] = tensor_kept"
        seen = ", ".join(f"values[{inputs[slot]}].tobytes()" for slot in program.watched)
        yield f"if (seen := [{seen}]) != prepared:"
        yield from (f"    step{n}()" for n, step in steps if type(step) is Preparation)
        yield "    prepared[:] = seen"
    for slot in made:
        yield "tensor{0}, slot{0} = make{0}()".format(_name(slot))
        if calls_python:
            yield f"tensors[{slot}] = tensor{_name(slot)}"
    first_number = given + len(program.outputs)
    for slot, view in enumerate(program.numbers, first_number):
        yield f"slot{slot} = int(values[{inputs[view.address.index]}])"
    if calls_python:
        slots = range(first_number + len(program.numbers))
        yield f"arrays.words = [{', '.join(f'slot{slot}' for slot in slots)}]"
    yield from _filling(words)
    yield from (f"step{n}()" for n, step in steps if type(step) is not Preparation)
    if SCRATCH in made and program.device is CPU:
        yield "temporaries.give_back((tensor_scratch, slot_scratch))"
    if needs_arrays:
        yield "arrays.forget()"
    results = (
        "None" if slot is None else f"tensor{slot}" if slot >= given else f"values[{inputs[slot]}]"
        for slot in routine.results
    )
    yield f"return [{', '.join(results)}]"


@functools.lru_cache(maxsize=256)
def _compiled(body: str) -> CodeType:
    return compile(f"def run(values, words):\n    {body}", "<frame>", "exec")


def _with_constants(count: int, words: dict[int, Word]) -> np.ndarray:
    memory, address = aligned_bytes(8 * max(count, 1), zeroed=True)
    cells, doubles = memory.data.cast("q"), memory.data.cast("d")
    for at, word in words.items():
        if isinstance(word, Record):
            cells[at] = address + 8 * word.first
        elif isinstance(word, float):
            doubles[at] = word
        elif not isinstance(word, (Slot, Encoded)):
            cells[at] = word
    return memory.view(np.int64)


def load(routine: Routine, adapter: "Adapter") -> Frame:
    program = routine.program._replace(steps=tuple(chained(routine.program.steps)))
    routine = routine._replace(program=program)
    makers, team = _makers(routine, adapter), adapter.team()
    nonzero = {at: word for at, word in enumerate(program.words) if word}
    words, arrays = _with_constants(len(program.words), nonzero), Arrays(program, adapter.to_array)
    names: dict[str, Any] = {
        "__name__": __name__,
        "cells": words.data,
        "arrays": arrays,
        "tensors": arrays.tensors,
        "temporaries": workspace.temporaries,
        **{f"make{_name(slot)}": make for slot, make in makers.items()},
        **{f"check{number}": arrays.check(check) for number, check in enumerate(program.checks)},
        **{f"encode{at}": x.encode for at, x in nonzero.items() if type(x) is Encoded},
    }
    if program.watched:
        names["tensor_kept"], names["slot_kept"] = aligned_bytes(program.kept_bytes, zeroed=True)
        names["prepared"] = []
    for number, step in enumerate(program.steps):
        names[f"step{number}"] = (
            arrays.step(step) if isinstance(step, Call) else step.starter(words, team)
        )
    calls_python = any(type(step) is Call for step in program.steps)
    exec(_compiled("\n    ".join(_lines(routine, [*makers], nonzero, calls_python))), names)
    return Frame(names.pop("run"), calls_python)

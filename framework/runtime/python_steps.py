"""A program's steps in Python, which get arrays where the program has views."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.base.dtypes import Tensor
from framework.base.view import Memory, Slot, View
from framework.kernels.program import MOST_REMEMBERED, Call, Program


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


class Arrays:
    """The arrays behind a program's views, during one run."""

    __slots__ = ("_program", "_to_array", "found", "tensors", "words")

    def __init__(self, program: Program, to_array: Callable[[Tensor], Tensor]) -> None:
        self._program, self._to_array = program, to_array
        self.tensors: dict[int, Tensor] = {}  # by slot
        self.found: dict[Memory, Tensor] = {}
        self.words: Sequence[int] = ()

    def _whole(self, memory: Memory) -> Tensor:
        start, temporary = memory.start, self._program.temporaries.get(memory)
        if temporary is not None and (start is None or not temporary.nbytes):
            return memory.device.xp.zeros(temporary.shape, temporary.dtype)
        assert start is not None
        if type(array := self.tensors[start.index]) is not np.ndarray:
            array = self._to_array(array)
        if temporary is None:
            return array
        if type(array) is np.ndarray:
            return np.ndarray(temporary.shape, temporary.dtype, array, start.offset)
        part = array[start.offset : start.offset + temporary.nbytes]
        return part.view(temporary.dtype).reshape(temporary.shape)

    def __call__(self, value: Any) -> Any:
        if type(value) is View:
            if (whole := self.found.get(value.memory)) is None:
                whole = self.found[value.memory] = self._whole(value.memory)
            return value.within(whole) if value.path else whole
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

    def check(self, call: Call) -> Callable[[], None]:
        """A model's layers share their indices, so values that passed last time are not checked."""
        views, run = [x for x in call.args if type(x) is View], self.step(call)
        if not views or sum(view.size for view in views) > 2 * MOST_REMEMBERED:
            return run
        slots, passed = [x for x in call.args if type(x) is Slot], list[Any]()

        def run_if_new() -> None:
            values = [self(view).tobytes() for view in views]
            if slots:
                values += map(self, slots)
            if values != passed:
                run()
                passed[:] = values

        return run_if_new

    def forget(self) -> None:
        self.tensors.clear()
        self.found.clear()

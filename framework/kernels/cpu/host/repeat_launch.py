"""Builds a model's layers once. A layer like an earlier one reuses its launches and their records.

Only their inputs' addresses differ, and one small launch rewrites those. Otherwise each new prompt
length would take longer to build than a short prompt takes to run.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from framework.base.view import Slot, View
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.host.records import RebindJob
from framework.kernels.program import Builder, Record, Stretch

_MOST_KNOWN = 4  # a layer has two kinds of block; with many unlike ones, comparing stays linear


def _layout(view: View) -> tuple[Any, ...]:
    return view.shape, view.strides, view.dtype, view.offset, view.growing


def _is_alike(earlier: Any, later: Any, moves: dict[int, int]) -> bool:
    """Whether two trees of tuples differ only in their inputs, whose slots go into `moves`."""
    if earlier is later:
        return True
    if type(earlier) is not type(later):
        return False
    if isinstance(earlier, View) and earlier.memory is not later.memory:
        if not (earlier.memory.is_input and later.memory.is_input):
            return False
        moves[earlier.address.index] = later.address.index
        return _layout(earlier) == _layout(later)
    if isinstance(earlier, tuple) and len(earlier) == len(later):
        return all(_is_alike(x, y, moves) for x, y in zip(earlier, later, strict=True))
    return earlier == later


class Repeater:
    def __init__(self, program: Builder) -> None:
        self._program = program
        self._known: deque[tuple[Any, Stretch]] = deque(maxlen=_MOST_KNOWN)

    def __call__(self, operands: Any, add: Callable[[], None]) -> None:
        """`add` builds from `operands` alone. Each input is shared by all calls, or by none."""
        for earlier, stretch in self._known:
            if _is_alike(earlier, operands, moves := dict[int, int]()):
                self._repeat(stretch, moves)
                return
        if (added := self._program.stretch(add)) is not None:
            self._known.appendleft((operands, added))

    def _repeat(self, stretch: Stretch, moves: dict[int, int]) -> None:
        program = self._program
        moved = {at: slot for at, slot in stretch.slots.items() if slot.index in moves}
        places = program.record([Record(at, 1) for at in moved])
        addresses = program.record([Slot(moves[x.index], x.offset) for x in moved.values()])
        job = RebindJob(places, addresses, len(moved))
        launch_kernel(program, "host.chain:rebind", Build(), job, tasks=1, work=0)
        for launch in stretch.launches:
            program.launch(launch)

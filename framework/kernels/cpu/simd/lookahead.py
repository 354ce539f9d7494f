"""Cache lines that the wide products will soon need. They fetch them as they go.

Users' rows lie too far apart for the processor's own prefetcher, and short sequences would
otherwise spend a quarter of their time waiting for them.
"""

from collections.abc import Callable

from numba.core import cgutils

from framework.base.addresses import CACHE_LINE
from framework.kernels.cpu.host.records import LOOKAHEAD_LINES, Ints
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import I64, Builder, Value, inline, native
from framework.kernels.cpu.simd.memory import address_of, load, prefetch, store
from framework.kernels.cpu.simd.vectors import maximum

# `ahead` is a stack. Cell 0 says which cell is its top, and the bottom is a line that is at hand.
_BOTTOM = 1
_STEPS_PER_LINE = build.INSTRUCTIONS.steps_per_prefetch


@inline
def forget(ahead: Ints) -> None:
    ahead[0], ahead[_BOTTOM] = _BOTTOM, address_of(ahead)


@native
def expect(ahead: Ints, rows: Ints, count: int, first: int, size: int) -> None:
    """Bytes `first` to `first + size` of each row, for as many rows as there is room."""
    top, span = ahead[0], size + (rows[0] + first) % CACHE_LINE
    for n in range(0, count, build.LANES):
        starts, listed = load(rows + n) + first, min(build.LANES, count - n)
        for shift in range(0, span, CACHE_LINE):
            if top + build.LANES < LOOKAHEAD_LINES:
                store(ahead + (top + 1), starts + shift)
                top += listed
    ahead[0] = top


def fetcher(builder: Builder, ahead: Value, steps: Value) -> Callable[[Value], None]:
    """Take a register tile's share of lines off the stack. Gives what each of its steps calls."""
    top = builder.load(ahead)
    share = builder.udiv(steps, I64(_STEPS_PER_LINE))
    left = maximum.source(builder, builder.sub(top, share), I64(_BOTTOM))
    builder.store(left, ahead)

    def fetch(number: Value) -> None:
        cell = maximum.source(builder, builder.sub(top, number), I64(_BOTTOM))
        prefetch.source(builder, builder.load(builder.gep(ahead, [cell])))

    if _STEPS_PER_LINE == 1:
        return fetch
    # Narrower vectors make steps too short to spare the instructions, so their lines go at once.
    with cgutils.for_range(builder, builder.sub(top, left)) as loop:
        fetch(loop.index)
    return lambda step: None

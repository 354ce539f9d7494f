"""Cache lines that the wide products will soon need. Each of their steps fetches one.

Users' rows lie too far apart for the processor's own prefetcher, and short sequences would
otherwise spend a quarter of their time waiting for them.
"""

from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.language import I64, Builder, Value, inline, native
from framework.kernels.cpu.native.memory import address_of, load, prefetch, store
from framework.kernels.cpu.native.simd import maximum
from framework.kernels.cpu.records import LOOKAHEAD_LINES, Ints
from framework.kernels.host import CACHE_LINE

# `ahead` is a stack. Cell 0 says which cell is its top, and the bottom is a line that is at hand.
_BOTTOM = 1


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


def pop(builder: Builder, ahead: Value, steps: Value) -> Value:
    """Take a line for each step off the stack, and give where its top was."""
    top = builder.load(ahead)
    builder.store(maximum.source(builder, builder.sub(top, steps), I64(_BOTTOM)), ahead)
    return top


def fetch(builder: Builder, ahead: Value, top: Value, step: Value) -> None:
    cell = maximum.source(builder, builder.sub(top, step), I64(_BOTTOM))
    prefetch.source(builder, builder.load(builder.gep(ahead, [cell])))

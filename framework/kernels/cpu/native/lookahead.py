"""Cache lines that the wide products will soon need. Each of their steps fetches one.

Users' rows lie too far apart for the processor's own prefetcher, and short sequences would
otherwise spend a quarter of their time waiting for them.
"""

from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.language import I64, Builder, Value, inline, native
from framework.kernels.cpu.native.memory import address_of, prefetch, store
from framework.kernels.cpu.native.simd import lane_numbers, maximum
from framework.kernels.cpu.records import CACHE_LINE, LOOKAHEAD_LINES, Ints

# `ahead` is a stack. Cell 0 says which cell is its top, and the bottom is a line that is at hand.
_BOTTOM = 1


@inline
def forget(ahead: Ints) -> None:
    ahead[0], ahead[_BOTTOM] = _BOTTOM, address_of(ahead)


@native
def expect(ahead: Ints, rows: Ints, count: int, size: int) -> None:
    """Dense rows of `size` elements, as many as there is room for. The last comes first."""
    top = ahead[0]
    for n in range(count):
        start = rows[n] & -CACHE_LINE
        lines = (rows[n] - start + size * build.STORED_BYTES + CACHE_LINE - 1) >> 6
        if top + lines + build.LANES >= LOOKAHEAD_LINES:
            break
        for line in range(0, lines, build.LANES):
            store(ahead + (top + 1 + line), (lane_numbers() + line) * CACHE_LINE + start)
        top += lines
    ahead[0] = top


def pop(builder: Builder, ahead: Value, steps: Value) -> Value:
    """Take a line for each step off the stack, and give where its top was."""
    top = builder.load(ahead)
    builder.store(maximum.source(builder, builder.sub(top, steps), I64(_BOTTOM)), ahead)
    return top


def fetch(builder: Builder, ahead: Value, top: Value, step: Value) -> None:
    cell = maximum.source(builder, builder.sub(top, step), I64(_BOTTOM))
    prefetch.source(builder, builder.load(builder.gep(ahead, [cell])))

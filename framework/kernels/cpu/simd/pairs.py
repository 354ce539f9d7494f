"""bfloat16 products on a dot-product instruction, which takes two factors in each word.

Words travel in the real vector type. Where `build.PAIRED` is off, none of this is reached.
"""

from collections.abc import Sequence

from llvmlite import ir

from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import F32, I16, Builder, Value, primitive
from framework.kernels.cpu.simd.vectors import shuffle, vector_of

dot_pairs = FAMILY.dot_pairs


def _words_of(builder: Builder, x: Value, y: Value, order: Sequence[int]) -> Value:
    """A vector of words, from the half-words of two vectors."""
    x, y = (builder.bitcast(z, ir.VectorType(I16, 2 * build.LANES)) for z in (x, y))
    return builder.bitcast(shuffle(builder, x, y, order), vector_of(F32))


@primitive
def pair_neighbours(builder: Builder, x: Value, y: Value) -> Value:
    """Words of consecutive lanes: (x0, x1), (x2, x3), ..., then y's."""
    return builder.bitcast(FAMILY.bfloats(builder, x, y), x.type) if build.PAIRED else x


@primitive
def pair_across(builder: Builder, x: Value, y: Value) -> Value:
    """Words (x0, y0), (x1, y1), ..."""
    if not build.PAIRED:
        return x
    lanes, halves = build.LANES, FAMILY.bfloats(builder, x, y)
    order = [lane + half for lane in range(lanes) for half in (0, lanes)]
    return _words_of(builder, halves, halves, order)


def interleaved(builder: Builder, even: Value, odd: Value) -> list[Value]:
    """From two vectors of bfloat16, two of words: (even0, odd0), (even1, odd1), ..."""
    lanes = build.LANES
    orders = (
        [first + lane + side for lane in range(lanes) for side in (0, 2 * lanes)]
        for first in (0, lanes)
    )
    return [_words_of(builder, even, odd, order) for order in orders]


def exact_neighbours(builder: Builder, x: Value, y: Value) -> Value:
    """`pair_neighbours` for reals that need no rounding, so their upper halves serve."""
    return _words_of(builder, x, y, range(1, 4 * build.LANES, 2))


def exact_across(builder: Builder, x: Value, y: Value) -> Value:
    """Likewise `pair_across`."""
    count = 2 * build.LANES
    return _words_of(builder, x, y, [n + side for n in range(1, count, 2) for side in (0, count)])

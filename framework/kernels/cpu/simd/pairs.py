"""bfloat16 products on a dot-product instruction, which takes two factors in each word.

Words travel in the real vector type. Where `build.PAIRED` is off, none of this is reached.
"""

from llvmlite import ir

from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import F32, I16, Builder, Value, primitive
from framework.kernels.cpu.simd.vectors import shuffle, vector_of

dot_pairs = FAMILY.dot_pairs


@primitive
def pair_neighbours(builder: Builder, x: Value, y: Value) -> Value:
    """Words of consecutive lanes: (x0, x1), (x2, x3), ..., then y's."""
    return builder.bitcast(FAMILY.bfloats(builder, x, y), x.type) if build.PAIRED else x


@primitive
def pair_across(builder: Builder, x: Value, y: Value) -> Value:
    """Words (x0, y0), (x1, y1), ..."""
    if not build.PAIRED:
        return x
    lanes = build.LANES
    halves = builder.bitcast(FAMILY.bfloats(builder, x, y), ir.VectorType(I16, 2 * lanes))
    order = [lane + half for lane in range(lanes) for half in (0, lanes)]
    return builder.bitcast(shuffle(builder, halves, halves, order), x.type)


def interleaved(builder: Builder, even: Value, odd: Value) -> list[Value]:
    """From two vectors of bfloat16, two of words: (even0, odd0), (even1, odd1), ..."""
    lanes, found = build.LANES, []
    for first in (0, lanes):
        order = [first + lane + side for lane in range(lanes) for side in (0, 2 * lanes)]
        found.append(builder.bitcast(shuffle(builder, even, odd, order), vector_of(F32)))
    return found

"""bfloat16 products on a dot-product instruction, which takes two factors in each word.

Words travel in the real vector type. Where `build.PAIRED` is off, none of this is reached.
"""

from llvmlite import ir

from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import I16, Builder, Value, primitive
from framework.kernels.cpu.simd.vectors import shuffle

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

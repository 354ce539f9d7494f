"""bfloat16 products on AVX-512's dot-product instruction, which takes two factors in each word.

Words travel in the real vector type. Where `build.PAIRED` is off, none of this is reached.
"""

from llvmlite import ir

from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import Builder, Value, call, primitive
from framework.kernels.cpu.simd.vectors import shuffle


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_BFloat(), 32)


def dot_pairs(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    a, b = builder.bitcast(a, _HALVES), builder.bitcast(b, _HALVES)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, a, b)


def _rounded(builder: Builder, x: Value, y: Value) -> Value:
    return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, y, x)


@primitive
def pair_neighbours(builder: Builder, x: Value, y: Value) -> Value:
    """Words of consecutive lanes: (x0, x1), (x2, x3), ..., then y's."""
    return builder.bitcast(_rounded(builder, x, y), x.type) if build.PAIRED else x


@primitive
def pair_across(builder: Builder, x: Value, y: Value) -> Value:
    """Words (x0, y0), (x1, y1), ..."""
    if not build.PAIRED:
        return x
    halves = builder.bitcast(_rounded(builder, x, y), ir.VectorType(ir.IntType(16), 32))
    order = [lane + half for lane in range(16) for half in (0, 16)]
    return builder.bitcast(shuffle(builder, halves, halves, order), x.type)

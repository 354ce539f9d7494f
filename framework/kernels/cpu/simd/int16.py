"""Reals rounded to int16, two in each word. Words travel in the real vector type."""

import math

from llvmlite import ir

from framework.kernels.cpu.host.records import Vec
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import I16, Builder, Value, call, inline, primitive
from framework.kernels.cpu.simd.vectors import bits_of, fma, real, shuffle, suffix, where

# In a sum with this, a real is rounded to an integer, which then lies in the low bits.
_ROUNDER = 1.5 * 2**23
SHRINK_BITS = 26


def _halves(builder: Builder, x: Value) -> Value:
    return builder.bitcast(x, ir.VectorType(I16, 2 * build.LANES))


@inline
def counted(x: Vec, inverse_step: Vec) -> Vec:
    """`x` in whole steps, in the form that the pairings take."""
    return fma(x, inverse_step, _ROUNDER)


@inline
def nearest(x: Vec, step: float, inverse_step: float) -> Vec:
    """The value that `counted` stands for. A row with no finite step is never rounded."""
    return where(step < math.inf, (counted(x, real(inverse_step)) - _ROUNDER) * step, x)


@primitive
def pair_neighbours(builder: Builder, x: Value, y: Value) -> Value:
    """Words of consecutive lanes: (x0, x1), (x2, x3), ..., then y's."""
    order = range(0, 4 * build.LANES, 2)
    return builder.bitcast(
        shuffle(builder, _halves(builder, x), _halves(builder, y), order), x.type
    )


@primitive
def pair_across(builder: Builder, x: Value, y: Value) -> Value:
    """Words (x0, y0), (x1, y1), ..."""
    lanes, halves = range(0, 2 * build.LANES, 2), _halves(builder, x)
    shifts = build.INSTRUCTIONS.vector_bytes < 64  # only AVX-512 shuffles halves in one go
    if shifts:
        bits = bits_of.source(builder, y)
        y = builder.shl(bits, bits.type([16] * build.LANES))
    second = 2 * build.LANES + shifts
    order = [half for lane in lanes for half in (lane, second + lane)]
    return builder.bitcast(shuffle(builder, halves, _halves(builder, y), order), x.type)


def shrunk(builder: Builder, x: Value) -> Value:
    """Whole numbers over `2**SHRINK_BITS`. Lowering the exponent leaves the multipliers free."""
    halves = _halves(builder, x)
    exponents = halves.type([0, SHRINK_BITS << 7] * build.LANES)
    name = f"llvm.usub.sat.{suffix(halves.type)}"  # so that zero stays zero
    return builder.bitcast(call(builder, name, halves.type, halves, exponents), x.type)

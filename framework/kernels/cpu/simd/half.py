"""Vectors of float16 bits to float32, and back.

On an x86 without F16C, LLVM would call helpers that no library in the process supplies. There the
conversions are spelled out, in a way that never makes a subnormal float32, as those are flushed.
"""

from llvmlite import ir

from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import F32, I16, I32, Builder, Value
from framework.kernels.cpu.simd.vectors import spread, vector_of

_DROPPED = 13  # bits of the fraction that float32 has beyond float16's
_REBIAS = (127 - 15) << 23
_SIGN, _LEAST_NORMAL, _INFINITY, _NAN = 0x8000, 0x0400, 0x7C00, 0x7E00
_SINGLE_INFINITY = 0x7F800000
_SUBNORMAL_STEP = 2.0**-24  # which is also the spacing of float32 just above 0.5


def to_single(builder: Builder, raw: Value) -> Value:
    if build.INSTRUCTIONS.converts_float16:
        return builder.fpext(builder.bitcast(raw, vector_of(ir.HalfType())), vector_of(F32))

    def each(number: int) -> Value:
        return spread(builder, I32(number))

    bits = builder.zext(raw, vector_of(I32))
    size = builder.and_(bits, each(_SIGN - 1))
    normal = builder.add(builder.shl(size, each(_DROPPED)), each(_REBIAS))
    steps = builder.fmul(
        builder.sitofp(size, vector_of(F32)), spread(builder, F32(_SUBNORMAL_STEP))
    )
    is_subnormal = builder.icmp_signed("<", size, each(_LEAST_NORMAL))
    finite = builder.select(is_subnormal, builder.bitcast(steps, bits.type), normal)
    is_finite = builder.icmp_signed("<", size, each(_INFINITY))
    wide = builder.select(is_finite, finite, builder.or_(normal, each(_SINGLE_INFINITY)))
    sign = builder.shl(builder.and_(bits, each(_SIGN)), each(16))
    return builder.bitcast(builder.or_(wide, sign), vector_of(F32))


def from_single(builder: Builder, x: Value) -> Value:
    """Rounded to nearest even."""
    if build.INSTRUCTIONS.converts_float16:
        return builder.bitcast(builder.fptrunc(x, vector_of(ir.HalfType())), vector_of(I16))

    def each(number: int) -> Value:
        return spread(builder, I32(number))

    bits = builder.bitcast(x, vector_of(I32))
    size = builder.and_(bits, each(2**31 - 1))
    odd = builder.and_(builder.lshr(size, each(_DROPPED)), each(1))
    rounded = builder.add(builder.add(size, odd), each(2 ** (_DROPPED - 1) - 1 - _REBIAS))
    normal = builder.lshr(rounded, each(_DROPPED))
    is_finite = builder.icmp_signed("<", normal, each(_INFINITY))
    normal = builder.select(is_finite, normal, each(_INFINITY))
    # Adding 0.5 rounds to a whole number of steps, and leaves that number in the low bits.
    shifted = builder.fadd(builder.bitcast(size, x.type), spread(builder, F32(0.5)))
    steps = builder.and_(builder.bitcast(shifted, bits.type), each(_SIGN - 1))
    is_subnormal = builder.icmp_signed("<", size, each(_REBIAS + (_LEAST_NORMAL << _DROPPED)))
    half = builder.select(is_subnormal, steps, normal)
    half = builder.select(builder.icmp_signed(">", size, each(_SINGLE_INFINITY)), each(_NAN), half)
    sign = builder.and_(builder.lshr(bits, each(16)), each(_SIGN))
    return builder.trunc(builder.or_(half, sign), vector_of(I16))

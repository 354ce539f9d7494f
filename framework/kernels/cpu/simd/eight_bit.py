"""Vectors of a cache's 8-bit elements, as float32. Every one converts exactly."""

from framework.kernels.cpu.host.records import FLOAT8, OFFSET_BYTE
from framework.kernels.cpu.simd import half
from framework.kernels.cpu.simd.language import F32, I8, I16, Builder, Value
from framework.kernels.cpu.simd.vectors import spread, vector_of


def _from_float8(builder: Builder, raw: Value) -> Value:
    """e4m3's fields, put in a float16's places, read as its value over 256."""

    def each(number: int) -> Value:
        return spread(builder, I16(number))

    bits = builder.shl(builder.sext(raw, vector_of(I16)), each(7))
    # The exponent's top bit now copies the sign. It must be set for NaN alone, whose fields are
    # all ones, and so carry into it.
    carry = builder.and_(builder.add(bits, each(0x80)), each(0x4000))
    return builder.fmul(
        half.to_single(builder, builder.xor(bits, carry)), spread(builder, F32(256))
    )


def to_single(builder: Builder, raw: Value, kind: int) -> Value:
    if kind == FLOAT8:
        return _from_float8(builder, raw)
    if kind == OFFSET_BYTE:
        raw = builder.xor(raw, spread(builder, I8(-128)))
    return builder.sitofp(raw, vector_of(F32))

"""Reals to a cache's narrow dtypes, rounded once to nearest even. The caller has clamped them."""

from collections.abc import Callable

from framework.kernels.cpu.host.records import BFLOAT, FLOAT8, HALF, OFFSET_BYTE, SIGNED_BYTE, Vec
from framework.kernels.cpu.simd.language import F32, I8, I32, Builder, Value, inline, primitive
from framework.kernels.cpu.simd.memory import narrow, put, store_first
from framework.kernels.cpu.simd.vectors import absolute, convert, element_of, spread, vector_of

_DROPPED = 20  # bits of the fraction that float32 has beyond float8's
_REBIAS = (127 - 7) << 23
_LEAST_NORMAL, _NAN, _SIGN = 0x08, 0x7F, 0x80
_SINGLE_INFINITY = 0x7F800000
# Adding one of these rounds to a whole number of steps, and leaves that number in the low bits.
_FOR_INTEGERS, _FOR_SUBNORMALS = 1.5 * 2.0**23, 2.0**14


def _single(builder: Builder, x: Value) -> Value:
    """A float64 is rounded to odd, so that rounding it again gives what one rounding would."""
    if element_of(x) == F32:
        return x
    near = convert(builder, x, F32)
    back, size = (absolute.source(builder, y) for y in (builder.fpext(near, x.type), x))
    overshot, inexact = (
        builder.zext(builder.fcmp_ordered(sign, back, size), vector_of(I32)) for sign in (">", "!=")
    )
    bits = builder.sub(builder.bitcast(near, vector_of(I32)), overshot)
    return builder.bitcast(builder.or_(bits, inexact), near.type)


def _steps(builder: Builder, x: Value, shift: float) -> Value:
    return builder.bitcast(builder.fadd(x, spread(builder, F32(shift))), vector_of(I32))


def _to_int8(builder: Builder, x: Value) -> Value:
    """NaN gives 0."""
    x = builder.select(builder.fcmp_unordered("uno", x, x), x.type(None), x)
    return builder.trunc(_steps(builder, x, _FOR_INTEGERS), vector_of(I8))


def _to_offset_byte(builder: Builder, x: Value) -> Value:
    return builder.xor(_to_int8(builder, x), spread(builder, I8(-128)))


def _to_float8(builder: Builder, x: Value) -> Value:
    """An infinity gives NaN."""

    def each(number: int) -> Value:
        return spread(builder, I32(number))

    bits = builder.bitcast(x, vector_of(I32))
    size = builder.and_(bits, each(2**31 - 1))
    odd = builder.and_(builder.lshr(size, each(_DROPPED)), each(1))
    rounded = builder.add(builder.add(size, odd), each(2 ** (_DROPPED - 1) - 1 - _REBIAS))
    is_subnormal = builder.icmp_signed("<", size, each(_REBIAS + (_LEAST_NORMAL << _DROPPED)))
    steps = _steps(builder, builder.bitcast(size, x.type), _FOR_SUBNORMALS)
    code = builder.select(is_subnormal, steps, builder.lshr(rounded, each(_DROPPED)))
    code = builder.or_(code, builder.and_(builder.lshr(bits, each(24)), each(_SIGN)))
    is_finite = builder.icmp_signed("<", size, each(_SINGLE_INFINITY))
    return builder.trunc(builder.select(is_finite, code, each(_NAN)), vector_of(I8))


def _putter(encode: Callable[[Builder, Value], Value]) -> Callable[..., None]:
    def emit(builder: Builder, address: Value, x: Value, count: Value) -> None:
        store_first(builder, address, encode(builder, _single(builder, x)), count)

    return primitive(emit)


_put_int8, _put_offset_byte, _put_float8 = map(_putter, (_to_int8, _to_offset_byte, _to_float8))
_put_f16 = _putter(lambda builder, x: narrow(builder, x, HALF))
_put_bf16 = _putter(lambda builder, x: narrow(builder, x, BFLOAT))


@inline
def put_cached(kind: int, address: int, x: Vec, count: int) -> None:
    """`put` for a narrow dtype, or else the build's own."""
    if kind == SIGNED_BYTE:
        _put_int8(address, x, count)
    elif kind == OFFSET_BYTE:
        _put_offset_byte(address, x, count)
    elif kind == FLOAT8:
        _put_float8(address, x, count)
    elif kind == HALF:
        _put_f16(address, x, count)
    elif kind == BFLOAT:
        _put_bf16(address, x, count)
    else:
        put(address, x, count)

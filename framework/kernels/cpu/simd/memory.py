"""Pointers, vector loads and stores, and users' rows in any dtype and with any stride.

Scratch memory is reached by typed pointers, which count in elements. A user's tensor is reached by
integer addresses, which count in bytes and need no alignment.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from framework.kernels.cpu.host.records import (
    BFLOAT,
    BOOLEAN,
    DOUBLE,
    FLOAT8,
    HALF,
    INTEGER,
    OFFSET_BYTE,
    SIGNED_BYTE,
    SINGLE,
    Array,
    Vec,
)
from framework.kernels.cpu.simd import build, eight_bit, half
from framework.kernels.cpu.simd.language import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Value,
    call,
    extend,
    inline,
    native,
    primitive,
    real_type,
)
from framework.kernels.cpu.simd.vectors import convert, shuffle, spread, suffix, vector_of

_EIGHT_BIT = (SIGNED_BYTE, OFFSET_BYTE, FLOAT8)
_STORED_AS = {HALF: I16, BFLOAT: I16, SINGLE: F32, DOUBLE: F64, BOOLEAN: I8, INTEGER: I32}
_STORED_AS |= dict.fromkeys(_EIGHT_BIT, I8)

for _add in (operator.add, operator.iadd):
    extend(_add, lambda builder, p, n: builder.gep(p, [n]), (types.CPointer, types.Integer))
reals_at = primitive(lambda builder, address: builder.inttoptr(address, real_type().as_pointer()))
doubles_at = primitive(lambda builder, address: builder.inttoptr(address, F64.as_pointer()))
ints_at = primitive(lambda builder, address: builder.inttoptr(address, I64.as_pointer()))
int32s_at = primitive(lambda builder, address: builder.inttoptr(address, I32.as_pointer()))
address_of = primitive(lambda builder, pointer: builder.ptrtoint(pointer, I64))


def load_vector(builder: Builder, pointer: Value) -> Value:
    vector = vector_of(pointer.type.pointee)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def store_vector(builder: Builder, pointer: Value, x: Value) -> None:
    builder.store(x, builder.bitcast(pointer, x.type.as_pointer()), align=1)


load = primitive(load_vector)


@primitive
def store(builder: Builder, pointer: Value, x: Value) -> None:
    store_vector(builder, pointer, spread(builder, convert(builder, x, pointer.type.pointee)))


def _prefetcher(locality: int) -> Any:
    def emit(builder: Builder, address: Value) -> None:
        pointer = builder.inttoptr(address, I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))

    return primitive(emit)


# They ask for a line in the second-level cache, and in the first. Any address is safe.
prefetch, prefetch_near = _prefetcher(2), _prefetcher(3)


@primitive
def atomic_add(builder: Builder, pointer: Value, amount: Value) -> Value:
    """Add, and return the old value."""
    return builder.atomic_rmw("add", pointer, amount, "seq_cst")


def _constant(kind: ir.Type, value: float) -> Value:
    return vector_of(kind)([value] * build.LANES)


def widen(builder: Builder, raw: Value, kind: int) -> Value:
    """Stored elements as reals. A bool reads as the mask it stands for: 0 or -inf."""
    real = real_type()
    if kind == BOOLEAN:
        keep = builder.icmp_unsigned("!=", raw, raw.type(None))
        return builder.select(keep, _constant(real, 0.0), _constant(real, -np.inf))
    if kind == HALF:
        raw = half.to_single(builder, raw)
    elif kind == BFLOAT:
        bits = builder.shl(builder.zext(raw, vector_of(I32)), _constant(I32, 16))
        raw = builder.bitcast(bits, vector_of(F32))
    elif kind in _EIGHT_BIT:
        raw = eight_bit.to_single(builder, raw, kind)
    elif kind == DOUBLE and real == F32:  # a finite mask value must stay finite
        size = call(builder, f"llvm.fabs.{suffix(raw.type)}", raw.type, raw)
        largest = _constant(F64, float(np.finfo(np.float32).max))
        overflows = builder.and_(
            builder.fcmp_ordered(">", size, largest),
            builder.fcmp_ordered("<", size, _constant(F64, np.inf)),
        )
        limit = call(builder, f"llvm.copysign.{suffix(raw.type)}", raw.type, largest, raw)
        raw = builder.select(overflows, limit, raw)
    return convert(builder, raw, real)


def narrow(builder: Builder, x: Value, kind: int) -> Value:
    """Reals as stored elements, rounded to nearest even."""
    if kind == HALF:
        return half.from_single(builder, convert(builder, x, F32))
    if kind == BFLOAT:
        x = convert(builder, x, F32)
        bits, sixteen = builder.bitcast(x, vector_of(I32)), _constant(I32, 16)
        odd = builder.and_(builder.lshr(bits, sixteen), _constant(I32, 1))
        rounded = builder.add(bits, builder.add(odd, _constant(I32, 0x7FFF)))
        is_nan = builder.fcmp_unordered("uno", x, x)
        rounded = builder.select(is_nan, _constant(I32, 0x7FC00000), rounded)
        return builder.trunc(builder.lshr(rounded, sixteen), vector_of(I16))
    return convert(builder, x, _STORED_AS[kind])


def _first_lanes(builder: Builder, count: Value, lanes: int) -> Value:
    numbers = ir.VectorType(I32, lanes)([*range(lanes)])
    counts = spread(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", numbers, shuffle(builder, counts, counts, [0] * lanes))


def _typed(builder: Builder, address: Value, kind: int) -> Value:
    return builder.inttoptr(address, _STORED_AS[kind].as_pointer())


def load_stored(
    builder: Builder, address: Value, kind: int, lanes: int, count: Value | None = None
) -> Value:
    """Dense elements, as they are stored. Those from `count` on are zero, and are not touched."""
    vector = ir.VectorType(_STORED_AS[kind], lanes)
    pointer = builder.inttoptr(address, vector.as_pointer())
    if count is None:
        return builder.load(pointer, align=1)
    name, mask = f"llvm.masked.load.{suffix(vector)}.p0", _first_lanes(builder, count, lanes)
    return call(builder, name, vector, pointer, I32(1), mask, vector(None))


def read_in_place(builder: Builder, address: Value, count: Value | None = None) -> Value:
    """A vector of a dense row. It stops after `count` elements only if `build.MASKS_LOADS`."""
    raw = load_stored(
        builder, address, build.KIND, build.LANES, count if build.MASKS_LOADS else None
    )
    return widen(builder, raw, build.KIND)


def _gathered(builder: Builder, kind: int, address: Value, stride: Value, count: Value) -> Value:
    vector = vector_of(_STORED_AS[kind])
    raw, element_bytes = (
        cgutils.alloca_once(builder, vector),
        cgutils.sizeof(builder, vector.element.as_pointer()),
    )
    is_dense = builder.icmp_signed("==", stride, element_bytes)
    is_whole = builder.icmp_signed(">=", count, I64(build.LANES))
    with builder.if_else(builder.and_(is_dense, is_whole), likely=True) as (whole, other):
        with whole:
            builder.store(load_stored(builder, address, kind, build.LANES), raw)
        with other, builder.if_else(is_dense) as (tail, strided):
            with tail:
                builder.store(load_stored(builder, address, kind, build.LANES, count), raw)
            with strided:
                staged = cgutils.alloca_once(builder, vector.element, build.LANES)
                store_vector(builder, staged, vector(None))
                taken = builder.select(is_whole, I64(build.LANES), count)
                with cgutils.for_range(builder, taken) as loop:
                    source = builder.add(address, builder.mul(loop.index, stride))
                    element = builder.load(_typed(builder, source, kind), align=1)
                    builder.store(element, builder.gep(staged, [loop.index]))
                builder.store(load_vector(builder, staged), raw)
    return builder.load(raw)


def _fetcher(kind_of: Callable[[], int]) -> Callable[..., Vec]:
    def emit(builder: Builder, address: Value, stride: Value, count: Value) -> Value:
        return widen(builder, _gathered(builder, kind_of(), address, stride, count), kind_of())

    return primitive(emit)


def _copier(kind_of: Callable[[], int]) -> Callable[..., None]:
    def emit(builder: Builder, target: Value, address: Value, stride: Value, count: Value) -> None:
        raw = _gathered(builder, kind_of(), address, stride, count)
        store_vector(builder, _typed(builder, target, kind_of()), raw)

    return primitive(emit)


@primitive
def single_at(builder: Builder, address: Value) -> Value:
    return builder.load(_typed(builder, address, SINGLE), align=1)


def store_first(builder: Builder, address: Value, raw: Value, count: Value) -> None:
    """Up to `count` stored elements."""
    pointer = builder.inttoptr(address, raw.type.element.as_pointer())
    is_whole = builder.icmp_signed(">=", count, I64(build.LANES))
    with builder.if_else(is_whole, likely=True) as (whole, tail):
        with whole:
            store_vector(builder, pointer, raw)
        with tail:
            name = f"llvm.masked.store.{suffix(raw.type)}.p0"
            mask = _first_lanes(builder, count, build.LANES)
            call(builder, name, ir.VoidType(), raw, pointer, I32(1), mask)


def _putter(kind_of: Callable[[], int]) -> Callable[..., None]:
    def emit(builder: Builder, address: Value, x: Value, count: Value) -> None:
        store_first(builder, address, narrow(builder, x, kind_of()), count)

    return primitive(emit)


# `fetch(address, stride, count)` reads up to a vector of the build's dtype as reals. Lanes from
# `count` on hold a stored zero, and their memory is not touched. `put(address, x, count)` writes
# to a dense row likewise. The `_reals` pair does the same for the accumulator dtype.
fetch, put = _fetcher(lambda: build.KIND), _putter(lambda: build.KIND)
fetch_reals, put_reals = (make(lambda: build.REAL_KIND) for make in (_fetcher, _putter))
# Likewise for attention's keys and values. A `copy_` stores that vector in its own dtype.
fetch_key, copy_key = (make(lambda: build.KEY_KIND) for make in (_fetcher, _copier))
fetch_value, copy_value = (make(lambda: build.VALUE_KIND) for make in (_fetcher, _copier))
_fetch_f16, _fetch_bf16, fetch_singles, _fetch_f64, _fetch_bool, fetch_int32s = (
    _fetcher(lambda kind=kind: kind)  # type: ignore[misc]
    for kind in (HALF, BFLOAT, SINGLE, DOUBLE, BOOLEAN, INTEGER)
)


@inline
def fetch_kind(kind: int, address: int, stride: int, count: int) -> Vec:
    """`fetch` for a dtype that is known only at run time, by its number in `records.KINDS`."""
    if kind == BOOLEAN:
        return _fetch_bool(address, stride, count)
    if kind == SINGLE:
        return fetch_singles(address, stride, count)
    if kind == HALF:
        return _fetch_f16(address, stride, count)
    if kind == BFLOAT:
        return _fetch_bf16(address, stride, count)
    return _fetch_f64(address, stride, count)


_put_f16, _put_bf16, _put_f32, _put_f64 = (
    _putter(lambda kind=kind: kind)  # type: ignore[misc]
    for kind in (HALF, BFLOAT, SINGLE, DOUBLE)
)


@native
def put_kind(kind: int, address: int, x: Vec, count: int) -> None:
    """`put` for a float dtype that is known only at run time."""
    if kind == SINGLE:
        _put_f32(address, x, count)
    elif kind == HALF:
        _put_f16(address, x, count)
    elif kind == BFLOAT:
        _put_bf16(address, x, count)
    else:
        _put_f64(address, x, count)


@inline
def locate(array: Array, first: int, second: int, third: int) -> int:
    """The address of `array[first, second, third]`. An axis of size 1 broadcasts."""
    shape, strides = array.shape, array.strides
    return (
        array.data
        + first * (strides[0] if shape[0] > 1 else 0)
        + second * (strides[1] if shape[1] > 1 else 0)
        + third * (strides[2] if shape[2] > 1 else 0)
    )


@primitive
def gather(builder: Builder, pointer: Value, indices: Value) -> Value:
    size = cgutils.sizeof(builder, pointer.type)
    offsets = builder.mul(indices, spread(builder, size))
    addresses = builder.add(spread(builder, builder.ptrtoint(pointer, I64)), offsets)
    vector = vector_of(pointer.type.pointee)
    pointers = builder.inttoptr(addresses, vector_of(pointer.type))
    name = f"llvm.masked.gather.{suffix(vector)}.v{build.LANES}p0"
    return call(builder, name, vector, pointers, I32(1), _constant(I1, 1), vector(None))


@primitive
def transpose_square(
    builder: Builder, target: Value, target_row: Value, source: Value, source_row: Value
) -> None:
    """Transpose LANES x LANES reals."""
    lanes, half = build.LANES, build.LANES // 2
    rows = [
        load_vector(builder, builder.gep(source, [builder.mul(source_row, I64(n))]))
        for n in range(lanes)
    ]
    for level in range(lanes.bit_length() - 1):
        # Swap the off-diagonal blocks of size `step` in every pair of rows `step` apart.
        step = half >> level
        low = [n if not n & step else lanes + n - step for n in range(lanes)]
        for n in (n for n in range(lanes) if not n & step):
            x, y = rows[n], rows[n + step]
            rows[n] = shuffle(builder, x, y, low)
            rows[n + step] = shuffle(builder, x, y, [lane + step for lane in low])
    for n, row in enumerate(rows):
        store_vector(builder, builder.gep(target, [builder.mul(target_row, I64(n))]), row)

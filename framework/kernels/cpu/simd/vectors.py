"""The SIMD value type: arithmetic, comparisons, and operations across lanes.

Every vector has `build.LANES` lanes, whatever it holds. A scalar operand stands for a vector of
copies. `>>` shifts zeros in.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import types

from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import (
    F32,
    F64,
    I1,
    I32,
    I64,
    Builder,
    Value,
    Vector,
    call,
    extend,
    primitive,
    real_type,
)


def is_vector(x: Value) -> bool:
    return isinstance(x.type, ir.VectorType)


def element_of(x: Value) -> ir.Type:
    return x.type.element if is_vector(x) else x.type


def is_real(x: Value) -> bool:
    return element_of(x) in (F32, F64)


def vector_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, build.LANES)


def suffix(kind: ir.Type) -> str:
    """How an overloaded LLVM intrinsic's name spells a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def shuffle(builder: Builder, x: Value, y: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))([*lanes]))


def convert(builder: Builder, x: Value, element: ir.Type) -> Value:
    source = element_of(x)
    target = ir.VectorType(element, x.type.count) if is_vector(x) else element
    if source == element:
        return x
    if element in (F32, F64):
        widen = builder.fpext if element == F64 else builder.fptrunc
        return (widen if is_real(x) else builder.sitofp)(x, target)
    if is_real(x):
        return builder.fptosi(x, target)
    return (builder.sext if element.width > source.width else builder.trunc)(x, target)


def spread(builder: Builder, x: Value) -> Value:
    if is_vector(x):
        return x
    first = builder.insert_element(vector_of(x.type)(ir.Undefined), x, I32(0))
    return shuffle(builder, first, first, [0] * build.LANES)


def alike(builder: Builder, *values: Value) -> list[Value]:
    """Operands of one type: a vector's if there is one, or else real if any is."""
    vectors = [x for x in values if is_vector(x)]
    if vectors:
        element = element_of(vectors[0])
        if any(x.type != vectors[0].type for x in vectors) or any(map(is_real, values)) != is_real(
            vectors[0]
        ):
            raise TypeError(f"mixed operands: {[str(x.type) for x in values]}")
        return [spread(builder, convert(builder, x, element)) for x in values]
    element = real_type() if any(map(is_real, values)) else I1 if values[0].type == I1 else I64
    return [convert(builder, x, element) for x in values]


def _binary(for_reals: str, for_integers: str, *condition: str) -> Callable[..., Value]:
    def emit(builder: Builder, x: Value, y: Value) -> Value:
        x, y = alike(builder, x, y)
        return getattr(builder, for_reals if is_real(x) else for_integers)(*condition, x, y)

    return emit


_MIXED = ((Vector, Vector), (Vector, types.Number), (types.Number, Vector))
for _name, *_methods in (
    *(("add", "fadd", "add"), ("sub", "fsub", "sub"), ("mul", "fmul", "mul")),
    *(("truediv", "fdiv", ""), ("xor", "", "xor"), ("and", "", "and_"), ("or", "", "or_")),
    *(("lshift", "", "shl"), ("rshift", "", "lshr")),
):
    for _key in (f"__{_name}__", f"__i{_name}__"):
        extend(getattr(operator, _key), _binary(*_methods), *_MIXED)
for _name, _sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")):
    extend(getattr(operator, _name), _binary("fcmp_ordered", "icmp_signed", _sign), *_MIXED)
extend(operator.ne, _binary("fcmp_unordered", "icmp_signed", "!="), *_MIXED)
extend(operator.neg, lambda builder, x: builder.fneg(x), (Vector,))
extend(operator.invert, lambda builder, x: builder.not_(x), (Vector,))

# Unlike Numba's own operators on scalars, these may wrap around.
plus, minus, times = (primitive(_binary("", name)) for name in ("add", "sub", "mul"))
both = primitive(_binary("", "and_"))
either = primitive(_binary("", "or_"))
negate = primitive(lambda builder, x: builder.not_(x))
at_least_unsigned = primitive(_binary("", "icmp_unsigned", ">="))
splat = primitive(spread)


@primitive
def real(builder: Builder, x: Value) -> Value:
    """A vector of reals, from any scalar or vector."""
    return spread(builder, convert(builder, x, real_type()))


@primitive
def int32s(builder: Builder, x: Value) -> Value:
    return spread(builder, convert(builder, x, I32))


@primitive
def int64s(builder: Builder, x: Value) -> Value:
    return spread(builder, convert(builder, x, I64))


@primitive
def doubles(builder: Builder, x: Value) -> Value:
    return spread(builder, convert(builder, x, F64))


@primitive
def lane_numbers(builder: Builder) -> Value:
    return vector_of(I64)([*range(build.LANES)])


@primitive
def bits_of(builder: Builder, x: Value) -> Value:
    return builder.bitcast(x, vector_of(ir.IntType(8 * build.REAL_BYTES)))


@primitive
def from_bits(builder: Builder, x: Value) -> Value:
    return builder.bitcast(x, vector_of(real_type()))


@primitive
def where(builder: Builder, condition: Value, x: Value, y: Value) -> Value:
    x, y = alike(builder, x, y)
    if is_vector(condition):
        x, y = spread(builder, x), spread(builder, y)
    return builder.select(condition, x, y)


@primitive
def maximum(builder: Builder, x: Value, y: Value) -> Value:
    """The larger. If either is NaN, `y`."""
    x, y = alike(builder, x, y)
    return builder.select(_binary("fcmp_ordered", "icmp_signed", ">")(builder, x, y), x, y)


@primitive
def minimum(builder: Builder, x: Value, y: Value) -> Value:
    """The smaller. If either is NaN, `y`."""
    x, y = alike(builder, x, y)
    return builder.select(_binary("fcmp_ordered", "icmp_signed", "<")(builder, x, y), x, y)


def intrinsic(name: str) -> Callable[..., Value]:
    def emit(builder: Builder, *values: Value) -> Value:
        operands = alike(builder, *values)
        return call(builder, f"llvm.{name}.{suffix(operands[0].type)}", operands[0].type, *operands)

    return emit


fma = primitive(intrinsic("fmuladd"))
sqrt = primitive(intrinsic("sqrt"))
floor = primitive(intrinsic("floor"))
copysign = primitive(intrinsic("copysign"))


@primitive
def absolute(builder: Builder, x: Value) -> Value:
    if is_real(x):
        return intrinsic("fabs")(builder, x)
    return call(builder, f"llvm.abs.{suffix(x.type)}", x.type, x, I1(0))


def _across(name: str) -> Callable[..., Value]:
    def emit(builder: Builder, x: Value) -> Value:
        if not is_vector(x):
            return x
        return call(builder, f"llvm.vector.reduce.{name}.{suffix(x.type)}", x.type.element, x)

    return emit


any_lane = primitive(_across("or"))
all_lanes = primitive(_across("and"))


def _folded(builder: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := x.type.count // 2) > 0:
        x = combine(*(shuffle(builder, x, x, range(n, n + half)) for n in (0, half)))
    return builder.extract_element(x, I32(0))


@primitive
def lane_maximum(builder: Builder, x: Value) -> Value:
    """Ignores NaN."""
    if is_real(x):
        x = maximum.source(builder, x, F64(-math.inf))
    return _folded(builder, x, functools.partial(maximum.source, builder))


def sums_of_runs(
    builder: Builder,
    vectors: Sequence[Value],
    run: int,
    combine: Callable[..., Value] | None = None,
) -> list[Value]:
    """Each `run` of neighbouring lanes, added or combined, in order, in as few vectors as possible.

    Lanes are folded within 16 bytes first, and then as such pieces, as those shuffles are quickest.
    """
    lanes, piece, combine = build.LANES, 16 // build.REAL_BYTES, combine or builder.fadd
    # Each vector, and the number of the sum that each of its lanes belongs to.
    found = [(x, [(n * lanes + at) // run for at in range(lanes)]) for n, x in enumerate(vectors)]
    for level in range(run.bit_length() - 1):
        if 1 << level < piece:
            pieces = range(0, lanes, piece)
            even = [p + side + n for p in pieces for side in (0, lanes) for n in range(0, piece, 2)]
            odd = [lane + 1 for lane in even]
        else:
            even = [p + n for p in range(0, 2 * lanes, 2 * piece) for n in range(piece)]
            odd = [lane + piece for lane in even]
        found = [
            (
                combine(shuffle(builder, x, y, even), shuffle(builder, x, y, odd)),
                [(xs + ys)[lane] for lane in even],
            )
            for (x, xs), (y, ys) in zip(found[::2], found[1::2] + found[-1:], strict=False)
        ]
    return [
        shuffle(builder, x, x, [xs.index(min(min(xs) + n, max(xs))) for n in range(lanes)])
        for x, xs in found
    ]


def sums_of(builder: Builder, vectors: Sequence[Value]) -> Value:
    """A vector whose lane `n` is the sum of `vectors[n]`."""
    (sums,) = sums_of_runs(builder, vectors, build.LANES)
    return sums


@primitive
def lane_sum(builder: Builder, x: Value) -> Value:
    return _folded(builder, x, builder.fadd)


@primitive
def first_lane(builder: Builder, x: Value) -> Value:
    return builder.extract_element(x, I32(0)) if is_vector(x) else x


@primitive
def reverse(builder: Builder, x: Value) -> Value:
    return shuffle(builder, x, x, range(build.LANES - 1, -1, -1))

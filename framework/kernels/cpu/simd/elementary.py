"""exp, log, tanh, cos and sin on vectors, as polynomials fitted to the accumulator's precision."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from framework.kernels.cpu.host.records import Vec
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import (
    I32,
    I64,
    Builder,
    Value,
    call,
    inline,
    primitive,
)
from framework.kernels.cpu.simd.vectors import (
    absolute,
    any_lane,
    bits_of,
    copysign,
    doubles,
    floor,
    fma,
    from_bits,
    intrinsic,
    maximum,
    minimum,
    real,
    where,
)
from framework.kernels.lowering.rotation import TURN, TURN_REST

LOG2_E, LN_2, SQRT_2 = math.log2(math.e), math.log(2), math.sqrt(2)
_SMALL = 0.35  # below this, tanh by way of exp would lose digits
_MOST_REDUCED = 2.0**22  # up to this angle, taking off whole turns is exact enough


def _one_plus_x_times(
    function: Callable[[Any], Any], end: float, degrees: dict[int, int], start: float = 0
) -> Any:
    """A primitive for `1 + x * function(x)` on [0, end]. `degrees` go by the dtype's size.

    Near 0 the factor `x` hides an error, so a fit may gain by a later `start`.
    """

    @functools.cache
    def coefficients(degree: int) -> list[float]:
        fit = Chebyshev.interpolate(function, degree - 1, domain=[start, end])
        return [1.0, *map(float, fit.convert(kind=Polynomial).coef)]

    def horner(builder: Builder, xs: Sequence[Value]) -> list[Value]:
        kind = xs[0].type
        *rest, last = (kind([c] * build.LANES) for c in coefficients(degrees[build.STORED_BYTES]))
        totals = [last] * len(xs)
        for c in reversed(rest):
            totals = [fma.source(builder, total, x, c) for total, x in zip(totals, xs, strict=True)]
        return totals

    polynomial = primitive(lambda builder, x: horner(builder, [x])[0])
    polynomial.in_step = horner
    return polynomial


# 2**x, atanh(r) / r and tanh(r) / r, where r is the square root of x.
_exp2_fraction = _one_plus_x_times(lambda x: np.expm1(x * LN_2) / x, 1, {2: 4, 4: 5, 8: 10})
_rough_exp2_fraction = _one_plus_x_times(lambda x: np.expm1(x * LN_2) / x, 1, {2: 3, 4: 3}, 0.2)
_atanh_ratio = _one_plus_x_times(
    lambda x: sum(x**n / (2 * n + 3) for n in range(16)), 0.03, {2: 3, 4: 3, 8: 7}
)
_tanh_ratio = _one_plus_x_times(
    lambda x: (np.tanh(np.sqrt(x)) / np.sqrt(x) - 1) / x, _SMALL**2, {2: 4, 4: 4, 8: 7}
)
# cos(r) and sin(r) / r, likewise.
_cos_of_root, _sin_ratio = (
    _one_plus_x_times(
        lambda x, odd=odd: -sum((-x) ** n / math.factorial(2 * n + 2 + odd) for n in range(20)),  # type: ignore[misc]
        math.pi**2,
        {2: 6, 4: 6, 8: 11},
    )
    for odd in (0, 1)
)


@inline
def _float_format() -> tuple[int, int]:
    """The mantissa's bits and the exponent's bias."""
    return (23, 127) if build.REAL_BYTES == 4 else (52, 1023)


def _exp2_by_scaling(builder: Builder, xs: list[Value], of_fractions: Any) -> list[Value]:
    """VREDUCE gives x - floor(x), and VSCALEF multiplies by 2**floor(x). Both handle infinities."""
    kind, suffix = xs[0].type, "ps.512" if build.REAL_BYTES == 4 else "pd.512"
    every_lane, round_down, current_mode = ir.IntType(build.LANES)(-1), I32(9), I32(4)

    def apply(name: str, *operands: Value) -> Value:
        name = f"llvm.x86.avx512.mask.{name}.{suffix}"
        return call(builder, name, kind, *operands, operands[0], every_lane, current_mode)

    powers = of_fractions(builder, [apply("reduce", x, round_down) for x in xs])
    return [apply("scalef", power, x) for power, x in zip(powers, xs, strict=True)]


def _exp2_by_bits(builder: Builder, xs: list[Value], of_fractions: Any) -> list[Value]:
    """For `xs` up to the exponent's bias and one. At minus the bias, a power of two reads as 0."""
    mantissa, bias = _float_format.source()
    xs = [maximum.source(builder, I32(-bias), x) for x in xs]
    wholes = [floor.source(builder, x) for x in xs]
    powers = of_fractions(builder, list(map(builder.fsub, xs, wholes)))

    def two_to(whole: Value) -> Value:
        # The sum leaves the biased exponent in the low bits.
        biased = builder.fadd(whole, real.source(builder, I64((1 << mantissa) + bias)))
        bits = bits_of.source(builder, biased)
        return from_bits.source(builder, builder.shl(bits, bits.type([mantissa] * build.LANES)))

    return [builder.fmul(power, two_to(whole)) for power, whole in zip(powers, wholes, strict=True)]


def exp_in_step(builder: Builder, xs: Sequence[Value], for_weights: bool) -> list[Value]:
    """Of several vectors, a stage at a time, so that they share constants and latencies overlap.

    A weight's argument is a score less its row's maximum, so it cannot overflow. If the weight is
    to be rounded to int16, it need only be within 1e-4.
    """
    fraction = _rough_exp2_fraction if for_weights and build.INT16 else _exp2_fraction
    xs = [builder.fmul(x, x.type([LOG2_E] * build.LANES)) for x in xs]
    if build.INSTRUCTIONS.scales_by_powers:
        return _exp2_by_scaling(builder, xs, fraction.in_step)
    if not for_weights:
        xs = [minimum.source(builder, I32(_float_format.source()[1] + 1), x) for x in xs]
    return _exp2_by_bits(builder, xs, fraction.in_step)


@primitive
def exp(builder: Builder, x: Value) -> Value:
    return exp_in_step(builder, [real.source(builder, x)], for_weights=False)[0]


@primitive
def weight_of(builder: Builder, x: Value) -> Value:
    return exp_in_step(builder, [x], for_weights=True)[0]


@inline
def _logarithm(x: Vec, of_two: float, of_e: float) -> Vec:
    """In the base in which 2 and e have these logarithms."""
    mantissa, bias = _float_format()
    bits = bits_of(x)
    fraction = from_bits((bits & ((1 << mantissa) - 1)) | (bias << mantissa))
    is_high = fraction > SQRT_2
    exponent = real(bits >> mantissa) - where(is_high, real(bias - 1), real(bias))
    fraction = where(is_high, fraction * 0.5, fraction)
    ratio = (fraction - 1) / (fraction + 1)
    result = fma(exponent, of_two, ratio * (2 * of_e) * _atanh_ratio(ratio * ratio))
    result = where(x == math.inf, x, result)
    return where(x > 0, result, where(x == 0, real(-math.inf), real(math.nan)))


@inline
def log(x: Vec) -> Vec:
    return _logarithm(x, LN_2, 1.0)


@inline
def log2(x: Vec) -> Vec:
    return _logarithm(x, 1.0, LOG2_E)


@inline
def tanh(x: Vec) -> Vec:
    size = absolute(x)
    large = copysign(1 - 2 / (exp(size + size) + 1), x)
    return where(size < _SMALL, x * _tanh_ratio(x * x), large)


@inline
def cos_and_sin(angle: Vec) -> tuple[Vec, Vec]:
    """Reals, of a vector of doubles. Whole turns come off first, so large angles lose nothing."""
    turns = floor(angle * (1 / math.tau) + 0.5)
    rest = real(angle - turns * TURN - turns * TURN_REST)
    return _cos_of_root(rest * rest), rest * _sin_ratio(rest * rest)


# LLVM calls the C library for each lane.
_library_cos, _library_sin = primitive(intrinsic("cos")), primitive(intrinsic("sin"))


@inline
def cos(x: Vec) -> Vec:
    return _library_cos(x) if any_lane(absolute(x) > _MOST_REDUCED) else cos_and_sin(doubles(x))[0]


@inline
def sin(x: Vec) -> Vec:
    return _library_sin(x) if any_lane(absolute(x) > _MOST_REDUCED) else cos_and_sin(doubles(x))[1]

"""Interval arithmetic on a condition, which tells kernels what tiles to skip.

A condition's interval is (surely true, maybe true). Arithmetic on reals is not followed, because
its rounding differs between backends; a tile is then kept and tested element by element. So is one
on which an integer may wrap around.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from . import algebra as fn
from .algebra import ANY_INTEGER, MAX_INTEGER, Expr


class Interval(NamedTuple):
    low: Expr
    high: Expr
    wraps: Expr = fn.FALSE  # where this holds, the ends mean nothing


Ends = tuple[Expr, Expr]
_ZERO, _ONE = fn.number(0), fn.number(1)
_NEAR_WRAPPING = fn.real(fn.number(9e18))  # short of 2**63 by far more than float32's rounding
_ALWAYS_REAL = (
    *("real", "div", "exp", "log", "log2", "sqrt", "floor"),
    *("tanh", "sigmoid", "sin", "cos"),
)


def _hull(*values: Expr) -> Ends:
    values = tuple(dict.fromkeys(values))
    return functools.reduce(fn.minimum, values), functools.reduce(fn.maximum, values)


def _magnitude(x: Interval) -> Expr:
    return fn.maximum(fn.absolute(x.low), fn.absolute(x.high))


def _quotient(x: Interval, y: Interval) -> Ends:
    if y.low is y.high:
        return _hull(fn.floordiv(x.low, y.low), fn.floordiv(x.high, y.low))
    return fn.minus(_ZERO, _magnitude(x)), _magnitude(x)


def _remainder(x: Interval, y: Interval) -> Ends:
    low, high = fn.minimum(fn.plus(y.low, _ONE), _ZERO), fn.maximum(fn.minus(y.high, _ONE), _ZERO)
    if y.low is not y.high:
        return low, high
    one_period = fn.equal(fn.floordiv(x.low, y.low), fn.floordiv(x.high, y.low))
    return (
        fn.where(one_period, fn.mod(x.low, y.low), low),
        fn.where(one_period, fn.mod(x.high, y.low), high),
    )


def _choice(test: Interval, x: Interval, y: Interval) -> Ends:
    surely, maybe, _ = test
    low, high = fn.minimum(x.low, y.low), fn.maximum(x.high, y.high)
    return (
        fn.choose(surely, x.low, fn.choose(maybe, low, y.low)),
        fn.choose(surely, x.high, fn.choose(maybe, high, y.high)),
    )


def _equal(x: Interval, y: Interval) -> Ends:
    surely = fn.both(fn.less_equal(x.high, y.low), fn.less_equal(y.high, x.low))
    return surely, fn.both(fn.less_equal(x.low, y.high), fn.less_equal(y.low, x.high))


def _corners(sides: Iterable[Interval]) -> list[Expr]:
    return [end for side in sides for end in side[:2]]


def _among(tensor: Interval, *rows_and_value: Interval) -> Ends:
    box = _corners(rows_and_value)
    return fn.all_among(tensor.low, *box), fn.some_among(tensor.low, *box)


def _absolute(x: Interval) -> Ends:
    return fn.maximum(fn.maximum(x.low, fn.minus(_ZERO, x.high)), _ZERO), _magnitude(x)


def _rising(function: Callable[..., Expr]) -> Callable[..., Ends]:
    return lambda *sides: (function(*(s.low for s in sides)), function(*(s.high for s in sides)))


_INTEGER_RULES: dict[str, Callable[..., Ends]] = {
    **dict.fromkeys(("add", "plus"), _rising(fn.plus)),
    **dict.fromkeys(
        ("sub", "minus"), lambda x, y: (fn.minus(x.low, y.high), fn.minus(x.high, y.low))
    ),
    **dict.fromkeys(
        ("mul", "times"), lambda x, y: _hull(*(fn.times(a, b) for a in x[:2] for b in y[:2]))
    ),
    "floordiv": _quotient,
    "mod": _remainder,
    "absolute": _absolute,
    "where": _choice,
    "minimum": _rising(fn.minimum),
    "maximum": _rising(fn.maximum),
    "real": _rising(fn.real),
}
_CONDITION_RULES: dict[str, Callable[..., Ends]] = {
    "less": lambda x, y: (fn.less(x.high, y.low), fn.less(x.low, y.high)),
    "less_equal": lambda x, y: (fn.less_equal(x.high, y.low), fn.less_equal(x.low, y.high)),
    "equal": _equal,
    "among": _among,
    "negate": lambda x: (fn.opposite(x.high), fn.opposite(x.low)),
    "both": _rising(fn.all_of),
    "either": _rising(fn.any_of),
}


def _size(x: Interval) -> Expr:
    """The largest magnitude, as a real."""
    return _hull(fn.absolute(fn.real(x.low)), fn.absolute(fn.real(x.high)))[1]


def _may_wrap(expr: Expr, sides: list[Interval]) -> Expr:
    if expr.name in ("plus", "minus", "times"):
        size = (fn.mul if expr.name == "times" else fn.add)(*map(_size, sides))
    elif expr.name in ("absolute", "floordiv") and expr.args[0].reach == ANY_INTEGER:
        size = _size(sides[0])  # the least integer has no negation
    else:
        return fn.FALSE
    return fn.less(_NEAR_WRAPPING, size)


def _is_real(reals: Collection[Expr], expr: Expr, *operands: bool) -> bool:
    if expr.name == "at":
        return operands[0]
    if expr.name in _ALWAYS_REAL or expr in reals or expr in (fn.SCORE, fn.INFINITY):
        return True
    return expr.name in _INTEGER_RULES and operands[-1]


def bounds(
    condition: Expr, reals: Collection[Expr], ranged: str, unknown: Collection[Expr] = ()
) -> tuple[Expr, Expr]:
    """(It may hold somewhere, it surely holds everywhere) in a box of the `ranged` positions.

    `reals` are the real arguments. The values of the `unknown` arguments are not used.
    """
    is_real = fn.fold(functools.partial(_is_real, reals), condition)
    ranges = {
        x: Interval(fn.atom(f"{name}_lo", x.reach), fn.atom(f"{name}_hi", x.reach))
        for name, x in fn.POSITIONS.items()
        if name in ranged
    }

    def interval(expr: Expr, *sides: Interval | None) -> Interval | None:
        if expr in ranges or expr in unknown:
            return ranges.get(expr)
        points = (side == Interval(arg, arg) for side, arg in zip(sides, expr.args, strict=True))
        if expr.name == "extent" or all(points):
            return Interval(expr, expr)
        known = [side for side in sides if side is not None]
        wraps = fn.any_of(*(side.wraps for side in known))
        if expr.name in _CONDITION_RULES:
            if len(known) < len(sides):
                return Interval(fn.FALSE, fn.TRUE)
            surely, maybe = _CONDITION_RULES[expr.name](*known)
            return Interval(fn.all_of(surely, fn.opposite(wraps)), fn.any_of(maybe, wraps))
        if is_real[expr] and expr.name != "real":
            return None
        if expr.name == "trunc":
            return Interval(fn.number(-MAX_INTEGER), fn.number(MAX_INTEGER))
        if expr.name != "at":
            ends = _INTEGER_RULES[expr.name](*known)
            return Interval(*ends, fn.any_of(wraps, _may_wrap(expr, known)))
        if expr.args[0] in unknown:
            return Interval(fn.number(-ANY_INTEGER), fn.number(ANY_INTEGER - 1))
        box = _corners(known[1:])
        return Interval(fn.lowest(expr.args[0], *box), fn.highest(expr.args[0], *box), wraps)

    result = fn.fold(interval, condition)[condition]
    assert result is not None
    return result.high, result.low

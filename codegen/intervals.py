"""Interval arithmetic on a keep expression, which tells kernels what tiles to skip.

A condition's interval is (surely true, maybe true). Arithmetic on reals is not followed, because
its rounding differs between backends; a tile is then kept and tested element by element.
"""

import functools
from collections.abc import Callable, Collection

import sympy

from . import algebra as fn
from .algebra import Expr
from .expression import MAX_INTEGER

Interval = tuple[Expr, Expr]
_VARYING = set(sympy.symbols("h i j"))
_ZERO = sympy.S.Zero


def _hull(*values: Expr) -> Interval:
    values = tuple(dict.fromkeys(values))
    return functools.reduce(fn.minimum, values), functools.reduce(fn.maximum, values)


def _magnitude(x: Interval) -> Expr:
    return fn.maximum(fn.absolute(x[0]), fn.absolute(x[1]))


def _quotient(x: Interval, y: Interval) -> Interval:
    if y[0] == y[1]:
        return _hull(fn.floordiv(x[0], y[0]), fn.floordiv(x[1], y[0]))
    return fn.sub(_ZERO, _magnitude(x)), _magnitude(x)


def _remainder(x: Interval, y: Interval) -> Interval:
    low, high = fn.minimum(fn.add(y[0], 1), _ZERO), fn.maximum(fn.sub(y[1], 1), _ZERO)
    if y[0] != y[1]:
        return low, high
    one_period = fn.equal(fn.floordiv(x[0], y[0]), fn.floordiv(x[1], y[0]))
    return fn.where(one_period, fn.mod(x[0], y[0]), low), fn.where(
        one_period, fn.mod(x[1], y[0]), high
    )


def _choice(test: Interval, x: Interval, y: Interval) -> Interval:
    surely, maybe = test
    low, high = fn.minimum(x[0], y[0]), fn.maximum(x[1], y[1])
    return (
        fn.where(surely, x[0], fn.where(maybe, low, y[0])),
        fn.where(surely, x[1], fn.where(maybe, high, y[1])),
    )


def _equal(x: Interval, y: Interval) -> Interval:
    surely = fn.both(fn.less_equal(x[1], y[0]), fn.less_equal(y[1], x[0]))
    return surely, fn.both(fn.less_equal(x[0], y[1]), fn.less_equal(y[0], x[1]))


def _absolute(x: Interval) -> Interval:
    return fn.maximum(fn.maximum(x[0], fn.sub(_ZERO, x[1])), _ZERO), _magnitude(x)


def _rising(function: Expr) -> Callable[..., Interval]:
    return lambda *sides: (function(*(s[0] for s in sides)), function(*(s[1] for s in sides)))


_INTEGER_RULES: dict[Expr, Callable[..., Interval]] = {
    fn.sub: lambda x, y: (fn.sub(x[0], y[1]), fn.sub(x[1], y[0])),
    fn.mul: lambda x, y: _hull(*(fn.mul(a, b) for a in x for b in y)),
    fn.floordiv: _quotient,
    fn.mod: _remainder,
    fn.absolute: _absolute,
    fn.where: _choice,
    **{function: _rising(function) for function in (fn.add, fn.minimum, fn.maximum)},
}
_CONDITION_RULES: dict[Expr, Callable[..., Interval]] = {
    fn.less: lambda x, y: (fn.less(x[1], y[0]), fn.less(x[0], y[1])),
    fn.less_equal: lambda x, y: (fn.less_equal(x[1], y[0]), fn.less_equal(x[0], y[1])),
    fn.equal: _equal,
    fn.negate: lambda x: (fn.negate(x[1]), fn.negate(x[0])),
    **{function: _rising(function) for function in (fn.both, fn.either)},
}


def tile_bounds(keep: Expr, reals: Collection[Expr]) -> tuple[Expr, Expr]:
    """(some key may be kept, all are surely kept). `reals` are the real arguments' symbols."""

    def is_real(expr: Expr) -> bool:
        if expr.func is fn.at:
            return expr.args[0] in reals
        if expr.func in _INTEGER_RULES:
            return is_real(expr.args[-1])
        return expr in reals or not (expr.is_Atom or expr.func is fn.trunc)

    @functools.cache
    def interval(expr: Expr) -> Interval | None:
        if not expr.free_symbols & _VARYING:
            return expr, expr
        if expr.is_Symbol:
            return sympy.symbols(f"{expr}_lo {expr}_hi")
        sides = [interval(arg) for arg in expr.args]
        known = [side for side in sides if side is not None]
        if expr.func in _CONDITION_RULES:
            rule = _CONDITION_RULES[expr.func]
            return rule(*known) if known == sides else (fn.FALSE, fn.TRUE)
        if expr.func is fn.real and known:
            return fn.real(known[0][0]), fn.real(known[0][1])
        if is_real(expr):
            return None
        if expr.func is fn.at:
            box = [end for side in sides[1:] for end in side or (_ZERO, MAX_INTEGER)]
            return fn.lowest(expr.args[0], *box), fn.highest(expr.args[0], *box)
        if expr.func in _INTEGER_RULES and known == sides:
            return _INTEGER_RULES[expr.func](*known)
        return None

    result = interval(keep)
    assert result is not None
    return result[1], result[0]

"""Expressions as a graph of the hook primitives, with their derivatives and a printer.

Equal terms are one object, and every pass is a `fold`, which visits each term once and does not
recurse. So cost follows an expression's size, not its depth. Nothing rearranges a user's sums.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .model import Program

Result = TypeVar("Result")
ANY_INTEGER = 2**63
MAX_INTEGER = 2**62  # of a literal, an argument, or a real that is made an integer
_MOST_NESTED = 12  # in one printed step, as compilers limit nesting

_REACH: dict[str, Callable[[list[int]], int]] = {
    **dict.fromkeys(("add", "sub"), sum),
    **dict.fromkeys(("minimum", "maximum", "absolute"), max),
    "mul": math.prod,
    "where": lambda reaches: max(reaches[1:]),
    "floordiv": lambda reaches: reaches[0],
    "mod": lambda reaches: reaches[1],
    "trunc": lambda _: MAX_INTEGER,
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_INFIX |= {"less": "<", "less_equal": "<=", "equal": "=="}
_SIGMOID = "(real(1) / (real(1) + exp(real(0) - {})))"  # one term, so that its slope stays finite
_ALWAYS_STEPS = ("at", "among", "floordiv", "mod")


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    name: str  # of a primitive; with no operands, the text of a variable or a constant
    args: tuple["Expr", ...]
    reach: int  # if it is an integer, a bound on its magnitude

    @property
    def integer(self) -> int | None:
        """The value of an integer literal."""
        return int(self.name) if self.name.lstrip("-").isdigit() else None

    @property
    def indices(self) -> tuple["Expr", ...]:
        """Those with which a term reads a tensor. `among` has none for the last axis."""
        return {"at": self.args[1:], "among": self.args[1:-1]}.get(self.name, ())


_made: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def atom(name: str, reach: int = MAX_INTEGER) -> Expr:
    return _made.setdefault((name, reach), Expr(name, (), reach))


def number(value: float) -> Expr:
    return atom(repr(value), abs(int(value)))


def call(name: str, *args: Expr) -> Expr:
    reach = _REACH[name]([arg.reach for arg in args]) if name in _REACH else ANY_INTEGER
    return _made.setdefault((name, args), Expr(name, args, min(reach, ANY_INTEGER)))


def _primitives(names: str) -> list[Callable[..., Expr]]:
    return [functools.partial(call, name) for name in names.split()]


def _wrapping(plain: str, wrapping: str) -> Callable[..., Expr]:
    """Compilers assume that infix operators never overflow, so those that might are calls."""

    def make(x: Expr, y: Expr) -> Expr:
        expr = call(plain, x, y)
        return expr if expr.reach < ANY_INTEGER else call(wrapping, x, y)

    return make


real, trunc, floor, floordiv, mod = _primitives("real trunc floor floordiv mod")
at, extent, lowest, highest = _primitives("at extent lowest highest")
among, some_among, all_among = _primitives("among some_among all_among")
less, less_equal, equal, negate = _primitives("less less_equal equal negate")
both, either, where = _primitives("both either where")
add, sub, mul, div = _primitives("add sub mul div")
exp, log, sqrt, tanh = _primitives("exp log sqrt tanh")
log2, sin, cos, sigmoid = _primitives("log2 sin cos sigmoid")
absolute, minimum, maximum = _primitives("absolute minimum maximum")
plus, minus, times = map(_wrapping, ("add", "sub", "mul"), ("plus", "minus", "times"))
TRUE, FALSE, SCORE, GRAD, INFINITY = map(atom, ("true", "false", "score", "grad", "infinity()"))
# Offsets can put a query's position far from any length.
POSITIONS = {name: atom(name, 2**61 if name == "i" else 2**40) for name in "bhijr"}
_ZERO, _ONE, _TWO, _MINUS_ONE = (real(number(value)) for value in (0, 1, 2, -1))
_LN_2 = real(number(math.log(2)))


def _joined(join: Callable[..., Expr], parts: Iterable[Expr], idle: Expr, decisive: Expr) -> Expr:
    kept = [part for part in dict.fromkeys(parts) if part is not idle]
    return decisive if decisive in kept else functools.reduce(join, kept) if kept else idle


def all_of(*conditions: Expr) -> Expr:
    return _joined(both, conditions, TRUE, FALSE)


def any_of(*conditions: Expr) -> Expr:
    return _joined(either, conditions, FALSE, TRUE)


def opposite(condition: Expr) -> Expr:
    if condition.name == "negate":
        return condition.args[0]
    return {TRUE: FALSE, FALSE: TRUE}.get(condition) or negate(condition)


def choose(condition: Expr, x: Expr, y: Expr) -> Expr:
    return x if x is y or condition is TRUE else y if condition is FALSE else where(condition, x, y)


def terms(*roots: Expr) -> list[Expr]:
    """Every term once, after its operands."""
    done: dict[Expr, None] = {}
    pending = [*reversed(roots)]
    while pending:
        if waiting := [arg for arg in reversed(pending[-1].args) if arg not in done]:
            pending += waiting
        else:
            done[pending.pop()] = None
    return list(done)


def fold(rule: Callable[..., Result], *roots: Expr) -> dict[Expr, Result]:
    """For each term, `rule(term, *the results for its operands)`."""
    results: dict[Expr, Result] = {}
    for expr in terms(*roots):
        results[expr] = rule(expr, *(results[arg] for arg in expr.args))
    return results


def substitute(root: Expr, atoms: Mapping[Expr, Expr]) -> Expr:
    def rule(expr: Expr, *args: Expr) -> Expr:
        return call(expr.name, *args) if args else atoms.get(expr, expr)

    return fold(rule, root)[root]


def _sum(x: Expr, y: Expr) -> Expr:
    return y if x is _ZERO else x if y is _ZERO else add(x, y)


def product(x: Expr, y: Expr) -> Expr:
    """Of slopes, for which 0 times anything is 0."""
    return _ZERO if _ZERO in (x, y) else y if x is _ONE else x if y is _ONE else mul(x, y)


def _difference(x: Expr, y: Expr) -> Expr:
    return _sum(x, product(_MINUS_ONE, y))


# From a term, its operands and then their slopes. Other primitives are constant in steps.
_SLOPES: dict[str, Callable[..., Expr]] = {
    "add": lambda _, x, y, dx, dy: _sum(dx, dy),
    "sub": lambda _, x, y, dx, dy: _difference(dx, dy),
    "mul": lambda _, x, y, dx, dy: _sum(product(dx, y), product(x, dy)),
    "div": lambda f, x, y, dx, dy: product(_difference(dx, product(f, dy)), div(_ONE, y)),
    "exp": lambda f, x, dx: product(f, dx),
    "log": lambda _, x, dx: div(dx, x),
    "log2": lambda _, x, dx: div(dx, mul(_LN_2, x)),
    "sin": lambda _, x, dx: product(cos(x), dx),
    "cos": lambda _, x, dx: product(product(_MINUS_ONE, sin(x)), dx),
    "sigmoid": lambda f, x, dx: product(mul(f, sub(_ONE, f)), dx),
    "sqrt": lambda f, x, dx: div(dx, mul(_TWO, f)),
    "tanh": lambda f, x, dx: product(sub(_ONE, mul(f, f)), dx),
    "absolute": lambda _, x, dx: choose(less(x, _ZERO), product(_MINUS_ONE, dx), dx),
    "minimum": lambda _, x, y, dx, dy: choose(less(y, x), dy, dx),
    "maximum": lambda _, x, y, dx, dy: choose(less(x, y), dy, dx),
    "where": lambda _, c, x, y, dc, dx, dy: choose(c, dx, dy),
}


def slope(root: Expr, variable: Expr) -> Expr:
    """The derivative of `root` by any one of its terms."""

    def rule(expr: Expr, *slopes: Expr) -> Expr:
        if expr is variable:
            return _ONE
        if expr.name not in _SLOPES or all(each is _ZERO for each in slopes):
            return _ZERO
        return _SLOPES[expr.name](expr, *expr.args, *slopes)

    return fold(rule, root)[root]


def to_program(*results: Expr) -> Program:
    """Straight-line code in which costly and repeated terms are steps, which kernels can hoist."""
    uses = Counter([*results, *(arg for expr in terms(*results) for arg in expr.args)])
    steps: list[tuple[str, str]] = []

    def show(expr: Expr, *operands: tuple[str, int]) -> tuple[str, int]:
        """The term's text, and how deeply that nests."""
        if not operands:
            return expr.name, 0
        parts, depth = [text for text, _ in operands], 1 + max(depth for _, depth in operands)
        if expr.name in _INFIX:
            text = f"({f' {_INFIX[expr.name]} '.join(parts)})"
        elif expr.name == "sigmoid":
            text, depth = _SIGMOID.format(*parts), depth + 2
        else:
            text = f"{expr.name}({', '.join(parts)})"
        if uses[expr] == 1 and depth < _MOST_NESTED and expr.name not in _ALWAYS_STEPS:
            return text, depth
        steps.append((f"t{len(steps)}", text))
        return steps[-1][0], 0

    shown = fold(show, *results)
    return Program(tuple(steps), tuple(shown[result][0] for result in results))

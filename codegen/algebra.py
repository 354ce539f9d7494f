"""The hook primitives as SymPy functions with their derivatives, and a printer for them.

They are opaque to SymPy, so it applies the chain rule but never rearranges a user's arithmetic.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

import sympy

from .model import Program

Expr: TypeAlias = Any  # SymPy has no type hints


def _primitive(name: str, derivative: Callable[..., Expr] | None = None) -> Any:
    """`derivative` takes the arguments and then their derivatives. None means a constant step."""

    def differentiate(self: Expr, symbol: Expr) -> Expr:
        if derivative is None:
            return sympy.S.Zero
        slopes = [arg.diff(symbol) for arg in self.args]
        return derivative(*self.args, *slopes) if any(s != 0 for s in slopes) else sympy.S.Zero

    return type(sympy.Function)(name, (sympy.Function,), {"_eval_derivative": differentiate})


def as_real(expr: Expr) -> Expr:
    return real(expr) if expr.is_Number else expr


def _choose(condition: Expr, x: Expr, y: Expr) -> Expr:
    return x if x == y else where(condition, as_real(x), as_real(y))


real, trunc, floor, infinity = map(_primitive, ("real", "trunc", "floor", "infinity"))
floordiv, mod, at, lowest, highest = map(_primitive, ("floordiv", "mod", "at", "lowest", "highest"))
less, less_equal, equal = map(_primitive, ("less", "less_equal", "equal"))
both, either, negate = map(_primitive, ("both", "either", "negate"))
add = _primitive("add", lambda x, y, dx, dy: dx + dy)
sub = _primitive("sub", lambda x, y, dx, dy: dx - dy)
mul = _primitive("mul", lambda x, y, dx, dy: dx * y + x * dy)
div: Expr = _primitive("div", lambda x, y, dx, dy: (dx - div(x, y) * dy) * div(real(1), y))
exp: Expr = _primitive("exp", lambda x, dx: exp(x) * dx)
log = _primitive("log", lambda x, dx: div(as_real(dx), x))
sqrt: Expr = _primitive("sqrt", lambda x, dx: div(as_real(dx), 2 * sqrt(x)))
tanh: Expr = _primitive("tanh", lambda x, dx: (1 - tanh(x) ** 2) * dx)
absolute = _primitive("absolute", lambda x, dx: _choose(less(x, real(0)), -dx, dx))
minimum = _primitive("minimum", lambda x, y, dx, dy: _choose(less(y, x), dy, dx))
maximum = _primitive("maximum", lambda x, y, dx, dy: _choose(less(x, y), dy, dx))
where = _primitive("where", lambda c, x, y, dc, dx, dy: _choose(c, dx, dy))
TRUE, FALSE, SCORE, GRAD = sympy.symbols("true false score grad")

_INFIX = {add: "+", sub: "-", mul: "*", div: "/", less: "<", less_equal: "<=", equal: "=="}
_INFIX |= {sympy.Add: "+", sympy.Mul: "*"}


def to_program(*results: Expr) -> Program:
    """Straight-line code in which costly and repeated terms are steps, which kernels can hoist."""
    uses: Counter[Expr] = Counter()
    pending = list(results)
    while pending:
        expr = pending.pop()
        uses[expr] += 1
        if uses[expr] == 1:
            pending += [*expr.args, *expr.args] if expr.is_Pow else expr.args

    steps: list[tuple[str, str]] = []
    named: dict[Expr, str] = {}

    def show(expr: Expr) -> str:
        if expr in named:
            return named[expr]
        if expr.is_Atom:
            return repr(float(expr)) if expr.is_Float else str(expr)
        parts = [show(arg) for arg in expr.args]
        if expr.is_Pow:
            text = f"({' * '.join(parts[:1] * int(expr.exp))})"
        elif expr.func in _INFIX:
            text = f"({f' {_INFIX[expr.func]} '.join(parts)})"
        else:
            text = f"{expr.func.__name__}({', '.join(parts)})"
        if uses[expr] > 1 or expr.func in (at, floordiv, mod):
            named[expr] = f"t{len(steps)}"
            steps.append((named[expr], text))
        return named.get(expr, text)

    shown = tuple(show(result) for result in results)
    return Program(tuple(steps), shown)

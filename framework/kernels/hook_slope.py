"""How much a score expression can magnify an error in the score that it is given."""

import ast
import math
from typing import NamedTuple

from framework.base.hooks import BoundHook

_NO_STEEPER = ("real", "tanh", "absolute", "minimum", "maximum")  # than their steepest argument


class _Term(NamedTuple):
    slope: float = 0.0  # a bound on its size, with respect to the score
    size: float = math.nan  # of a constant, where that is known


def _binary(operator: ast.operator, x: _Term, y: _Term) -> _Term:
    if isinstance(operator, ast.Add | ast.Sub):
        return _Term(x.slope + y.slope)
    if isinstance(operator, ast.Div):
        y = _Term(y.slope and math.inf, 1 / y.size if y.size else math.nan)
    slope = (x.slope and x.slope * y.size) + (y.slope and y.slope * x.size)
    return _Term(math.inf if math.isnan(slope) else slope, x.size * y.size)


def _term(node: ast.AST, known: dict[str, _Term]) -> _Term:
    if isinstance(node, ast.Name):
        return known.get(node.id, _Term())
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return _Term(size=abs(node.value))
    if isinstance(node, ast.UnaryOp):
        return _term(node.operand, known)
    if isinstance(node, ast.BinOp):
        return _binary(node.op, _term(node.left, known), _term(node.right, known))
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else None
    terms = [_term(x, known) for x in getattr(node, "args", ast.iter_child_nodes(node))]
    slope = max((term.slope for term in terms), default=0.0)
    if name in _NO_STEEPER or (name == "where" and not terms[0].slope):
        return terms[0] if name == "real" else _Term(slope)
    return _Term(slope and math.inf)


def steepest_slope(hook: BoundHook) -> float:
    """Infinite where there may be a jump, or no bound is known."""
    if (program := hook.code.score) is None:
        return 1.0
    known = {f"real{n}": _Term(size=abs(value)) for n, value in enumerate(hook.reals)}
    known["score"] = _Term(1.0)
    for name, expression in (*program.steps, ("result", program.results[0])):
        known[name] = _term(ast.parse(expression, mode="eval").body, known)
    return known["result"].slope

"""Finds where an expression reads outside a tensor, in the branch that is taken."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from . import algebra as fn
from .algebra import Expr
from .intervals import bounds
from .model import Guard

_BROADCASTING = (fn.POSITIONS["b"], fn.POSITIONS["h"])  # shapes alone settle these


class Fault(NamedTuple):
    """A term's first bad read."""

    occurs: Expr
    tensor: Expr
    axis: Expr
    value: Expr  # of the index

    def only_if(self, condition: Expr) -> "Fault":
        return self._replace(occurs=fn.all_of(condition, self.occurs))


_NO_FAULT = Fault(fn.FALSE, *[fn.number(0)] * 3)


def _first(*faults: Fault) -> Fault:
    result = _NO_FAULT
    for fault in reversed(faults):
        chosen = fn.TRUE if result.occurs is fn.FALSE else fault.occurs
        details = (fn.choose(chosen, *pair) for pair in zip(fault[1:], result[1:], strict=True))
        result = Fault(fn.any_of(fault.occurs, result.occurs), *details)
    return result


def _conditions(expr: Expr) -> list[Expr]:
    """When each operand is evaluated."""
    match expr.name:
        case "where":
            return [fn.TRUE, expr.args[0], fn.opposite(expr.args[0])]
        case "both":
            return [fn.TRUE, expr.args[0]]
        case "either":
            return [fn.TRUE, fn.opposite(expr.args[0])]
    return [fn.TRUE] * len(expr.args)


def always_evaluated(root: Expr) -> set[Expr]:
    reached = {root}
    for expr in reversed(fn.terms(root)):
        if expr in reached:
            pairs = zip(expr.args, _conditions(expr), strict=True)
            reached |= {arg for arg, condition in pairs if condition is fn.TRUE}
    return reached


def _faults(tensors: Sequence[Expr], *roots: Expr) -> dict[Expr, Fault]:
    def rule(expr: Expr, *inner: Fault) -> Fault:
        found = list(map(Fault.only_if, inner, _conditions(expr)))
        for axis, index in enumerate(expr.indices):
            if index not in _BROADCASTING:
                place = fn.number(tensors.index(expr.args[0])), fn.number(axis)
                size = fn.extent(expr.args[0], place[1])
                outside = fn.either(fn.less(index, fn.number(0)), fn.less_equal(size, index))
                found.append(Fault(outside, *place, index))
        return _first(*found)

    return fn.fold(rule, *roots)


def _may_hold(keep: Expr, faults: dict[Expr, Fault]) -> Expr:
    """False only where the key is hidden whatever its bad reads would have given."""

    def rule(expr: Expr, *sides: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
        """(It may be true, it may be false)."""
        if expr.name == "negate":
            return sides[0][1], sides[0][0]
        if expr.name in ("both", "either"):
            true, false = zip(*sides, strict=True)
            if expr.name == "both":
                return fn.all_of(*true), fn.any_of(*false)
            return fn.any_of(*true), fn.all_of(*false)
        bad = faults[expr].occurs
        return fn.any_of(bad, expr), fn.any_of(bad, fn.opposite(expr))

    return fn.fold(rule, keep)[keep][0]


def guard(
    score: Expr, keep: Expr | None, tensors: Sequence[Expr], reals: Collection[Expr]
) -> Guard | None:
    """None if no index can be bad."""
    roots = [score] if keep is None else [keep, score]
    faults = _faults(tensors, *roots)
    fault = _first(*(faults[root] for root in roots))
    if fault.occurs is fn.FALSE:
        return None
    is_safe = bounds(fn.opposite(fault.occurs), reals, "bhijr", {*tensors, *reals, fn.SCORE})[1]
    spoiled = fn.where(fault.occurs, fn.sub(fn.INFINITY, fn.INFINITY), score)
    programs = fn.to_program(is_safe), fn.to_program(*fault), fn.to_program(spoiled)
    if keep is None:
        return Guard(*programs, None, None)
    keep = _may_hold(keep, faults)
    return Guard(*programs, fn.to_program(keep), fn.to_program(*bounds(keep, reals, "hijr")))

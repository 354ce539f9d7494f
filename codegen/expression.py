"""Reads a score or keep expression against an allow-list. Nothing in it is ever evaluated."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

from . import algebra as fn
from .algebra import MAX_INTEGER, POSITIONS, Expr
from .model import Arg
from .signature import identifier
from .source import Node, SpecError, unknown

MAX_LENGTH = 1000
MAX_TERMS = 1000  # after powers, chained comparisons and earlier steps are written out
MAX_DEPTH = 24
MAX_NAMES = 32
RESERVED = (*"bhij", "score", "inf")  # an argument or a named value may hide `r`

_ARITHMETIC = {  # on reals, on integers, and on literals
    ast.Add: (fn.add, fn.plus, operator.add),
    ast.Sub: (fn.sub, fn.minus, operator.sub),
    ast.Mult: (fn.mul, fn.times, operator.mul),
}
_REAL_FUNCTIONS = {
    "exp": fn.exp,
    "log": fn.log,
    "log2": fn.log2,
    "sqrt": fn.sqrt,
    "tanh": fn.tanh,
    "sigmoid": fn.sigmoid,
    "sin": fn.sin,
    "cos": fn.cos,
    "floor": fn.floor,
}
_ARITY = dict.fromkeys([*_REAL_FUNCTIONS, "abs", "int", "float"], 1) | {
    "min": 2,
    "max": 2,
    "where": 3,
}


class Term(NamedTuple):
    expr: Expr
    type: str  # "int", "real" or "bool"
    size: int = 1


class Scope(NamedTuple):
    """What an entry's expressions may name."""

    args: Mapping[str, Arg]
    # Each value of `let`, in terms of the raw score, with the names that it uses. None until read.
    values: Mapping[str, tuple[Term, set[str]] | None]


RAW_SCORE = Term(fn.SCORE, "real")


def argument_symbol(name: str) -> Expr:
    return fn.atom(f"arg_{name}")


def _listed(index: ast.expr) -> list[ast.expr]:
    return index.elts if isinstance(index, ast.Tuple) else [index]


class Reader:
    """Turns one expression into a typed term, and notes the arguments that it uses."""

    def __init__(self, node: Node, scope: Scope, score: Term = RAW_SCORE) -> None:
        self.node, (self.args, self.values), self.score = node, scope, score
        self.used: set[str] = set()
        self.depth = 0

    def fail(self, cause: str) -> SpecError:
        return self.node.error(f"in the expression {self.node.text().strip()[:60]!r}: {cause}")

    def read(self) -> Term:
        text = self.node.text()
        if len(text) > MAX_LENGTH:
            raise self.fail(f"longer than {MAX_LENGTH} characters")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(f"({text}\n)", mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self.fail(getattr(error, "msg", "cannot be parsed")) from None
        return self.term(tree.body)

    def apply(self, function: Callable[..., Expr], kind: str, *operands: Term) -> Term:
        size = 1 + sum(operand.size for operand in operands)
        if size > MAX_TERMS:
            raise self.fail(f"more than {MAX_TERMS} terms when written out")
        return Term(function(*(operand.expr for operand in operands)), kind, size)

    def constant(self, value: object) -> Term:
        if isinstance(value, bool):
            return Term(fn.TRUE if value else fn.FALSE, "bool")
        if isinstance(value, int) and abs(value) <= MAX_INTEGER:
            return Term(fn.number(value), "int")
        if isinstance(value, float):
            return Term(fn.INFINITY if math.isinf(value) else fn.real(fn.number(value)), "real")
        raise self.fail(f"{value!r} is not a real number or an integer within +-2**62")

    def number(self, term: Term) -> Term:
        if term.type != "bool":
            return term
        return self.apply(fn.where, "int", term, self.constant(1), self.constant(0))

    def real(self, term: Term) -> Term:
        return term if term.type == "real" else self.apply(fn.real, "real", self.number(term))

    def integer(self, term: Term, role: str) -> Term:
        if term.type == "real":
            raise self.fail(f"{role} must be an integer; use int(...) or an IntArray argument")
        return self.number(term)

    def condition(self, term: Term) -> Term:
        if term.type == "bool":
            return term
        if term.expr.name != "at":
            raise self.fail("expected a condition, found a number; compare it, as in `x != 0`")
        if term.type == "real":
            raise self.fail(
                "expected a condition, found a Tensor's element; declare a table of bools as a "
                "BoolArray, or compare the element, as in `x != 0`"
            )
        return self.compare(ast.NotEq(), term, self.constant(0))

    def alike(self, x: Term, y: Term) -> tuple[Term, Term]:
        convert = self.real if "real" in (x.type, y.type) else self.number
        return convert(x), convert(y)

    def choose(self, test: Term, x: Term, y: Term) -> Term:
        test = self.condition(test)
        if x.type == y.type == "bool":
            otherwise = self.apply(fn.both, "bool", self.apply(fn.negate, "bool", test), y)
            return self.apply(fn.either, "bool", self.apply(fn.both, "bool", test, x), otherwise)
        x, y = self.alike(x, y)
        return self.apply(fn.where, x.type, test, x, y)

    def term(self, node: ast.expr) -> Term:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.fail(f"nested more than {MAX_DEPTH} levels deep")
        term = self._term(node)
        self.depth -= 1
        return term

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value):
                return self.constant(value)
            case ast.Name(name):
                return self.variable(name)
            case ast.Subscript(ast.Name(name), index):
                return self.element(name, _listed(index))
            case ast.UnaryOp(ast.USub(), operand):
                return self.binary(ast.Sub(), self.constant(0), self.term(operand))
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return self.apply(fn.negate, "bool", self.condition(self.term(operand)))
            case ast.BinOp(left, op, right):
                return self.binary(op, self.term(left), self.term(right))
            case ast.BoolOp(op, values):
                return self.connect(isinstance(op, ast.And), [self.term(v) for v in values])
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [row]):
                found = self.among(self.term(left), row)
                return found if isinstance(op, ast.In) else self.apply(fn.negate, "bool", found)
            case ast.Compare(_, ops) if {*map(type, ops)} & {ast.In, ast.NotIn}:
                raise self.fail(
                    "`in` cannot be part of a chain of comparisons; join them with `and`"
                )
            case ast.Compare(left, ops, rest):
                sides = [self.term(side) for side in (left, *rest)]
                return self.connect(True, list(map(self.compare, ops, sides, sides[1:])))
            case ast.IfExp(test, body, otherwise):
                return self.choose(self.term(test), self.term(body), self.term(otherwise))
            case ast.Call(ast.Name(name), operands, []):
                return self.call(name, operands)
        raise self.fail(f"`{ast.unparse(node)[:40]}` is not allowed")

    def argument(self, name: str, *types: str) -> Arg:
        if name in self.values:
            raise self.fail(f"{name!r} is a named value; only tensors are indexed")
        if name not in self.args:
            raise self.fail(unknown("name", name, [*RESERVED, "r", *self.args, *self.values]))
        arg = self.args[name]
        if arg.type not in types:
            raise self.fail(f"{name!r} is of type {arg.type}; only tensors are indexed, and always")
        self.used.add(name)
        return arg

    def variable(self, name: str) -> Term:
        if name == "score":
            self.used.add(name)
            return self.score
        if name in self.values:
            return self.named_value(name)
        if name in POSITIONS and name not in self.args:
            return Term(POSITIONS[name], "int")
        if name in ("inf", "true", "false"):
            return self.constant(math.inf if name == "inf" else name == "true")
        arg = self.argument(name, "float", "int", "bool")
        term = Term(argument_symbol(name), "real" if arg.type == "float" else "int")
        return self.compare(ast.NotEq(), term, self.constant(0)) if arg.type == "bool" else term

    def named_value(self, name: str) -> Term:
        if (value := self.values[name]) is None:
            raise self.fail(
                f"{name!r} is used before `let` defines it; define it on an earlier line"
            )
        term, used = value
        size = term.size + self.score.size * ("score" in used)
        size = 1 if name in self.used else size  # it is computed once
        self.used |= {name, *used}
        return Term(fn.substitute(term.expr, {fn.SCORE: self.score.expr}), term.type, size)

    def among(self, value: Term, row: ast.expr) -> Term:
        match row:
            case ast.Name(name):
                indices = []
            case ast.Subscript(ast.Name(name), index) if 1 <= len(_listed(index)) <= 3:
                indices = [self.integer(self.term(each), "an index") for each in _listed(index)]
            case _:
                raise self.fail(
                    "`in` searches the last axis of an IntArray, with up to 3 indices for its "
                    "other axes, as in `j // 64 in chosen[b, h, r]`"
                )
        if name in self.args and self.args[name].type != "IntArray":
            raise self.fail(f"`in` searches an IntArray, but {name!r} is a {self.args[name].type}")
        tensor = Term(argument_symbol(self.argument(name, "IntArray").name), "int")
        value = self.integer(value, "the left side of `in`")
        return self.apply(fn.among, "bool", tensor, *indices, value)

    def element(self, name: str, indices: list[ast.expr]) -> Term:
        kind = "real" if self.argument(name, "Tensor", "IntArray").type == "Tensor" else "int"
        if not 1 <= len(indices) <= 4:
            raise self.fail(f"{name!r} needs 1 to 4 indices")
        terms = [self.integer(self.term(index), "an index") for index in indices]
        return self.apply(fn.at, kind, Term(argument_symbol(name), kind), *terms)

    def connect(self, is_and: bool, terms: list[Term]) -> Term:
        result = self.condition(terms[0])
        for term in terms[1:]:
            result = self.apply(
                fn.both if is_and else fn.either, "bool", result, self.condition(term)
            )
        return result

    def compare(self, op: ast.cmpop, x: Term, y: Term) -> Term:
        x, y = self.alike(x, y)
        if isinstance(op, ast.Gt | ast.GtE):
            x, y = y, x
        match op:
            case ast.Lt() | ast.Gt():
                return self.apply(fn.less, "bool", x, y)
            case ast.LtE() | ast.GtE():
                return self.apply(fn.less_equal, "bool", x, y)
            case ast.Eq():
                return self.apply(fn.equal, "bool", x, y)
            case ast.NotEq():
                return self.apply(fn.negate, "bool", self.apply(fn.equal, "bool", x, y))
        raise self.fail("`is` is not allowed")

    def binary(self, op: ast.operator, x: Term, y: Term) -> Term:
        match op:
            case ast.Add() | ast.Sub() | ast.Mult():
                on_reals, on_integers, fold = _ARITHMETIC[type(op)]
                x, y = self.alike(x, y)
                if None not in (x.expr.integer, y.expr.integer):  # C++ would use 32 bits for these
                    return self.constant(fold(x.expr.integer, y.expr.integer))
                return self.apply(on_reals if x.type == "real" else on_integers, x.type, x, y)
            case ast.Div():
                return self.apply(fn.div, "real", self.real(x), self.real(y))
            case ast.FloorDiv() | ast.Mod():
                x, y = (self.integer(term, "an operand of // or %") for term in (x, y))
                return self.apply(fn.mod if isinstance(op, ast.Mod) else fn.floordiv, "int", x, y)
            case ast.BitAnd() | ast.BitOr():
                return self.connect(isinstance(op, ast.BitAnd), [x, y])
            case ast.Pow():
                return self.power(x, y)
        raise self.fail(f"the operator {type(op).__name__} is not allowed")

    def power(self, base: Term, exponent: Term) -> Term:
        if (count := exponent.expr.integer) is None or abs(count) > 64:
            logarithm = self.apply(fn.log, "real", self.real(base))
            return self.apply(fn.exp, "real", self.binary(ast.Mult(), logarithm, exponent))
        result = self.constant(1)
        for step in range(abs(count)):
            result = self.binary(ast.Mult(), result, base) if step else base
        return result if count >= 0 else self.binary(ast.Div(), self.constant(1), result)

    def call(self, name: str, operands: list[ast.expr]) -> Term:
        if name not in _ARITY:
            raise self.fail(unknown("function", name, _ARITY))
        if len(operands) != _ARITY[name]:
            raise self.fail(f"{name} takes {_ARITY[name]} argument(s), not {len(operands)}")
        terms = [self.term(operand) for operand in operands]
        x = terms[0]
        match name:
            case "where":
                return self.choose(*terms)
            case "min" | "max":
                x, y = self.alike(*terms)
                return self.apply(fn.minimum if name == "min" else fn.maximum, x.type, x, y)
            case "abs":
                return self.apply(fn.absolute, self.number(x).type, self.number(x))
            case "int":
                return self.apply(fn.trunc, "int", x) if x.type == "real" else self.number(x)
            case "float":
                return self.real(x)
        return self.apply(_REAL_FUNCTIONS[name], "real", self.real(x))


def read_scope(args: Mapping[str, Arg], let: Node | None) -> Scope:
    """A value of `let` may use those before it."""
    nodes = {} if let is None else let.fields()
    values: dict[str, tuple[Term, set[str]] | None] = dict.fromkeys(nodes)
    scope = Scope(args, values)
    for count, (name, node) in enumerate(nodes.items()):
        if count == MAX_NAMES:
            raise node.error(f"`let` may name {MAX_NAMES} values at most")
        if identifier(node, name) in (*RESERVED, "true", "false", *args):
            raise node.error(f"{name!r} is already an argument or a variable; rename the value")
        reader = Reader(node, scope)
        values[name] = reader.read(), reader.used
    return scope

"""Compiles an entry's `score` and `keep` steps to hooks, with derivatives and tile bounds."""

import itertools
import math
from collections.abc import Mapping, Sequence

import sympy

from . import algebra as fn
from .algebra import Expr
from .expression import POSITIONS, RESERVED, Reader, Term, argument_symbol
from .intervals import tile_bounds
from .model import TENSOR_TYPES, Arg, Hook, HookTensor, Program, Variant
from .source import Node

MAX_STEPS = 8
MAX_OPTIONAL_GROUPS = 4  # each doubles the number of hooks
MAX_TENSORS = MAX_SCALARS = 8
_RAW_SCORE = Term(fn.SCORE, "real")


def _reads(*exprs: Expr) -> list[Expr]:
    """Every tensor read, in a fixed order."""
    found = (part for expr in exprs for part in sympy.preorder_traversal(expr))
    return list(dict.fromkeys(part for part in found if part.func is fn.at))


def _tensor(node: Node, arg: Arg, reads: list[Expr]) -> HookTensor:
    indices = [read.args[1:] for read in reads if read.args[0] == argument_symbol(arg.name)]
    if len({len(index) for index in indices}) > 1:
        raise node.error(f"{arg.name!r} is indexed with different numbers of indices")
    axes = tuple(
        "".join(name for name in POSITIONS if sympy.Symbol(name) in axis)
        for axis in zip(*indices, strict=True)
    )
    return HookTensor(arg.name, arg.type == "Tensor", axes)


def _score_grad(score: Expr, real_tensors: Mapping[Expr, int]) -> tuple[Program, tuple[int, ...]]:
    results, scatters = [fn.GRAD * score.diff(fn.SCORE)], []
    element = sympy.Dummy()
    for read in _reads(score):
        if read.args[0] in real_tensors:
            slope = score.xreplace({read: element}).diff(element).xreplace({element: read})
            results += [fn.as_real(fn.GRAD * slope), *read.args[1:]]
            scatters.append(real_tensors[read.args[0]])
    return fn.to_program(fn.as_real(results[0]), *results[1:]), tuple(scatters)


def _hook(steps: Sequence[tuple[bool, Node]], args: Mapping[str, Arg]) -> Hook:
    score, keep, used = _RAW_SCORE, None, set()
    for is_keep, node in steps:
        reader = Reader(node, args, score)
        term = reader.read()
        used |= reader.used
        if not is_keep:
            score = reader.real(term)
        elif "score" in reader.used:  # no tile can be skipped before its scores are known
            hidden = reader.apply(fn.sub, "real", reader.constant(0.0), reader.constant(math.inf))
            score = reader.choose(term, score, hidden)
        else:
            keep = reader.connect(True, [term] if keep is None else [keep, term])

    def named(*types: str) -> list[Arg]:
        return [arg for arg in args.values() if arg.name in used and arg.type in types]

    reals, ints, tensors = named("float"), named("int", "bool"), named(*TENSOR_TYPES)
    node = steps[0][1]
    if len(tensors) > MAX_TENSORS or max(len(reals), len(ints)) > MAX_SCALARS:
        raise node.error(f"expressions may use {MAX_TENSORS} tensors, floats and integers at most")
    slots = {
        argument_symbol(arg.name): sympy.Symbol(f"{prefix}{number}")
        for prefix, group in (("real", reals), ("int", ints), ("tensor", tensors))
        for number, arg in enumerate(group)
    }
    reads = _reads(score.expr, *([] if keep is None else [keep.expr]))
    real_tensors = {
        sympy.Symbol(f"tensor{n}"): n for n, arg in enumerate(tensors) if arg.type == "Tensor"
    }

    score_program = score_grad = keep_program = bounds = None
    scatters: tuple[int, ...] = ()
    if score.expr != fn.SCORE:
        score_program = fn.to_program(score.expr.xreplace(slots))
        score_grad, scatters = _score_grad(score.expr.xreplace(slots), real_tensors)
    if keep is not None:
        real_symbols = {*real_tensors, *(slots[argument_symbol(arg.name)] for arg in reals)}
        keep_program = fn.to_program(keep.expr.xreplace(slots))
        bounds = fn.to_program(*tile_bounds(keep.expr.xreplace(slots), real_symbols))
    return Hook(
        tuple(arg.name for arg in reals),
        tuple(arg.name for arg in ints),
        tuple(_tensor(node, arg, reads) for arg in tensors),
        *(score_program, score_grad, scatters, keep_program, bounds),
    )


def compile_variant(fields: Mapping[str, Node], arguments: Sequence[Arg]) -> Variant:
    """A step applies to the calls in which every optional argument that it names is given."""
    args = {arg.name: arg for arg in arguments}
    steps = [
        (key == "keep", node)
        for key in ("score", "keep")
        for node in (fields[key].items() if key in fields else [])
    ]
    first = fields.get("score") or fields["keep"]
    if not 1 <= len(steps) <= MAX_STEPS:
        raise first.error(f"an entry takes 1 to {MAX_STEPS} expressions")
    for name in RESERVED:
        if name in args:
            raise fields["args"].error(f"{name!r} is a variable of the expressions; rename it")

    needs = []
    for _, node in steps:
        reader = Reader(node, args, _RAW_SCORE)
        reader.read()
        needs.append(frozenset(n for n in reader.used if n in args and args[n].optional))
    groups = [group for group in dict.fromkeys(needs) if group]
    if len(groups) > MAX_OPTIONAL_GROUPS:
        raise first.error(f"at most {MAX_OPTIONAL_GROUPS} expressions may use optional arguments")
    cases = {
        tuple(name for name in args if any(name in group for group in chosen))
        for count in range(len(groups) + 1)
        for chosen in itertools.combinations(groups, count)
    }
    hooks = []
    for given in sorted(cases, key=lambda names: (-len(names), names)):
        active = [step for step, need in zip(steps, needs, strict=True) if need <= set(given)]
        if active:
            hooks.append((given, _hook(active, args)))
    return Variant(tuple(hooks))

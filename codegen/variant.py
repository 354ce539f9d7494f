"""Compiles an entry's `score` and `keep` steps to hooks, with derivatives and tile bounds."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from . import algebra as fn
from .algebra import POSITIONS, Expr
from .expression import RAW_SCORE, RESERVED, Reader, Scope, argument_symbol, read_scope
from .guards import always_evaluated, guard
from .intervals import bounds
from .model import TENSOR_TYPES, Arg, Hook, HookTensor, Program, Variant
from .source import Node

MAX_STEPS = 8
MAX_OPTIONAL_GROUPS = 4  # each doubles the number of hooks
MAX_TENSORS = MAX_SCALARS = 8


def _reads(*exprs: Expr) -> list[Expr]:
    """Every tensor read, in a fixed order."""
    return [expr for expr in fn.terms(*exprs) if expr.name in ("at", "among")]


def _tensor(
    node: Node, arg: Arg, reads: list[Expr], certain: Collection[Expr], is_searched: bool
) -> HookTensor:
    """`reads` are this tensor's. Those that are not `certain` may keep `i` and `j` within it."""
    if len({len(read.args) for read in reads}) > 1:
        raise node.error(f"{arg.name!r} is indexed with different numbers of indices")
    axes = tuple(
        "".join(
            name
            for name, position in POSITIONS.items()
            if any(
                read.indices[axis : axis + 1] == (position,) and (name in "bh" or read in certain)
                for read in reads
            )
        )
        for axis in range(len(reads[0].args) - 1)
    )
    return HookTensor(arg.name, arg.type == "Tensor", axes, is_searched)


def _score_grad(score: Expr, real_tensors: Mapping[Expr, int]) -> tuple[Program, tuple[int, ...]]:
    results, scatters = [fn.product(fn.GRAD, fn.slope(score, fn.SCORE))], []
    for read in _reads(score):
        if read.args[0] in real_tensors:
            results += [fn.product(fn.GRAD, fn.slope(score, read)), *read.args[1:]]
            scatters.append(real_tensors[read.args[0]])
    return fn.to_program(*results), tuple(scatters)


def _programs(
    node: Node, score: Expr, keep: Expr | None, scalars: Collection[Expr], tensors: Sequence[Arg]
) -> tuple[Any, ...]:
    """A hook's fields from `tensors` on. `scalars` are the real ones."""
    slots = [fn.atom(f"tensor{n}") for n in range(len(tensors))]
    real_tensors = {slots[n]: n for n, arg in enumerate(tensors) if arg.type == "Tensor"}
    reals = {*scalars, *real_tensors}
    scoring: tuple[Any, ...] = (None, None, ())
    if score is not fn.SCORE:
        scoring = (fn.to_program(score), *_score_grad(score, real_tensors))
    covers = () if keep is None else bounds(keep, reals, "hijr")
    keeping = (None, None) if keep is None else (fn.to_program(keep), fn.to_program(*covers))
    searched = {
        expr.args[0]
        for expr in fn.terms(*covers)
        if expr.name in ("lowest", "highest") and expr.args[-2] is not expr.args[-1]
    }
    reads, certain = _reads(score, keep or score), always_evaluated(keep or score)
    specs = tuple(
        _tensor(node, arg, [r for r in reads if r.args[0] is slot], certain, slot in searched)
        for arg, slot in zip(tensors, slots, strict=True)
    )
    return specs, *scoring, *keeping, guard(score, keep, slots, reals)


def _hook(steps: Sequence[tuple[bool, Node]], scope: Scope) -> Hook:
    score, keep, used = RAW_SCORE, None, set()
    for is_keep, node in steps:
        reader = Reader(node, scope, score)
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
        return [arg for arg in scope.args.values() if arg.name in used and arg.type in types]

    # A step that leaves out `score` drops what the steps before it read.
    read = {expr.args[0] for expr in _reads(score.expr, (keep or score).expr)}
    tensors = [arg for arg in named(*TENSOR_TYPES) if argument_symbol(arg.name) in read]
    reals, ints, node = named("float"), named("int", "bool"), steps[0][1]
    if len(tensors) > MAX_TENSORS or max(len(reals), len(ints)) > MAX_SCALARS:
        raise node.error(f"expressions may use {MAX_TENSORS} tensors, floats and integers at most")
    slots = {
        argument_symbol(arg.name): fn.atom(f"{prefix}{number}")
        for prefix, group in (("real", reals), ("int", ints), ("tensor", tensors))
        for number, arg in enumerate(group)
    }
    kept = None if keep is None else fn.substitute(keep.expr, slots)
    scalars = [slots[argument_symbol(arg.name)] for arg in reals]
    return Hook(
        tuple(arg.name for arg in reals),
        tuple(arg.name for arg in ints),
        *_programs(node, fn.substitute(score.expr, slots), kept, scalars, tensors),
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

    scope, needs = read_scope(args, fields.get("let")), []
    for _, node in steps:
        reader = Reader(node, scope)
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
            hooks.append((given, _hook(active, scope)))
    return Variant(tuple(hooks))

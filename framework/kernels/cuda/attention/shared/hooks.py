"""Prints a hook's programs as C++, on top of `hook_primitives.cuh`, and packs its arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any

from framework.base.dtypes import ACCUMULATOR
from framework.base.hooks import Hook, Program
from framework.kernels.cuda.host.structs import I64, Pointer, Real, Struct, members_in_cpp
from framework.kernels.hook_operands import operands_of
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

_MOST_SCORES_WITHOUT_SUMMARIES = 2**26  # in a head; making them takes a dozen launches
_NO_HOOK = Hook((), (), (), None, None, (), None, None)
_PAIR = "i64 b, i64 h, i64 i, i64 r, i64 j"
_BOX = "i64 b, i64 h_lo, i64 h_hi, i64 i_lo, i64 i_hi, i64 r_lo, i64 r_hi, i64 j_lo, i64 j_hi"


class Tensor(Struct):
    data: Annotated[Pointer, "const T*"]
    summary: Annotated[Pointer, "const T*"]  # see kernels/summaries.py; null in a short call
    sizes: Annotated[Sequence[int], "i64[kRank + 1]"]  # one spare, for rank 0


@functools.cache
def _struct_of(hook: Hook) -> type[Struct]:
    members: dict[str, Any] = {f"real{n}": Real for n in range(len(hook.reals))}
    members |= {f"int{n}": I64 for n in range(len(hook.ints))}
    for n, tensor in enumerate(hook.tensors):
        spelling = f"Tensor<{'Real' if tensor.is_real else 'i64'}, {len(tensor.axes)}>"
        members[f"tensor{n}"] = Annotated[Tensor, spelling]
    body = {"__annotations__": members | {"never_empty": I64}, "never_empty": 0}
    return type("Arguments", (Struct,), body, is_shared=False)


def _scatter_lines(hook: Hook, program: Program) -> list[str]:
    results, lines = iter(program.results[1:]), []
    for slot, number in enumerate(hook.scatters):
        amount = next(results)
        operands = [f"tensor{number}", *(next(results) for _ in hook.tensors[number].axes)]
        lines.append(f"scatter({slot}, flat_index({', '.join(operands)}), {amount});")
    return lines


def _function(hook: Hook, signature: str, program: Program, *ending: str) -> str:
    names = [member.name for member in _struct_of(hook).members[:-1]]
    lines = [
        *(f"[[maybe_unused]] const auto& {name} = given.{name};" for name in names),
        *(f"const auto {name} = {expression};" for name, expression in program.steps),
        *ending,
    ]
    return "\n  ".join([f"INLINE {signature} {{", *lines]) + "\n}"


@functools.cache
def header(hook: Hook | None) -> str:
    """`hook_programs.cuh`. A program that the hook lacks changes and hides nothing."""
    hook = hook or _NO_HOOK
    score = hook.score or Program((), ("score",))
    grad = hook.score_grad or Program((), ("grad",))
    keep = hook.keep or Program((), ("true",))
    bounds = hook.bounds or Program((), ("true", "false"))
    given = "const Arguments& given"
    members = "".join(f"  {line}\n" for line in members_in_cpp(_struct_of(hook)))
    return "\n".join(
        [
            '#pragma once\n#include "hook_primitives.cuh"\nnamespace hook {',
            f"constexpr bool kRescores = {str(hook.score is not None).lower()};",
            f"constexpr bool kHides = {str(hook.keep is not None).lower()};",
            f"constexpr int kScatters = {len(hook.scatters)};",
            f"struct Arguments {{\n{members}}};",
            _function(
                hook,
                f"Real rescore({given}, {_PAIR}, Real score)",
                score,
                f"return {score.results[0]};",
            ),
            "template <class Scatter>",
            _function(
                hook,
                f"Real score_grad({given}, {_PAIR}, Real score, Real grad, Scatter scatter)",
                grad,
                *_scatter_lines(hook, grad),
                f"return {grad.results[0]};",
            ),
            _function(hook, f"bool keeps({given}, {_PAIR})", keep, f"return {keep.results[0]};"),
            _function(
                hook,
                f"Cover bounds({given}, {_BOX})",
                bounds,
                f"return {{bool({bounds.results[0]}), bool({bounds.results[1]})}};",
            ),
            "}  // namespace hook\n",
        ]
    )


def arguments(program: Builder, problem: Problem) -> Struct:
    """A `hook::Arguments`."""
    if (hook := problem.hook) is None:
        return _struct_of(_NO_HOOK)()
    is_long = math.prod(problem.sizes[1:]) > _MOST_SCORES_WITHOUT_SUMMARIES
    operands = operands_of(program, hook, ACCUMULATOR[problem.query.dtype], is_long)
    tensors = [Tensor(data=x, summary=summary, sizes=(*x.shape, 0)) for x, summary in operands]
    groups: dict[str, Sequence[Any]] = {"real": hook.reals, "int": hook.ints, "tensor": tensors}
    named = {f"{kind}{n}": x for kind, group in groups.items() for n, x in enumerate(group)}
    return _struct_of(hook.code)(**named)

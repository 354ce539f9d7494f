"""Prints a hook's programs as C++, on top of `hook_primitives.cuh`, and packs its arguments."""

import functools
import math

from framework.base.dtypes import ACCUMULATOR
from framework.base.hooks import Hook, Program
from framework.kernels.cuda.host.arguments import Temporaries, Words, real
from framework.kernels.lowering.problem import Problem
from framework.kernels.summaries import summary

_MOST_SCORES_WITHOUT_SUMMARIES = 2**26  # in a head; making them takes a dozen launches
_NO_HOOK = Hook((), (), (), None, None, (), None, None)
_PAIR = "i64 b, i64 h, i64 i, i64 j"
_BOX = "i64 b, i64 h_lo, i64 h_hi, i64 i_lo, i64 i_hi, i64 j_lo, i64 j_hi"


def _members(hook: Hook) -> list[tuple[str, str]]:
    tensors = [f"Tensor<{'Real' if t.is_real else 'i64'}, {len(t.axes)}>" for t in hook.tensors]
    return [
        *(("alignas(8) Real", f"real{n}") for n in range(len(hook.reals))),
        *(("i64", f"int{n}") for n in range(len(hook.ints))),
        *((kind, f"tensor{n}") for n, kind in enumerate(tensors)),
    ]


def _scatter_lines(hook: Hook, program: Program) -> list[str]:
    results, lines = iter(program.results[1:]), []
    for slot, number in enumerate(hook.scatters):
        amount = next(results)
        operands = [f"tensor{number}", *(next(results) for _ in hook.tensors[number].axes)]
        lines.append(f"scatter({slot}, flat_index({', '.join(operands)}), {amount});")
    return lines


def _function(hook: Hook, signature: str, program: Program, *ending: str) -> str:
    lines = [
        *(f"[[maybe_unused]] const auto& {name} = given.{name};" for _, name in _members(hook)),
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
    members = "".join(f"  {kind} {name};\n" for kind, name in _members(hook))
    return "\n".join(
        [
            '#pragma once\n#include "hook_primitives.cuh"\nnamespace hook {',
            f"constexpr bool kRescores = {str(hook.score is not None).lower()};",
            f"constexpr bool kHides = {str(hook.keep is not None).lower()};",
            f"constexpr int kScatters = {len(hook.scatters)};",
            f"struct Arguments {{\n{members}  i64 never_empty;\n}};",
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


def arguments(problem: Problem, temporaries: Temporaries) -> Words:
    """A `hook::Arguments`."""
    if (hook := problem.hook) is None:
        return (0,)
    dtype, device = ACCUMULATOR[problem.query.dtype], temporaries.device
    is_long = math.prod(problem.sizes[1:]) > _MOST_SCORES_WITHOUT_SUMMARIES
    words = [*(real(value, dtype) for value in hook.reals), *hook.ints]
    on_device = hook._replace(tensors=tuple(map(temporaries.on_device, hook.tensors)))
    for spec, tensor in zip(hook.code.tensors, on_device.operands(device, dtype), strict=True):
        levels = summary(device.xp, tensor) if is_long and spec.is_searched else None
        addresses = (0 if x is None else temporaries.hold(x).data.ptr for x in (tensor, levels))
        words += (*addresses, *tensor.shape, 0)
    return (*words, 0)

"""Wraps a hook's programs in loops over a patch, as `@native` functions."""

import ast
import functools
import math
import textwrap
from types import ModuleType

from framework.base.hooks import Hook, Program
from framework.kernels.cpu.attention import hook_terms
from framework.kernels.cpu.attention.records import HOOK_SLOTS, HookOperand
from framework.kernels.cpu.simd import build, elementary, memory
from framework.kernels.cpu.simd import vectors as simd
from framework.kernels.cpu.simd.language import inline, native

_NO_HOOK = Hook((), (), (), None, None, (), None, None)

_COLUMN = """
@native
def {name}(job, work, tile, lane):
{operands}
    b, h = work.sequence, lane_heads(tile.first_head, load(tile.head + lane))
    index, scores, raw_scores, grads = work.index, work.scores, work.raw_scores, work.score_grads
    r = load(tile.row + lane)
    i, j = r + work.offset, index[work.key0]
{hoisted}
    for n in range(work.key0, work.key1):
        j, cell = index[n], n * build.TILE + lane
{body}
"""
_BOUNDS = """
@native
def bounds(job, work, heads, rows, keys):
{operands}
    b, (h_lo, h_hi), (r_lo, r_hi), (j_lo, j_hi) = work.sequence, heads, rows, keys
    i_lo, i_hi = r_lo + work.offset, r_hi + work.offset
{body}
"""


class _TensorReads(ast.NodeTransformer):
    """Spells the calls that take a tensor with four axes and a typed pointer."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name not in ("at", "extent", "lowest", "highest", "among", "some_among", "all_among"):
            return node
        tensor, *indices = map(ast.unparse, node.args)
        spec = self.hook.tensors[int(tensor.removeprefix("tensor"))]
        if name == "extent":
            text = f"{tensor}.size{int(indices[0]) + 4 - len(spec.axes)}"
        elif name == "at":
            pointer = f"{'reals' if spec.is_real else 'ints'}_at({tensor}.data)"
            text = f"read({pointer}, {_flat(tensor, indices)})"
        elif name == "among":
            text = f"among({tensor}, {_flat(tensor, [*indices[:-1], '0'])}, {indices[-1]})"
        else:
            box = ", ".join(["0"] * (8 - len(indices)) + indices)
            text = f"{name}({tensor}, corners(({box})))"
        return ast.parse(text, mode="eval").body


def _flat(tensor: str, indices: list[str]) -> str:
    return f"flat({tensor}, {', '.join(['0'] * (4 - len(indices)) + indices)})"


def _indented(lines: list[str], levels: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * levels)


def _names(expression: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}


def _placed(program: Program) -> tuple[list[str], list[str]]:
    """The lines before the loop over keys, and those in it.

    Neighbouring keys mostly look for the same value in the same rows, so `among` keeps its answer.
    """
    by_key, by_score = {"j"}, {"score", "grad"}
    before, inside = [], []
    for step, expression in program.steps:
        line, names = f"{step} = {expression}", _names(expression)
        if names & by_score:
            by_score.add(step)
            inside.append(line)
            continue
        before.append(line)  # LLVM drops those that only the loop needs
        if not names & by_key:
            continue
        by_key.add(step)
        match ast.parse(expression, mode="eval").body:
            case ast.Call(ast.Name("among"), [_, *operands]):
                texts = {f"{step}_for{n}": ast.unparse(x) for n, x in enumerate(operands)}
                notes = [f"{name} = {text}" for name, text in texts.items()]
                changed = " or ".join(f"any_lane({name} != {text})" for name, text in texts.items())
                before += notes
                inside.append(f"if {changed}: {'; '.join([line, *notes])}")
            case _:
                inside.append(line)
    return before, inside


def _source(hook: Hook) -> str:
    size = 8 * len(HookOperand._fields)
    operands = [
        *(f"real{n} = real(doubles_at(job.hook)[{n}])" for n in range(len(hook.reals))),
        *(f"int{n} = ints_at(job.hook)[{HOOK_SLOTS + n}]" for n in range(len(hook.ints))),
        *(
            f"tensor{n} = operand_at(job.hook + {16 * HOOK_SLOTS + size * n})"
            for n in range(len(hook.tensors))
        ),
    ]

    def spelt(line: str) -> str:
        return ast.unparse(_TensorReads(hook).visit(ast.parse(line)))

    def column(name: str, program: Program | None, first: list[str], last: list[str]) -> str:
        if program is None:
            return f"@inline\ndef {name}(job, work, tile, lane):\n    pass\n"
        hoisted, steps = ([*map(spelt, lines)] for lines in _placed(program))
        body = _indented([*first, *steps, *map(spelt, last)], 2)
        return _COLUMN.format(
            name=name, operands=_indented(operands, 1), hoisted=_indented(hoisted, 1), body=body
        )

    def result(program: Program | None) -> str:
        return program.results[0] if program else ""

    # A hidden score has no gradient, even where the expression's slope is not finite.
    results = iter(hook.score_grad.results if hook.score_grad else ("",))
    gradients = [f"store(grads + cell, where(grad != 0, {next(results)}, 0))"]
    for number in hook.scatters:
        amount, indices = next(results), [next(results) for _ in hook.tensors[number].axes]
        index = _flat(f"tensor{number}", indices)
        gradients.append(f"scatter(work, tensor{number}, {index}, where(grad != 0, {amount}, 0))")
    kept = f"where({result(hook.keep)}, load(scores + cell), -math.inf)"
    bounds = hook.bounds or Program((), ("true", "true"))
    verdict = f"return any_lane({bounds.results[0]}), all_lanes({bounds.results[1]})"
    return "\n".join(
        (
            column(
                "score",
                hook.score,
                ["score = load(scores + cell)"],
                [f"store(scores + cell, {result(hook.score)})"],
            ),
            column(
                "score_grad",
                hook.score_grad,
                ["score, grad = load(raw_scores + cell), load(grads + cell)"],
                gradients,
            ),
            column(
                "keep",
                hook.keep,
                [],
                [f"store(scores + cell, {kept})"],
            ),
            _BOUNDS.format(
                operands=_indented(operands, 1),
                body=_indented(
                    [*(spelt(f"{n} = {e}") for n, e in bounds.steps), spelt(verdict)], 1
                ),
            ),
        )
    )


@functools.cache
def compile_hook(hook: Hook | None) -> ModuleType:
    """`score`, `score_grad` and `keep` act on one vector of lanes, and `bounds` on a box."""
    module = ModuleType(__name__)
    for vocabulary in (simd, memory, elementary, hook_terms):
        vars(module).update({k: v for k, v in vars(vocabulary).items() if not k.startswith("_")})
    vars(module).update(
        build=build, math=math, native=native, inline=inline, true=True, false=False
    )
    vars(module)["CHANGES_SCORES"] = hook is not None and hook.score is not None
    vars(module)["HIDES"] = hook is not None and hook.keep is not None
    exec(_source(hook or _NO_HOOK), vars(module))  # codegen printed the expressions in this text
    return module

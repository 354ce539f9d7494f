"""The axes along which a call's slices are independent, so that `vmap` can join many calls."""

import ast
from collections import defaultdict
from collections.abc import Collection

from .model import TENSOR_TYPES, Op, Variant
from .source import Node

Axes = tuple[tuple[str, int], ...]
_ATTENTION_AXES = {"query": -4, "key": -4, "value": -4, "mask": -4, "kv_lens": -1, "q_offset": -1}


def parse_batch_axes(node: Node, op: Op) -> Axes:
    names = [arg.name for arg in op.args if arg.type in TENSOR_TYPES]
    fields = node.fields(names, required=(op.data_type,))
    if any(output.inplace for output in op.outputs):
        raise node.error("an op that writes in place cannot join the slices of its tensors")
    for field in fields.values():
        if field.typed(int) >= 0:
            raise field.error(f"count the axis from the end, as -1 or less; found {field.text()}")
    return tuple((name, field.typed(int)) for name, field in fields.items())


def _is_b(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "b"


def variant_batch_axes(variant: Variant, names: Collection[str]) -> Axes:
    """There are none unless `b` only picks each tensor's slice, on the same axis at each read."""
    found: defaultdict[str, set[int | None]] = defaultdict(set)
    found.update((name, {axis}) for name, axis in _ATTENTION_AXES.items() if name in names)
    for _, hook in variant.hooks:
        tensors = {f"tensor{number}": tensor.name for number, tensor in enumerate(hook.tensors)}
        for program in filter(None, (hook.score, hook.keep)):
            code = "\n".join([*(text for _, text in program.steps), *program.results])
            nodes = list(ast.walk(ast.parse(code)))
            other_uses = sum(map(_is_b, nodes))
            for node in nodes:
                if isinstance(node, ast.Call) and ast.unparse(node.func) in ("at", "among"):
                    tensor, *indices = node.args
                    if ast.unparse(node.func) == "among":  # it searches the last axis for a value
                        indices[-1] = ast.Slice()
                    axes = [n for n, index in enumerate(indices, -len(indices)) if _is_b(index)]
                    found[tensors[ast.unparse(tensor)]].update(axes or [None])
                    other_uses -= len(axes)
            if other_uses:
                return ()
    if any(len(axes) > 1 for axes in found.values()):
        return ()
    return tuple((name, axis) for name, (axis,) in found.items() if axis is not None)

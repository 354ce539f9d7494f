"""Prints the generated module: one registry record and one typed function for each op."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from .model import Arg, Op

_WIDTH = 100
_ANNOTATIONS = {
    "IntArray": "Tensor",
    "int[]": "list[int] | tuple[int, ...]",
    "float[]": "list[float] | tuple[float, ...]",
    "Window": "int | tuple[int | None, int | None]",
}
_HOOK_RECORDS = ("Variant", "Hook", "HookTensor", "Guard", "Program")


def _members(value: Any) -> tuple[str, list[tuple[str, Any]], str]:
    """A container's opening text, its (label, member) pairs, and its closing text."""
    if isinstance(value, dict):
        return "{", [(f"{key!r}: ", member) for key, member in value.items()], "}"
    if isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        return opening, [("", member) for member in value], closing
    name = type(value).__name__
    members = [
        (f"{field.name}=", getattr(value, field.name))
        for field in dataclasses.fields(value)
        if not field.metadata and getattr(value, field.name) != field.default
    ]
    return f"{'_hooks' if name in _HOOK_RECORDS else '_registry'}.{name}(", members, ")"


def literal(value: Any, indent: int | None = None) -> str:
    """Python text for `value`. With an indent, what is too long for one line is spread out."""
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "1e999").replace("nan", "1e999 * 0")
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    opening, members, closing = _members(value)
    body = ", ".join(label + literal(member) for label, member in members)
    line = opening + body + ("," if opening == "(" and len(members) == 1 else "") + closing
    is_flat = isinstance(value, dict) or all(isinstance(member, str) for _, member in members)
    if indent is None or is_flat or indent + len(line) <= _WIDTH:
        return line
    inner = " " * (indent + 4)
    lines = "".join(f"{inner}{label}{literal(member, indent + 4)},\n" for label, member in members)
    return f"{opening}\n{lines}{' ' * indent}{closing}"


def _parameter(arg: Arg) -> str:
    annotation = _ANNOTATIONS.get(arg.type, arg.type) + (" | None" if arg.optional else "")
    return f"{arg.name}: {annotation}" + (f" = {literal(arg.default)}" if arg.has_default else "")


def _return_annotation(op: Op) -> str:
    always = sum(not output.intermediate and output.when is None for output in op.outputs)
    several = "list[Tensor]" if op.returns_list else "tuple[Tensor, ...]"
    if any(output.when for output in op.outputs):
        return f"Tensor | {several}"
    return "Tensor" if always == 1 else several


def signature(op: Op) -> str:
    lines = [_parameter(arg) for arg in op.public_args]
    positional = sum(not arg.keyword_only for arg in op.public_args)
    if positional < len(lines):
        lines.insert(positional, "*")
    parameters = "".join(f"    {line},\n" for line in lines)
    return f"{op.name}(\n{parameters}) -> {_return_annotation(op)}"


def _docstring(text: str) -> str:
    def escape(character: str) -> str:
        if character == '"':
            return '\\"'
        return character if character in "\n'" else repr(character)[1:-1]

    first, *rest = "".join(map(escape, text)).split("\n")
    body = "".join(f"\n    {line}".rstrip(" ") for line in rest)
    return f'    """{first}{body}\n    """\n' if rest else f'    """{first}"""\n'


def _definition(op: Op) -> str:
    arguments = f"[{', '.join(arg.name for arg in op.public_args)}]"
    record = f"_op_{op.name}"
    return (
        f"{record} = {literal(op, 0)}\n\n\n"
        f"@_registry.declares({record})\ndef {signature(op)}:\n"
        f"{_docstring(op.doc) if op.doc else ''}"
        f"    return _call({record}, {arguments})\n"
    )


def emit_module(ops: Sequence[Op], spec_name: str) -> str:
    uses_hooks = any(op.variant for op in ops)
    header = (
        f"# Generated from {spec_name!r}. Edit the spec, not this file.\n"
        "from __future__ import annotations\n\n"
        "from framework.base import registry as _registry\n"
        "from framework.runtime.dispatch import call as _call\n"
        "from framework.base.dtypes import Tensor\n"
        + ("from framework.base import hooks as _hooks\n" if uses_hooks else "")
        + "\n__all__ = [\n"
        + "".join(f"    {name!r},\n" for name in sorted(op.name for op in ops))
        + "]\n"
    )
    return "\n\n".join([header, *map(_definition, ops)])

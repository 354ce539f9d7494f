"""Prints the generated module: one registry record and one typed function for each op."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .model import Arg, Function, Kernel, Kernels, Op, Program

FORMAT = 2  # `framework.generated` refuses any other than its own
_WIDTH, _RECORD_WIDTH = 100, 160  # people read the functions, and seldom the records
_ANNOTATIONS = {
    "IntArray": "Tensor",
    "FloatArray": "Tensor",
    "Tensor[]": "list[Tensor] | tuple[Tensor, ...]",
    "int[]": "list[int] | tuple[int, ...]",
    "float[]": "list[float] | tuple[float, ...]",
    "Window": "int | tuple[int | None, int | None]",
}


@dataclasses.dataclass(frozen=True)
class _Name:
    """Stands for a value that the module has already defined."""

    text: str


def _members(value: Any) -> tuple[str, list[tuple[str, Any]], str]:
    """A container's opening text, its (label, member) pairs, and its closing text."""
    if isinstance(value, dict):
        return "{", [(f"{key!r}: ", member) for key, member in value.items()], "}"
    if isinstance(value, tuple) and value and isinstance(value[0], Arg):
        return "_g.args(", [("", f"{x.type}{'?' * x.optional} {x.name}") for x in value], ")"
    if isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        return opening, [("", member) for member in value], closing
    fields = [field for field in dataclasses.fields(value) if not field.metadata]
    is_small = sum(field.default is dataclasses.MISSING for field in fields) <= 3
    members = [
        ("" if is_small and field.default is dataclasses.MISSING else f"{field.name}=", member)
        for field in fields
        if (member := getattr(value, field.name)) != field.default
    ]
    return f"_g.{type(value).__name__}(", members, ")"


def _packed(items: Iterable[str], indent: int, width: int = _WIDTH) -> str:
    """As many items on each line as fit. One that spans lines has them to itself."""
    lines: list[str] = []
    for item in items:
        if lines and "\n" not in lines[-1] + item and len(f"{lines[-1]} {item},") <= width:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{' ' * indent}{item},")
    return "".join(f"{line}\n" for line in lines)


def literal(value: Any, indent: int | None = None) -> str:
    """Python text for `value`. With an indent, what is too long for one line is spread out."""
    if isinstance(value, _Name):
        return value.text
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "1e999").replace("nan", "1e999 * 0")
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    opening, members, closing = _members(value)
    body = ", ".join(label + literal(member) for label, member in members)
    line = opening + body + ("," if opening == "(" and len(members) == 1 else "") + closing
    is_names = opening == "(" and all(isinstance(member, str) for _, member in members)
    is_flat = is_names or isinstance(value, dict | Function | Kernel | Kernels | Program)
    if indent is None or is_flat or indent + len(line) <= _RECORD_WIDTH:
        return line
    items = (label + literal(member, indent + 4) for label, member in members)
    lines = _packed(items, indent + 4, _RECORD_WIDTH)
    return f"{opening}{lines.lstrip()[: -1 if len(members) == 1 else -2]}{closing}"


def _parameter(arg: Arg) -> str:
    annotation = _ANNOTATIONS.get(arg.type, arg.type) + (" | None" if arg.optional else "")
    return f"{arg.name}: {annotation}" + (f" = {literal(arg.default)}" if arg.has_default else "")


def _return_annotation(op: Op) -> str:
    always = [output for output in op.outputs if not output.intermediate and output.when is None]
    kinds = {"list[Tensor]" if o.size else "Tensor" for o in op.outputs if o.when or o in always}
    each = " | ".join(sorted(kinds))
    several = f"list[{each}]" if op.returns_list else f"tuple[{each}, ...]"
    if any(output.when for output in op.outputs):
        return f"{each} | {several}"
    return each if len(always) == 1 else several


def signature(op: Op, is_packed: bool = False) -> str:
    lines = [_parameter(arg) for arg in op.public_args]
    positional = sum(not arg.keyword_only for arg in op.public_args)
    if positional < len(lines):
        lines.insert(positional, "*")
    parameters = _packed(lines, 4) if is_packed else "".join(f"    {line},\n" for line in lines)
    return f"{op.name}(\n{parameters}) -> {_return_annotation(op)}"


def _docstring(text: str) -> str:
    def escape(character: str) -> str:
        if character == '"':
            return '\\"'
        return character if character in "\n'" else repr(character)[1:-1]

    first, *rest = "".join(map(escape, text)).split("\n")
    body = "".join(f"\n    {line}".rstrip(" ") for line in rest)
    return f'    """{first}{body}\n    """\n' if rest else f'    """{first}"""\n'


def _kernel_lists(ops: Sequence[Op]) -> dict[Any, _Name]:
    """Each distinct list of kernels, named for the first entry that has it."""
    names: dict[Any, _Name] = {}
    for op in ops:
        names.setdefault(op.kernels.choices, _Name(f"_forward_{op.name}"))
        if op.backward is not None:
            names.setdefault(op.backward.kernels.choices, _Name(f"_backward_{op.name}"))
    return {choices: name for choices, name in names.items() if not isinstance(choices, str)}


def _definition(op: Op, kernel_lists: Mapping[Any, Any]) -> str:
    def named(kernels: Kernels) -> Kernels:
        choices = kernel_lists.get(kernels.choices, kernels.choices)
        return dataclasses.replace(kernels, choices=choices)

    backward = op.backward and dataclasses.replace(op.backward, kernels=named(op.backward.kernels))
    fields = literal(dataclasses.replace(op, kernels=named(op.kernels), backward=backward), 0)
    arguments = f"[{', '.join(arg.name for arg in op.public_args)}]"
    record = f"_op_{op.name}"
    return (
        f"@_g.declares({record} := {fields})\ndef {signature(op, is_packed=True)}:\n"
        f"{_docstring(op.doc) if op.doc else ''}"
        f"    return _call{'_with_lists' * op.has_lists}({record}, {arguments})\n"
    )


def emit_module(ops: Sequence[Op], spec_name: str) -> str:
    kernel_lists = _kernel_lists(ops)
    header = (
        f"# Generated from {spec_name!r}. Edit the spec, not this file.\n"
        "from __future__ import annotations\n\n"
        "from framework import generated as _g\n"
        "from framework.generated import Tensor\n\n"
        f"_g.require_format({FORMAT}, __name__)\n"
        "_call = _g.call\n"
        + "_call_with_lists = _g.call_with_lists\n" * any(op.has_lists for op in ops)
        + f"\n__all__ = [\n{_packed(map(repr, sorted(op.name for op in ops)), 4)}]\n\n"
        + "".join(f"{name.text} = {literal(each, 0)}\n" for each, name in kernel_lists.items())
    )
    return "\n\n".join([header.rstrip() + "\n", *(_definition(op, kernel_lists) for op in ops)])

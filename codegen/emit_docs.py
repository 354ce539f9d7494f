"""Prints the op reference page."""

import html
import re
from collections.abc import Sequence

from .emit_python import signature
from .model import Kernel, Op

_CODE_SPAN = re.compile(r"((?<![`\\])`[^`\n]+`(?!`))")


def _as_text(doc: str) -> str:
    """Keep code spans and lists, but let no tag, link or fence in a doc take effect."""

    def plain(text: str) -> str:
        return re.sub(r"([\\`~\[\]#])", r"\\\1", html.escape(text, quote=False))

    parts = _CODE_SPAN.split(doc)
    return "".join(part if index % 2 else plain(part) for index, part in enumerate(parts))


def _kernel_row(kernel: Kernel) -> str:
    limits = [
        ", ".join(kernel.dtypes),
        f"head size up to {kernel.max_head_size}" if kernel.max_head_size else "",
        f"sm_{kernel.min_capability} or later" if kernel.min_capability else "",
    ]
    takes = "; ".join(filter(None, limits)) or "anything"
    return f"| {', '.join(kernel.devices)} | {', '.join(kernel.backends)} | {takes} |"


def _section(op: Op, first_with_kernels: Op) -> str:
    parts = [f"## {op.name}", f"```text\n{signature(op)}\n```", _as_text(op.doc)]
    if op.backward is None:
        parts.append("Gradients: none.")
    else:
        names = (f"`{output.name.removesuffix('_grad')}`" for output in op.backward.outputs)
        parts.append(f"Gradients: {', '.join(names)}.")
    if isinstance(op.kernels.choices, str):
        parts.append(f"Kernels: those of `framework.{op.kernels.choices}`.")
    elif first_with_kernels is not op:
        parts.append(f"Kernels: those of `{first_with_kernels.name}`.")
    else:
        header = ["| Device | Backend | Takes |", "|---|---|---|"]
        parts.append("\n".join([*header, *map(_kernel_row, op.kernels.choices)]))
    return "\n\n".join(filter(None, parts))


def emit_reference(ops: Sequence[Op], spec_name: str) -> str:
    index = "\n".join(f"- [{op.name}](#{op.name})" for op in ops)
    sections = [
        _section(op, next(other for other in ops if other.kernels.choices == op.kernels.choices))
        for op in ops
    ]
    header = (
        f"# Op reference\n\nGenerated from {_as_text(spec_name)}. Edit the spec, not this page."
    )
    return "\n\n".join([header, index, *sections]) + "\n"

"""Finds the functions that a spec names, by reading their source rather than importing it."""

import ast
import functools
import sys
from pathlib import Path

from .signature import identifier
from .source import Node, unknown

_HERE = Path(__file__).resolve().parent
# In a checkout this package sits beside `framework`; in a wheel, inside it.
FRAMEWORK = _HERE.parent if "." in (__package__ or "") else _HERE.parent / "framework"


@functools.cache
def _top_level_names(source: bytes) -> tuple[str, ...]:
    names = []
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef):
            names.append(statement.name)
        elif isinstance(statement, ast.ImportFrom):
            names += [alias.asname or alias.name for alias in statement.names]
        elif isinstance(statement, ast.Assign):
            names += [target.id for target in statement.targets if isinstance(target, ast.Name)]
    return tuple(names)


def locate(node: Node, area: str) -> str:
    """`module:function` for a dotted name, which may be relative to `framework.<area>`."""
    *parts, function = (
        identifier(node, part.lstrip("_")) and part for part in node.text().split(".")
    )
    if not parts:
        raise node.error(f"missing function {function!r}: write it as `module.{function}`")
    folder = node.path.resolve().parent
    # A spec inside a package names its neighbours by their full import path.
    outside = next(p for p in (folder, *folder.parents) if not (p / "__init__.py").exists())
    roots = [(outside, ""), (FRAMEWORK / area, f"framework.{area}.")]
    roots += [(Path(entry), "") for entry in sys.path]
    for root, prefix in roots:
        stem = root.joinpath(*parts)
        for file in (stem.with_suffix(".py"), stem / "__init__.py"):
            if not file.is_file():
                continue
            try:
                names = _top_level_names(file.read_bytes())
            except SyntaxError as error:
                raise node.error(f"{file}:{error.lineno} does not parse: {error.msg}") from None
            if function not in names:
                raise node.error(f"in {file}: " + unknown("function", function, names))
            return f"{prefix}{'.'.join(parts)}:{function}"
    raise node.error(f"missing function {node.text()!r}: found no module {'.'.join(parts)!r}")

"""Finds the functions that a spec names, and checks their calls, by reading their source."""

import ast
import functools
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .earlier_names import current_name
from .signature import identifier
from .source import Node, unknown

_ABOVE = Path(__file__).resolve().parents[1]
# In a checkout this package sits beside `framework`; in a wheel, inside it.
FRAMEWORK = _ABOVE / "framework" if (_ABOVE / "framework").is_dir() else _ABOVE


@functools.cache
def _top_level(source: bytes) -> dict[str, ast.arguments | None]:
    """Each name, with its parameters where a lone, undecorated `def` tells what a call meets."""
    tree, names = ast.parse(source), dict[str, ast.arguments | None]()
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            names[statement.name] = None if statement.decorator_list else statement.args
            continue
        if isinstance(statement, ast.ImportFrom):
            names |= {alias.asname or alias.name: None for alias in statement.names}
        elif isinstance(statement, ast.Assign):
            names |= {x.id: None for x in statement.targets if isinstance(x, ast.Name)}
        for inner in ast.walk(statement):  # a `try` or an `if` may bind a name again
            if isinstance(inner, ast.alias):
                bound = inner.asname or inner.name
            elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                bound = inner.id
            elif isinstance(inner, ast.FunctionDef) and not isinstance(statement, ast.ClassDef):
                bound = inner.name
            else:
                continue
            if bound in names:
                names[bound] = None
    return names


@dataclass(frozen=True)
class Located:
    node: Node
    path: str  # `module:function`
    parameters: ast.arguments | None

    @property
    def is_built_in_step(self) -> bool:
        """Whether it is one of the library's own that take a builder, and views for tensors."""
        positional = self.parameters.args if self.parameters else []
        takes_program = [parameter.arg for parameter in positional[:1]] == ["program"]
        return takes_program and self.path.startswith("framework.kernels.")

    def check_call(
        self, passed: Sequence[str] | None, known: Collection[str], keywords: Sequence[str] = ()
    ) -> None:
        """Refuse a call that would fail, or that crosses two of the op's `known` names.

        `passed` go by position, and are None where a lowering decides what they are.
        """
        if (spec := self.parameters) is None:
            return
        names = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args)]
        required = names[: len(names) - len(spec.defaults)]
        named_only = [parameter.arg for parameter in spec.kwonlyargs]
        by_name = [*names[len(spec.posonlyargs) :], *named_only]
        given = ["..."] if passed is None else list(passed)

        def refuse(cause: str) -> Exception:
            call = ", ".join([*given, *(f"{keyword}=" for keyword in keywords)])
            return self.node.error(
                f"{self.node.text()} {cause}: it is called with ({call}), "
                f"but takes ({', '.join([*names, *named_only])})"
            )

        filled = [] if passed is None else names[: len(passed)]
        for keyword in keywords:
            if keyword in by_name and keyword in filled:
                raise refuse(f"would get {keyword!r} twice")
            if keyword not in by_name and spec.kwarg is None:
                raise refuse(f"has no parameter {keyword!r}")
        missing = [] if passed is None else required[len(passed) :]
        missing += [n for n, value in zip(named_only, spec.kw_defaults, strict=True) if not value]
        for name in missing:
            if name not in keywords or name not in by_name:
                raise refuse(f"would get no {name!r}")
        if passed is not None and len(passed) > len(names) and spec.vararg is None:
            raise refuse(f"would get {len(passed)} arguments, not {len(names)}")
        for name, value in zip(filled, given, strict=False):
            if name != value and name in by_name and name in known and value in by_name:
                raise refuse(f"would get {value!r} as {name!r}")


def _candidates(node: Node, area: str) -> Iterator[tuple[Path, str, str]]:
    """Where to look, in order: a folder, the package that it is, and a dotted name within it."""
    dotted, package = node.text(), f"framework.{area}."
    folder = node.path.resolve().parent
    if not dotted.startswith(package):
        # A spec inside a package names its neighbours by their full import path.
        roots = (path for path in (folder, *folder.parents) if not (path / "__init__.py").exists())
        yield next(roots), "", dotted
    own = dotted.removeprefix(package)
    yield FRAMEWORK / area, package, current_name(own) if area == "kernels" else own
    if dotted.startswith("framework."):
        yield FRAMEWORK, "framework.", dotted.removeprefix("framework.")
    for entry in sys.path:
        yield Path(entry), "", dotted


def locate(node: Node, area: str) -> Located:
    """The function of a dotted name, which may be relative to `framework.<area>`."""
    *parts, function = (
        identifier(node, part.lstrip("_")) and part for part in node.text().split(".")
    )
    if not parts:
        raise node.error(f"missing function {function!r}: write it as `module.{function}`")
    faults = []
    for root, package, dotted in _candidates(node, area):
        module, _, name = dotted.rpartition(".")
        stem = root.joinpath(*module.split("."))
        for file in (stem.with_suffix(".py"), stem / "__init__.py"):
            if not file.is_file():
                continue
            try:
                names = _top_level(file.read_bytes())
            except SyntaxError as error:
                raise node.error(f"{file}:{error.lineno} does not parse: {error.msg}") from None
            if name in names:
                return Located(node, f"{package}{module}:{name}", names[name])
            faults.append(node.error(f"in {file}: " + unknown("function", name, names)))
            if not package:  # one of the library's modules must not hide a user's of that name
                raise faults[-1]
    missing = node.error(f"missing function {node.text()!r}: found no module {'.'.join(parts)!r}")
    raise next(iter(faults), missing)

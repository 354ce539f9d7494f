"""Paddle's grammar for `args` and `output`."""

import ast
import keyword
import re
import warnings
from typing import Any

from .model import Arg
from .source import Node, unknown

# Each spelling that a spec may use, and the type that the registry knows it as.
TYPES = {
    **{name: name for name in ("Tensor", "IntArray", "bool", "int", "float", "str", "Window")},
    "FloatArray": "FloatArray",
    "Tensor[]": "Tensor[]",
    "BoolArray": "IntArray",
    "int64_t": "int",
    "double": "float",
    "Scalar": "float",
    "int[]": "int[]",
    "int64_t[]": "int[]",
    "float[]": "float[]",
    "double[]": "float[]",
}
_WORDS = {"true": True, "false": False, "True": True, "False": False, "None": None}
_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_ITEM = re.compile(rf"""(?:{_STRING}|\{{[^{{}}]*\}}|[^,"'{{}}])*""", re.DOTALL)
_ARG = re.compile(r"(\w+(?:\s*\[\s*\])?)\s+([^\s=]+)\s*(?:=\s*(.*))?", re.DOTALL)
_OUTPUT = re.compile(r"Tensor\s*(\[\s*\])?\s*(?:\(\s*([^\s()]+)\s*\))?\s*(?:\{([^{}]*)\})?")


def identifier(node: Node, name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        raise node.error(
            f"{name!r} cannot be a name: use ASCII letters, digits and _, start with a letter, "
            "and avoid Python's keywords"
        )
    return name


def _split(node: Node, text: str) -> list[str]:
    """Split at the commas that are outside quotes and braces."""
    items, start = [], 0
    while start <= len(text):
        match = _ITEM.match(text, start)
        assert match is not None
        if match.end() < len(text) and text[match.end()] != ",":
            raise node.error(f"unmatched {text[match.end()]} in {text[start:].strip()[:60]!r}")
        items.append(match.group().strip())
        start = match.end() + 1
    return items[:-1] if items[-1] == "" else items


def _literal(kind: str, text: str) -> Any:
    """The value of a C++ style literal. Raises ValueError if it is not one of type `kind`."""
    if text in _WORDS and (kind == "bool" or text == "None"):
        return _WORDS[text]
    if kind in ("int", "Window"):
        return int(text)
    if kind == "float" and (number := float(re.sub(r"(?<=[\d.])[fF]$", "", text))) == number:
        return number
    if kind == "str" and re.fullmatch(_STRING, text):
        with warnings.catch_warnings(action="ignore"):  # an unknown escape keeps its backslash
            return ast.literal_eval(text)
    if kind in ("int[]", "float[]") and text.startswith("{") and text.endswith("}"):
        parts = [part.strip() for part in text[1:-1].split(",")]
        if "None" not in parts:
            return tuple(_literal(kind[:-2], part) for part in parts if part)
    raise ValueError(text)


def _arg(node: Node, item: str, keyword_only: bool) -> Arg:
    match = _ARG.fullmatch(item)
    if match is None:
        raise node.error(f"expected `Type name` or `Type name = default`, found {item!r}")
    spelling, name, text = "".join(match[1].split()), identifier(node, match[2]), match[3]
    if spelling not in TYPES:
        raise node.error(f"argument {name!r} has " + unknown("type", spelling, TYPES))
    if text is None:
        return Arg(name, TYPES[spelling], keyword_only=keyword_only)
    try:
        default = _literal(TYPES[spelling], text)
    except (ValueError, SyntaxError):
        raise node.error(f"argument {name!r} of type {spelling} cannot default to {text}") from None
    return Arg(name, TYPES[spelling], default is None, True, default, keyword_only)


def parse_args(node: Node, text: str | None = None) -> tuple[Arg, ...]:
    text = (node.text() if text is None else text).strip()
    if not (text.startswith("(") and text.endswith(")")):
        raise node.error(
            "arguments go in parentheses (in YAML, ' #' outside quotes starts a comment)"
        )
    args: dict[str, Arg] = {}
    keyword_only = defaults_began = False
    for item in _split(node, text[1:-1]):
        if item == "*" and not keyword_only:
            keyword_only = True
            continue
        arg = _arg(node, item, keyword_only)
        if arg.name in args:
            raise node.error(f"duplicate argument {arg.name!r}")
        if defaults_began and not arg.has_default and not keyword_only:
            raise node.error(f"argument {arg.name!r} needs a default, as an earlier one has one")
        defaults_began |= arg.has_default
        args[arg.name] = arg
    return tuple(args.values())


def parse_outputs(node: Node, text: str | None = None) -> dict[str, str | None]:
    """Each name, with None for a tensor, and for a list whatever its braces hold."""
    sizes: dict[str, str | None] = {}
    for item in _split(node, node.text() if text is None else text) or [""]:
        match = _OUTPUT.fullmatch(item)
        if match is None or (match[3] is not None and not match[1]):
            raise node.error(
                f"expected an output like `Tensor(out)` or `Tensor[](out){{size}}`, found {item!r}"
            )
        name = identifier(node, match[2] or "out")
        if name in sizes:
            raise node.error(f"duplicate output {name!r}")
        sizes[name] = (match[3] or "").strip() if match[1] else None
    return sizes


def parse_size(node: Node, text: str, args: tuple[Arg, ...]) -> tuple[int | str, ...]:
    """The terms of a list's length: numbers, and arguments whose value or length is added."""
    spellings = {arg.name: arg.name for arg in args if arg.type == "int"}
    spellings |= {f"{arg.name}.size()": arg.name for arg in args if arg.type.endswith("[]")}
    terms: list[int | str] = []
    for term in "".join(text.split()).split("+"):
        if term not in spellings and not re.fullmatch(r"[0-9]{1,5}", term):
            raise node.error(
                "a list output needs its length in braces: a number, an int argument, "
                f"`<list>.size()`, or a sum of those; found {{{text}}}"
            )
        terms.append(spellings.get(term) or int(term))
    return tuple(terms)

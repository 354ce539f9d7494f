"""Reads a YAML file into nodes that know their line, within limits on size and nesting."""

from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 256 * 1024
MAX_DEPTH = 24
MAX_NODES = 100_000  # with aliases expanded


class SpecError(ValueError):
    """A fault in a spec. Its text reads `file:line: cause`."""


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"expected one of: {', '.join(known)}"
    return f"unknown {kind} {name!r}; {hint}"


@dataclass(frozen=True)
class Node:
    path: Path
    raw: yaml.Node

    def error(self, cause: str, line_offset: int = 0) -> SpecError:
        return SpecError(f"{self.path}:{self.raw.start_mark.line + 1 + line_offset}: {cause}")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.raw, yaml.MappingNode)

    def text(self) -> str:
        if not isinstance(self.raw, yaml.ScalarNode):
            raise self.error(f"expected text, found a {self.raw.id}")  # type: ignore[attr-defined]
        return self.raw.value

    def items(self) -> list["Node"]:
        """A list's items. A lone value stands for a list of one."""
        if isinstance(self.raw, yaml.SequenceNode):
            return [Node(self.path, item) for item in self.raw.value]
        return [self]

    def names(self, known: Collection[str], kind: str) -> tuple[str, ...]:
        """Names written as `a, b` or `[a, b]`, each one of `known`."""
        names = tuple(name.strip() for item in self.items() for name in item.text().split(","))
        for name in names:
            if name not in known:
                raise self.error(unknown(kind, name, known))
        return names

    def name(self, known: Collection[str], kind: str) -> str:
        if self.text() not in known:
            raise self.error(unknown(kind, self.text(), known))
        return self.text()

    def fields(
        self, allowed: Collection[str] | None = None, required: Collection[str] = ()
    ) -> dict[str, "Node"]:
        if not isinstance(self.raw, yaml.MappingNode):
            raise self.error("expected `key : value` pairs")
        fields: dict[str, Node] = {}
        for raw_key, value in self.raw.value:
            key = Node(self.path, raw_key)
            if key.text() in fields:
                raise key.error(f"duplicate key {key.text()!r}")
            if allowed is not None:
                key.name(allowed, "key")
            fields[key.text()] = Node(self.path, value)
        for name in required:
            if name not in fields:
                raise self.error(f"missing key {name!r}")
        return fields

    def data(self) -> Any:
        """The node as lists, dicts, text, numbers, booleans and None."""
        if isinstance(self.raw, yaml.SequenceNode):
            return [item.data() for item in self.items()]
        if isinstance(self.raw, yaml.MappingNode):
            return {key: value.data() for key, value in self.fields().items()}
        if self.raw.tag.rpartition(":")[2] not in ("null", "bool", "int", "float"):
            return self.text()
        try:
            value = yaml.SafeLoader("").construct_object(self.raw)
            repr(value)  # Python refuses to print a huge integer
        except (ValueError, KeyError, IndexError, yaml.YAMLError):
            raise self.error(f"cannot read the value {self.text()[:40]!r}") from None
        return value

    def typed(self, kind: type) -> Any:
        if type(value := self.data()) is not kind:
            raise self.error(f"expected {kind.__name__}, found {value!r}")
        return value


class _BoundedLoader(yaml.SafeLoader):
    """Refuses deep nesting and alias blow-ups while reading, before they cost anything."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.depth = 0
        self.extents: dict[int, tuple[int, int]] = {}  # node id -> (expanded size, height)

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # from PyYAML's own `chr` and `int`
            problem = "an escape or a version number is out of range; escapes end at \\U0010FFFF"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark()) from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)

        def refuse(problem: str) -> yaml.YAMLError:
            return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

        too_deep = f"nested more than {MAX_DEPTH} levels deep"
        if self.depth >= MAX_DEPTH:
            raise refuse(too_deep)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not is_alias:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in children for child in pair]
            extents = [self.extents[id(child)] for child in children]
            size, height = sum(e[0] for e in extents), max((e[1] for e in extents), default=0)
            self.extents[id(node)] = (size + 1, height + 1)
        elif id(node) not in self.extents:
            raise refuse("an alias refers to the value that holds it")
        size, height = self.extents[id(node)]
        if size > MAX_NODES:
            raise refuse(f"more than {MAX_NODES:,} values once aliases are expanded")
        if self.depth + height > MAX_DEPTH:
            raise refuse(too_deep)
        return node


def read(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: cannot read the spec: {error.strerror}") from None
    return load(data, path)


def load(data: bytes, path: Path) -> Node:
    """`path` names the spec in errors, and its folder is searched for functions."""
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}:1: the spec is larger than {MAX_BYTES // 1024} KiB; split it")
    try:
        root = _BoundedLoader(data).get_single_node()
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise SpecError(f"{path}:{line}: {error.reason}; save the spec as UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        assert mark is not None
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        if "'\\t'" in cause:
            cause = "found a tab; YAML takes only spaces here"
        elif "mapping values" in cause:
            cause += "; check the indent, and quote a value that holds ': '"
        raise SpecError(f"{path}:{mark.line + 1}: {cause}") from None
    if not isinstance(root, yaml.SequenceNode):
        line = 1 if root is None else root.start_mark.line + 1
        raise SpecError(f"{path}:{line}: a spec is a list of entries, each starting `- op : name`")
    return Node(path, root)

"""A kernel's arguments are declared once, as a `Struct`. Their words and their C++ come from that.

A member is another struct, or is `Annotated` with its type in C++. Each number or pointer fills one
8-byte word, and None stands for zeros. In C++, `RECORD(Name);` is the whole struct, and
`MEMBERS(Name);` the data of one that has functions too.
"""

import dataclasses
import re
import struct
import typing
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from framework.base.dtypes import FLOAT32, FLOAT64, DType
from framework.base.view import Slot, View
from framework.kernels.program import Word

I64 = Annotated[int | Slot, "i64"]
Int = Annotated[int | Slot, "int"]
Unsigned = Annotated[int, "unsigned"]
Bool = Annotated[bool, "bool"]
Real = Annotated[float, "Real"]
Pointer = View | Slot | int | None  # a view stands for its address

_SPELLING = re.compile(r"(?P<type>(?P<base>[^<[]+)(<.*?(?P<rank>\w+)>)?)(\[(?P<count>.+)\])?")
_USE = re.compile(r"\b(?:RECORD|MEMBERS)\((\w+)\)")
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
_declared: dict[str, type["Struct"]] = {}


class Member(NamedTuple):
    name: str
    type: str
    base: str  # the type, less a template's arguments
    rank: str | None  # the last of those
    length: str | None  # of an array

    @property
    def is_word(self) -> bool:
        return self.length is None and self.base not in (*_declared, "Own", "hook::Arguments")


def _member(name: str, annotation: Any) -> Member:
    if typing.get_origin(annotation) is Annotated:
        spelling = annotation.__metadata__[0]
    else:
        spelling = (*typing.get_args(annotation), annotation)[0].__name__
    parts = _SPELLING.fullmatch(spelling)
    assert parts is not None
    return Member(name, *parts.group("type", "base", "rank", "count"))


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Struct:
    members: ClassVar[tuple[Member, ...]]
    alignment: ClassVar[int]  # in bytes

    def __init_subclass__(cls, alignment: int = 8, is_shared: bool = True) -> None:
        """One that `is_shared` is found by its name, from any source file."""
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        cls.members, cls.alignment = tuple(_member(f.name, f.type) for f in fields), alignment
        if is_shared:
            _declared[cls.__name__] = cls


def real_word(value: float, dtype: DType) -> int:
    if dtype == FLOAT64:
        return int.from_bytes(struct.pack("<d", value), "little", signed=True)
    if abs(value) >= _FLOAT32_OVERFLOW:  # which `struct` would refuse to round to infinity
        value *= float("inf")
    return int.from_bytes(struct.pack("<f", value), "little")


def _number(spelling: str | None, rank: int | None) -> int | None:
    """A length or a rank, unless only the compiler knows it."""
    if spelling is not None and spelling.isdigit():
        return int(spelling)
    return rank if spelling == "kRank" else None


def _element_words(member: Member, value: Any, real: DType, rank: int | None) -> list[Word]:
    if not member._replace(length=None).is_word:
        kind = _declared[member.base] if value is None else type(value)
        assert kind is _declared.get(member.base, kind), f"{member.name} is a {member.type}"
        return _struct_words(kind, value, real, _number(member.rank, rank))
    if value is None:
        return [0]
    if member.type in ("Real", "float"):
        return [real_word(value, real if member.type == "Real" else FLOAT32)]
    return [value.address if isinstance(value, View) else value]


def _struct_words(kind: type[Struct], record: Any, real: DType, rank: int | None) -> list[Word]:
    words: list[Word] = []
    for member in kind.members:
        value = None if record is None else getattr(record, member.name)
        elements: Sequence[Any] = [value]
        if member.length is not None:
            length = _number(member.length, rank)
            elements = [None] * (length or 0) if value is None else value
            assert length in (None, len(elements)), f"{member.name} has {length} elements"
        for element in elements:
            words += _element_words(member, element, real, rank)
    return words + [0] * (-len(words) % (kind.alignment // 8))


def words_of(record: Struct, real: DType = FLOAT64) -> list[Word]:
    """`real` is the kernel's `Real`."""
    return _struct_words(type(record), record, real, None)


def members_in_cpp(kind: type[Struct]) -> list[str]:
    """Its data, and a function that compiles only if that lies as `words_of` lays it out.

    NVRTC has no `offsetof`. But no gap comes before a member whose alignment divides its offset.
    """
    data: list[str] = []
    checks, offset = [], "0"
    for member in kind.members:
        length = "" if member.length is None else f"[{member.length}]"
        data.append(f"{member.type} {member.name}{length};")
        if member.is_word or len(data) == 1:
            data[-1] = f"alignas({kind.alignment if len(data) == 1 else 8}) {data[-1]}"
        if member.is_word:
            checks.append(f"static_assert(sizeof({member.name}) <= 8);")
        else:
            checks.append(f"static_assert(sizeof({member.name}) % 8 == 0);")
            checks.append(f"static_assert(({offset}) % alignof({member.type}) == 0);")
        if member.rank is not None:  # a template's functions are compiled only if they are used
            checks.append(f"{member.type}::check_layout();")
        offset += " + 8" if member.is_word else f" + sizeof({member.name})"
    checks.append(f"static_assert(sizeof({kind.__name__}) - ({offset}) < {kind.alignment});")
    return [*data, "static INLINE void check_layout() {", *(f"  {line}" for line in checks), "}"]


def macros_for(sources: Iterable[str]) -> str:
    """Defines `RECORD` and `MEMBERS`, for the structs that the sources use them with."""
    lines = [
        "#define MEMBERS(name) MEMBERS_OF_##name static_assert(true)",
        "#define RECORD(name) struct name { MEMBERS(name); }",
    ]
    for name in sorted({name for text in sources for name in _USE.findall(text)}):
        lines.append(
            " \\\n  ".join([f"#define MEMBERS_OF_{name}", *members_in_cpp(_declared[name])])
        )
    return "\n".join([*lines, ""])

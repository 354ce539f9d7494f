"""Memory layouts that Python and the kernels share, declared as annotated classes.

A NamedTuple is a job: Python packs it, and kernels only read it. Any other class lays out scratch
memory. A field is an `int`, a `float`, an `Array`, a pointer, a buffer, or a record's address.
"""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from framework.base.addresses import CACHE_LINE, data_pointer
from framework.base.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, ByDType, Tensor
from framework.base.view import Phantom
from framework.kernels import tracing

LOOKAHEAD_LINES = 8192
# How a job names a dtype.
HALF, BFLOAT, SINGLE, DOUBLE, BOOLEAN = range(5)
KINDS = ByDType({FLOAT16: HALF, FLOAT32: SINGLE, FLOAT64: DOUBLE, BOOL: BOOLEAN}, bfloat16=BFLOAT)

Vec: TypeAlias = Any  # one value in each SIMD lane
# Pointers. A real has the accumulator dtype.
Reals: TypeAlias = Annotated[Any, "real"]
Doubles: TypeAlias = Annotated[Any, "float64"]
Ints: TypeAlias = Annotated[Any, "int64"]
Int32s: TypeAlias = Annotated[Any, "int32"]
# Buffers: `Annotated[pointer, bytes]` has a fixed size. A `Matrix` lies after the fixed fields,
# and takes as many bytes as the record's field `matrix_bytes` says.
Matrix: TypeAlias = Annotated[Reals, "matrix"]
Lookahead: TypeAlias = Annotated[Ints, 8 * LOOKAHEAD_LINES]


class Array(NamedTuple):
    """A NumPy array object, as its C ABI lays it out after the object header."""

    data: int
    ndim: int  # only its low 32 bits are defined
    shape: Ints
    strides: Ints


class Field(NamedTuple):
    holds: Any  # int, float, a record class, or a pointer's element name
    offset: int  # in bytes; for a Matrix, its number
    place: str  # "value", "buffer" or "matrix"


class Layout(NamedTuple):
    fields: dict[str, Field]
    fixed_bytes: int
    matrices: int


@functools.cache
def layout(record: type) -> Layout:
    fields, offset, matrices = {}, object.__basicsize__ if record is Array else 0, 0
    for name, annotation in record.__annotations__.items():
        holds, *size = getattr(annotation, "__metadata__", (annotation,))
        if size == ["matrix"]:
            fields[name] = Field(holds, matrices, "matrix")
            matrices += 1
        else:
            offset = round_up(offset, CACHE_LINE) if size else offset
            fields[name] = Field(holds, offset, "buffer" if size else "value")
            offset += size[0] if size else 8
    return Layout(fields, round_up(offset, CACHE_LINE), matrices)


def size_of(record: type, matrix_bytes: int = 0) -> int:
    return layout(record).fixed_bytes + layout(record).matrices * matrix_bytes


@functools.cache
def packer(record: type) -> struct.Struct:
    fields = layout(record).fields.values()
    return struct.Struct("".join("d" if field.holds is float else "q" for field in fields))


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def data_address(array: Tensor) -> int:
    return array.data.ptr if type(array) is Phantom else data_pointer(id(array) >> 3)


class Launch(NamedTuple):
    """What precedes every job in memory. Threads change the first two fields atomically."""

    next_task: int
    free_seats: int  # each has its own scratch; a thread that finds none left does nothing
    cancelled: int
    late: int  # set by a thread that took a seat and found every task claimed
    tasks: int
    scratch: int
    scratch_bytes: int  # for each thread


CANCELLED, LATE = map(Launch._fields.index, ("cancelled", "late"))
JOB_OFFSET = 2 * CACHE_LINE  # keeps the job off the line that threads contend for


class Pinned(NamedTuple):
    """Words in memory, for a job to point at. The buffer and what it points at live as long."""

    address: int
    buffer: Tensor
    members: Sequence[Any]


def pin(members: Sequence[Any], form: struct.Struct | None = None) -> Pinned:
    """`members` are a record, or else `form` says how they are packed."""
    words, buffer = to_words(members), np.empty(len(members), np.int64)
    (form or packer(type(members))).pack_into(buffer.data, 0, *words)
    if (trace := tracing.current.get()) is not None:
        trace.note_addresses(buffer, words)
    return Pinned(data_address(buffer), buffer, members)


def _describe(phantom: Phantom) -> int:
    """The address of an `Array` that stands for `phantom` for as long as the trace lives."""
    trace: Any = tracing.current.get()
    header, rank = object.__basicsize__ // 8, phantom.ndim
    buffer = np.zeros(header + len(Array._fields) + 2 * rank, np.int64)
    shape_at = data_address(buffer) + 8 * (header + len(Array._fields))
    words = Array(phantom.data.ptr, rank, shape_at, shape_at + 8 * rank)
    buffer[header:] = (*words, *phantom.shape, *phantom.strides)
    trace.note_addresses(buffer, words, header)
    return data_address(buffer)


_POINTERS: dict[type, Callable[[Any], int]] = {
    type(None): lambda _: 0,
    np.ndarray: id,
    Pinned: operator.itemgetter(0),
    Phantom: _describe,
}


def to_words(members: Sequence[Any]) -> list[Any]:
    """A record's numbers. An array stands for its `Array`, and None for a null pointer."""
    return [
        x if (kind := type(x)) is int or kind not in _POINTERS else _POINTERS[kind](x)
        for x in members
    ]

"""Memory layouts that Python and the kernels share, declared as annotated classes.

A NamedTuple is a job: Python packs it, and kernels only read it. Any other class lays out scratch
memory. A field is an `int`, a `float`, an `Array`, a pointer, a buffer, or a record's address.
"""

import functools
import struct
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from framework.dtypes import BOOL, FLOATS, Tensor

CACHE_LINE = 64
KINDS = {dtype: kind for kind, dtype in enumerate((*FLOATS, BOOL))}  # how a job names a dtype

Vec: TypeAlias = Any  # one value in each SIMD lane
# Pointers. A real has the accumulator dtype.
Reals: TypeAlias = Annotated[Any, "real"]
Doubles: TypeAlias = Annotated[Any, "float64"]
Ints: TypeAlias = Annotated[Any, "int64"]
Int32s: TypeAlias = Annotated[Any, "int32"]
# Buffers: `Annotated[pointer, bytes]` has a fixed size. A `Matrix` lies after the fixed fields,
# and takes as many bytes as the record's field `matrix_bytes` says.
Matrix: TypeAlias = Annotated[Reals, "matrix"]


class Array(NamedTuple):
    """A NumPy array object, as its C ABI lays it out after the object header."""

    data: int
    ndim: int  # only its low 32 bits are defined
    shape: Ints
    strides: Ints


def address(array: Tensor | None) -> Any:
    """The value of an `Array` field. The caller keeps `array` alive until the kernel returns."""
    return 0 if array is None else id(array)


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


def aligned_bytes(size: int) -> tuple[Tensor, int]:
    """An uninitialised buffer, and the address of `size` cache-aligned bytes in it."""
    buffer = np.empty(size + CACHE_LINE, np.uint8)
    return buffer, round_up(buffer.ctypes.data, CACHE_LINE)


class Launch(NamedTuple):
    """What precedes every job in memory. Threads change the first two fields atomically."""

    next_task: int
    free_seats: int  # each has its own scratch; a thread that finds none left does nothing
    cancelled: int
    tasks: int
    scratch: int
    scratch_bytes: int  # for each thread


CANCELLED = Launch._fields.index("cancelled")
JOB_OFFSET = 2 * CACHE_LINE  # keeps the job off the line that threads contend for


def pin(record: tuple[Any, ...]) -> tuple[Tensor, int]:
    """A record in memory, for a job to point at: the buffer to keep alive, and its address."""
    buffer = np.frombuffer(packer(type(record)).pack(*record), np.int64)
    return buffer, buffer.ctypes.data

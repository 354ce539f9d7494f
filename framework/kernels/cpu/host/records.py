"""Memory layouts that Python and the kernels share, declared as annotated classes.

A NamedTuple is a job: Python packs it, and kernels only read it. Any other class lays out scratch
memory. A field is an `int`, a `float`, an `Array`, a pointer, a buffer, or a record's address.
"""

import functools
from typing import Annotated, Any, NamedTuple, TypeAlias

from framework.base.addresses import CACHE_LINE
from framework.base.dtypes import (
    BOOL,
    BYTE,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    ByDType,
    DType,
    is_float8,
)
from framework.base.numbers import round_up

LOOKAHEAD_LINES = 8192
ABSENT: Any = 0  # a null pointer
# How a job names a dtype.
HALF, BFLOAT, SINGLE, DOUBLE, BOOLEAN, SIGNED_BYTE, FLOAT8, OFFSET_BYTE, INTEGER = range(9)
KINDS = ByDType({FLOAT16: HALF, FLOAT32: SINGLE, FLOAT64: DOUBLE, BOOL: BOOLEAN}, bfloat16=BFLOAT)
KINDS |= {INT8: SIGNED_BYTE, BYTE: OFFSET_BYTE}  # a cache's uint8 is 128 more than its value


def cache_kind(dtype: DType) -> int:
    return FLOAT8 if is_float8(dtype) else KINDS[dtype]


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


class ArrayRecord(NamedTuple):
    data: int
    ndim: int
    shape: Ints
    strides: Ints


# A job is given a view or None, and its kernel finds that record or a null pointer.
Array: TypeAlias = Annotated[Any, ArrayRecord]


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
    fields, offset, matrices = {}, 0, 0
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


class Launch(NamedTuple):
    """What precedes every job in memory. Threads change the first two fields atomically."""

    next_task: int
    free_seats: int  # each has its own scratch; a thread that finds none left does nothing
    cancelled: int
    late: int  # set by a thread that took a seat and found every task claimed
    tasks: int
    scratch: int
    scratch_bytes: int  # for each thread


class Link(NamedTuple):
    """One launch in a chain."""

    entry: int
    launch: int  # the address of its `Launch`
    tasks: int
    threads: int
    scratch_bytes: int


class ChainJob(NamedTuple):
    launch: int  # the chain's own, whose scratch memory every link uses
    board: Ints  # like the pool's. WORKERS is 1 until the last link is done.
    links: int  # their address
    length: int


class RebindJob(NamedTuple):
    places: Ints  # the addresses of words in other launches' records
    words: Ints
    length: int


CANCELLED, LATE = map(Launch._fields.index, ("cancelled", "late"))
JOB_OFFSET = 2 * CACHE_LINE  # keeps the job off the line that threads contend for

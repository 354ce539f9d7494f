"""Arrays and numbers as members of a kernel's arguments. `arrays.cuh` reads them."""

from collections.abc import Sequence
from typing import Annotated

from framework.base.dtypes import FLOAT16, FLOAT32, FLOAT64, ByDType
from framework.base.numbers import ceil_div
from framework.base.view import ALIGNMENT, Slot, View
from framework.kernels import dropout as definition
from framework.kernels.cuda.host.structs import Int, Pointer, Struct, Unsigned
from framework.kernels.program import Builder

_FRACTION_BITS = ByDType({FLOAT16: 10, FLOAT32: 23, FLOAT64: 52}, bfloat16=7)


class Strided(Struct):
    data: Annotated[Pointer, "char*"]  # null for an absent array
    # In bytes; 0 along an axis of size 1, which therefore broadcasts.
    strides: Annotated[Sequence[int | Slot], "i64[kRank]"]


class Indices(Struct):
    array: Annotated[Strided | None, "Strided<kRank>"]
    width: Int  # bytes per element, negated for a signed dtype


class Floats(Struct):
    array: Annotated[Strided | None, "Strided<kRank>"]
    fraction_bits: Int  # tells the four dtypes apart


class Divisor(Struct):
    value: Int
    multiplier: Unsigned
    shift: Int


class Dropout(Struct):
    seed_offset: Annotated[Pointer, "const u64*"]  # null if there is no dropout
    threshold: Unsigned


Strided2 = Annotated[Strided | None, "Strided<2>"]
Strided3 = Annotated[Strided | None, "Strided<3>"]
Strided4 = Annotated[Strided | None, "Strided<4>"]
Indices1 = Annotated[Indices | None, "Indices<1>"]
Indices2 = Annotated[Indices | None, "Indices<2>"]
Indices3 = Annotated[Indices | None, "Indices<3>"]
Floats1 = Annotated[Floats | None, "Floats<1>"]
Floats2 = Annotated[Floats | None, "Floats<2>"]


def strided(view: View | None) -> Strided | None:
    if view is None:
        return None
    axes = zip(view.shape, view.stride_words, strict=True)
    return Strided(data=view, strides=[0 if size == 1 else stride for size, stride in axes])


def indices(program: Builder, view: View | None) -> Indices | None:
    """It is copied over if it is on the host."""
    if view is None:
        return None
    width = -view.itemsize if view.dtype.kind == "i" else view.itemsize
    return Indices(array=strided(program.on_device(view)), width=width)


def floats(view: View | None) -> Floats | None:
    if view is None:
        return None
    return Floats(array=strided(view), fraction_bits=_FRACTION_BITS[view.dtype])


def divisor(value: int) -> Divisor:
    """Rounding the multiplier up errs by too little to change a 31-bit quotient."""
    shift = 31 + (value - 1).bit_length()
    return Divisor(value=value, multiplier=ceil_div(1 << shift, value), shift=shift)


def dropout(given: definition.Dropout | None) -> Dropout | None:
    return (
        None if given is None else Dropout(seed_offset=given.seed_offset, threshold=given.threshold)
    )


def in_chunks(view: View) -> bool:
    """Whether its rows are made of aligned 16-byte chunks."""
    steps = [
        stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size != 1
    ]
    sizes = view.misalignment, view.shape[-1] * view.itemsize, *steps
    return view.strides[-1] == view.itemsize and not any(size % ALIGNMENT for size in sizes)

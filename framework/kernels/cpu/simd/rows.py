"""Walks along the rows of a user's tensor."""

from framework.kernels.cpu.host.records import Array, Ints, Reals, Vec
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline
from framework.kernels.cpu.simd.memory import fetch, put, store
from framework.kernels.cpu.simd.vectors import lane_numbers

Row = tuple[int, int, int, int]  # address, stride, size, and how much lies in whole dense vectors


@inline
def row_of(matrix: Array, row: int) -> int:
    return matrix.data + row * matrix.strides[0]


@inline
def open_row(address: int, stride: int, size: int) -> Row:
    return address, stride, size, size & -build.LANES if stride == build.STORED_BYTES else 0


@inline
def get(row: Row, at: int) -> Vec:
    """A vector of the row, with zeros past its end."""
    if at < row[3]:
        return fetch(row[0] + at * build.STORED_BYTES, build.STORED_BYTES, build.LANES)
    return fetch(row[0] + at * row[1], row[1], row[2] - at)


@inline
def write(row: Row, at: int, x: Vec) -> None:
    """The row is dense."""
    put(row[0] + at * build.STORED_BYTES, x, row[2] - at)


@inline
def read_row(target: Reals, address: int, stride: int, size: int) -> None:
    """Widen a row, with zeros up to a whole vector."""
    row = open_row(address, stride, size)
    for at in range(0, size, build.LANES):
        store(target + at, get(row, at))


@inline
def stage_row(copy: int, address: int, tensor: Array) -> None:
    """Copy a row in its own dtype, dense and with zeros up to a whole vector."""
    row = open_row(address, tensor.strides[3], tensor.shape[3])
    for at in range(0, row[2], build.LANES):
        put(copy + at * build.STORED_BYTES, get(row, at), build.LANES)


@inline
def list_evenly(addresses: Ints, start: int, count: int, stride: int) -> None:
    for n in range(0, count, build.LANES):
        store(addresses + n, (lane_numbers() + n) * stride + start)

"""Moves whole rows between a user's tensor and scratch memory."""

from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.language import inline
from framework.kernels.cpu.native.memory import fetch, put, store
from framework.kernels.cpu.native.simd import lane_numbers
from framework.kernels.cpu.records import Array, Ints, Reals


@inline
def row_of(matrix: Array, row: int) -> int:
    return matrix.data + row * matrix.strides[0]


@inline
def read_row(target: Reals, address: int, stride: int, size: int) -> None:
    """Widen a row, with zeros up to a whole vector."""
    for at in range(0, size, build.LANES):
        store(target + at, fetch(address + at * stride, stride, size - at))


@inline
def stage_row(copy: int, address: int, tensor: Array) -> None:
    """Copy a row in its own dtype, dense and with zeros up to a whole vector."""
    size, stride = tensor.shape[3], tensor.strides[3]
    for at in range(0, size, build.LANES):
        x = fetch(address + at * stride, stride, size - at)
        put(copy + at * build.STORED_BYTES, x, build.LANES)


@inline
def list_evenly(addresses: Ints, start: int, count: int, stride: int) -> None:
    for n in range(0, count, build.LANES):
        store(addresses + n, (lane_numbers() + n) * stride + start)

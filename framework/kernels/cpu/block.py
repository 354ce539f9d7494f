"""The fused blocks on the CPU."""

import math
import threading

import numpy as np

from framework.dtypes import DType, Tensor
from framework.kernels.cpu import product, step
from framework.kernels.cpu.records import CACHE_LINE, aligned_bytes, round_up
from framework.kernels.fused.block import Block

_LEAST_POOLED, _MOST_KEPT = 128 << 10, 64 << 20  # bytes


class _Kept(threading.local):
    """Large temporaries reuse this. Fresh ones would spend a sixth of a call on page faults."""

    memory = np.empty(0, np.uint8)


_kept = _Kept()


class _Tools:
    forward = staticmethod(step.forward)
    backward = staticmethod(step.backward)

    def __init__(self) -> None:
        self.used = 0

    def matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        used = self.used
        product.matmul(a, b, out, self.empty)
        self.used = used

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        if size < _LEAST_POOLED or start + size > _MOST_KEPT:
            return np.empty(shape, dtype)
        self.used += round_up(size, CACHE_LINE)
        if self.used > _kept.memory.size:  # earlier temporaries keep the old memory alive
            buffer, address = aligned_bytes(self.used)
            _kept.memory = buffer[address - buffer.ctypes.data :][: self.used]
        return _kept.memory[start : start + size].view(dtype).reshape(shape)


def forward(block: Block, backend: str = "") -> None:
    block.forward(_Tools(), backend)


def backward(block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_Tools(), grads, backend)

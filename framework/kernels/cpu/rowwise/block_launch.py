"""The fused blocks on the CPU."""

import math

import numpy as np

from framework.base.addresses import CACHE_LINE
from framework.base.dtypes import DType, Tensor
from framework.kernels import tracing
from framework.kernels.cpu.host import workspace
from framework.kernels.cpu.host.records import round_up
from framework.kernels.cpu.matmul import launch as product
from framework.kernels.cpu.rowwise import step_launch as step
from framework.kernels.lowering.block import Block

_LEAST_POOLED = 128 << 10  # bytes


class _Tools:
    forward = staticmethod(step.forward)
    backward = staticmethod(step.backward)

    def __init__(self) -> None:
        self.used, self.block = 0, workspace.NOTHING

    def matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        used = self.used
        product.matmul(a, b, out, self.empty)
        self.used = used

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        if size < _LEAST_POOLED or start + size > workspace.MOST_KEPT or tracing.current.get():
            return tracing.allocate(np, shape, dtype)
        self.used += round_up(size, CACHE_LINE)
        if self.used > len(self.block[0]):  # earlier temporaries keep the old memory alive
            self.block = workspace.temporaries.take(self.used)
        return self.block[0][start : start + size].view(dtype).reshape(shape)


def forward(block: Block, backend: str = "") -> None:
    block.forward(tools := _Tools(), backend)
    workspace.temporaries.give_back(tools.block)


def backward(block: Block, grads: Block, backend: str = "") -> None:
    block.backward(tools := _Tools(), grads, backend)
    workspace.temporaries.give_back(tools.block)

"""The fused blocks, on array code."""

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, DType, Tensor
from framework.kernels.lowering.block import Block
from framework.kernels.math import step
from framework.kernels.math.product import product


class _Tools:
    forward = staticmethod(step.forward)
    backward = staticmethod(step.backward)

    def __init__(self, block: Block) -> None:
        self.xp = device_of(block.x).xp

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.xp.empty(shape, dtype)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        real = ACCUMULATOR[out.dtype]
        step.store(out, product(a.astype(real, copy=False), b.astype(real, copy=False)))


def forward(block: Block, backend: str = "") -> None:
    block.forward(_Tools(block), backend)


def backward(block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_Tools(block), grads, backend)

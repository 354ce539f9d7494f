"""The fused blocks on the CPU."""

import numpy as np

from framework.dtypes import DType, Tensor
from framework.kernels.cpu import product, step
from framework.kernels.fused.block import Block


class _Tools:
    matmul = staticmethod(product.matmul)
    forward = staticmethod(step.forward)
    backward = staticmethod(step.backward)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return np.empty(shape, dtype)


def forward(block: Block, backend: str = "") -> None:
    block.forward(_Tools(), backend)


def backward(block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_Tools(), grads, backend)

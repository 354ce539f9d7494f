"""The fused blocks on the GPU: cuBLAS for the products, and the fused step between them."""

from framework.base.devices import device_of
from framework.kernels.cuda.host import blas
from framework.kernels.cuda.host.arguments import Temporaries
from framework.kernels.cuda.rowwise import step
from framework.kernels.lowering.block import Block


class _Tools(Temporaries):
    forward = staticmethod(step.forward)
    backward = staticmethod(step.backward)
    matmul = staticmethod(blas.matmul)


def forward(block: Block, backend: str = "") -> None:
    block.forward(_Tools(device_of(block.x)), backend)


def backward(block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_Tools(device_of(block.x)), grads, backend)

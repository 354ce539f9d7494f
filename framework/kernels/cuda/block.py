"""The fused blocks on the GPU: cuBLAS for the products, and the fused step between them."""

from framework.devices import device_of
from framework.dtypes import Tensor
from framework.kernels.cuda import step
from framework.kernels.cuda.arguments import Temporaries
from framework.kernels.fused.block import Block


class _Tools(Temporaries):
    forward = staticmethod(step.forward)
    backward = staticmethod(step.backward)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        # CuPy goes straight to cuBLAS, in the operands' own dtype, only for this form.
        if not out.flags.c_contiguous:
            a, b, out = b.T, a.T, out.T
        self.device.xp.matmul(a, b, out=out)


def forward(block: Block, backend: str = "") -> None:
    block.forward(_Tools(device_of(block.x)), backend)


def backward(block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_Tools(device_of(block.x)), grads, backend)

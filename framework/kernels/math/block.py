"""The fused blocks on `math`, whose products and steps are each a step in Python."""

from functools import partial

import numpy as np

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.lowering.block import Block
from framework.kernels.lowering.step import Tools
from framework.kernels.math import step
from framework.kernels.math.product import product
from framework.kernels.math.stages import stages
from framework.kernels.program import Builder


@np.errstate(all="ignore")  # rows of padding may hold anything
def matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    real = ACCUMULATOR[out.dtype]
    step.store(out, product(a.astype(real, copy=False), b.astype(real, copy=False)))


def _tools(program: Builder) -> Tools:
    return Tools(
        program,
        matmul=partial(program.call, matmul),
        forward=partial(program.call, step.forward),
        backward=partial(program.call, step.backward),
        stages=partial(stages, program),
    )


def forward(program: Builder, block: Block, backend: str = "") -> None:
    block.forward(_tools(program), backend)


def backward(program: Builder, block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_tools(program), grads, backend)

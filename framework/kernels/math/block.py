"""The fused blocks on `math`, whose products and steps are each a step in Python."""

from functools import partial

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.lowering.block import Block
from framework.kernels.lowering.step import Tools
from framework.kernels.math import step
from framework.kernels.math.product import product
from framework.kernels.program import Builder


def _matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    real = ACCUMULATOR[out.dtype]
    step.store(out, product(a.astype(real, copy=False), b.astype(real, copy=False)))


def _tools(program: Builder) -> Tools:
    functions = _matmul, step.forward, step.backward
    return Tools(program, *(partial(program.call, function) for function in functions))


def forward(program: Builder, block: Block, backend: str = "") -> None:
    block.forward(_tools(program), backend)


def backward(program: Builder, block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_tools(program), grads, backend)

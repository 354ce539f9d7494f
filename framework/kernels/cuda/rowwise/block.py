"""The fused blocks on the GPU: cuBLAS for the products, and the fused step between them."""

from functools import partial
from typing import Any

from framework.kernels.cuda.host import blas
from framework.kernels.cuda.rowwise import step
from framework.kernels.cuda.stages import stages
from framework.kernels.lowering.block import Block
from framework.kernels.lowering.step import Tools
from framework.kernels.program import Builder


def _tools(program: Builder) -> Tools:
    functions: tuple[Any, ...] = blas.matmul, step.forward, step.backward, stages
    return Tools(program, *(partial(function, program) for function in functions))


def forward(program: Builder, block: Block, backend: str = "") -> None:
    block.forward(_tools(program), backend)


def backward(program: Builder, block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_tools(program), grads, backend)

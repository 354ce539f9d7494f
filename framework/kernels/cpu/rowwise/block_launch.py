"""The fused blocks on the CPU."""

from functools import partial
from typing import Any

from framework.kernels.cpu.host.repeat_launch import Repeater
from framework.kernels.cpu.matmul.launch import matmul
from framework.kernels.cpu.rowwise import step_launch
from framework.kernels.cpu.stages_launch import stages
from framework.kernels.lowering.block import Block
from framework.kernels.lowering.step import Tools
from framework.kernels.program import Builder


def _tools(program: Builder) -> Tools:
    functions: tuple[Any, ...] = matmul, step_launch.forward, step_launch.backward, stages
    tools = Tools(program, *(partial(function, program) for function in functions))
    return tools._replace(repeat=Repeater(program))


def forward(program: Builder, block: Block, backend: str = "") -> None:
    block.forward(_tools(program), backend)


def backward(program: Builder, block: Block, grads: Block, backend: str = "") -> None:
    block.backward(_tools(program), grads, backend)

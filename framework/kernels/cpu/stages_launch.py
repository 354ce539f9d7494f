"""The ops that are made of rotations and attention, on the CPU."""

from functools import partial

from framework.kernels.cpu.attention import launch
from framework.kernels.cpu.rowwise.rotation_launch import rotate
from framework.kernels.lowering.cached_attention import Staged, Stages
from framework.kernels.program import Builder


def stages(program: Builder, backend: str) -> Stages:
    return Stages(program, partial(rotate, program), partial(launch.forward, program))


def forward(program: Builder, lowered: Staged, backend: str) -> None:
    lowered.run(stages(program, backend))

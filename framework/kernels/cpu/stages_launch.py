"""The ops that are made of rotations and attention, on the CPU."""

from functools import partial

from framework.kernels.cpu.attention import launch
from framework.kernels.cpu.rowwise.rotation_launch import rotate
from framework.kernels.lowering.cached_attention import Stages
from framework.kernels.program import Builder


def stages(program: Builder, backend: str) -> Stages:
    return Stages(program, partial(rotate, program), partial(launch.forward, program))

"""The ops that are made of rotations and attention, with each of those as a step in Python."""

from functools import partial

from framework.kernels.lowering.cached_attention import Staged, Stages
from framework.kernels.math import attention, rotation
from framework.kernels.program import Builder


def stages(program: Builder, backend: str) -> Stages:
    return Stages(
        program, partial(rotation.rotate, program), partial(program.call, attention.forward)
    )


def forward(program: Builder, lowered: Staged, backend: str) -> None:
    lowered.run(stages(program, backend))

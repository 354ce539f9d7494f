"""The ops that are made of rotations and attention, on the GPU."""

from functools import partial

from framework.kernels.cuda.attention.launch import flash_forward, tiled_forward
from framework.kernels.cuda.rowwise.rotation import rotate
from framework.kernels.lowering.cached_attention import Staged, Stages
from framework.kernels.program import Builder


def stages(program: Builder, backend: str) -> Stages:
    attend = flash_forward if backend == "flash" else tiled_forward
    return Stages(program, partial(rotate, program), partial(attend, program))


def forward(program: Builder, lowered: Staged, backend: str) -> None:
    lowered.run(stages(program, backend))

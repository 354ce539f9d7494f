"""A CUDA kernel as a step of a program."""

from collections.abc import Callable
from typing import Any, NamedTuple

from framework.base.devices import Device
from framework.base.dtypes import Tensor
from framework.base.hooks import BadInputError
from framework.base.numbers import ceil_div
from framework.kernels.cuda.host import runtime
from framework.kernels.cuda.host.runtime import Kernel, Unit
from framework.kernels.cuda.host.structs import Struct, words_of
from framework.kernels.program import Builder, Record

MOST_BLOCKS = 2**31 - 1
_WARPS_PER_BLOCK = 4


class KernelLaunch(NamedTuple):
    device: Device
    kernel: Kernel
    blocks: int
    record: Record

    def starter(self, words: Tensor, team: Any) -> Callable[[], None]:
        # CUDA copies a launch's parameters at once, so the next call may overwrite these words.
        argument = words[self.record.first :][: self.record.count]
        return runtime.starter(self.device, self.kernel, self.blocks, argument)

    def __str__(self) -> str:
        unit, name, threads, shared_bytes = self.kernel
        element = dict(unit.constants).get("Element")
        return (
            f"CUDA kernel {name}{'' if element is None else f' ({element})'}: "
            f"{self.blocks:,} blocks of {threads} threads, "
            f"each with {shared_bytes:,} bytes of shared memory"
        )


def launch_kernel(program: Builder, kernel: Kernel, blocks: int, arguments: Struct) -> None:
    if blocks > MOST_BLOCKS:
        raise BadInputError(f"{kernel.name} needs {blocks} blocks; a GPU takes {MOST_BLOCKS}")
    if blocks:  # CuPy would round an empty grid up to one block
        record = program.record(words_of(arguments, kernel.unit.real))
        program.launch(KernelLaunch(program.device, kernel, blocks, record))


def launch_warps(program: Builder, unit: Unit, name: str, tasks: int, arguments: Struct) -> None:
    """For a kernel that gives each task to one warp, as in `quads.cuh`."""
    kernel = Kernel(unit, name, 32 * _WARPS_PER_BLOCK)
    launch_kernel(program, kernel, ceil_div(tasks, _WARPS_PER_BLOCK), arguments)

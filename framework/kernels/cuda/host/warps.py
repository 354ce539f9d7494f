"""Launches the kernels that give each task to one warp, as in `quads.cuh`."""

import functools

from framework.base.devices import Device
from framework.base.dtypes import ACCUMULATOR, DType
from framework.kernels.cuda.host.arguments import Words
from framework.kernels.cuda.host.runtime import Unit, load, pack

_WARPS_PER_BLOCK = 4


@functools.cache
def unit(file: str, dtype: DType) -> Unit:
    return Unit(file, (("Element", dtype), ("Real", ACCUMULATOR[dtype])))


def launch(device: Device, source: Unit, name: str, tasks: int, words: Words) -> None:
    kernel = load(device, source, name, 32 * _WARPS_PER_BLOCK)
    kernel.launch(-(-tasks // _WARPS_PER_BLOCK), pack(words))

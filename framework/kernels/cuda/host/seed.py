"""Puts a dropout seed on the GPU without waiting for it."""

from framework.base.devices import device_of
from framework.base.dtypes import Tensor
from framework.kernels.cuda.host.graphs import is_capturing
from framework.kernels.cuda.host.runtime import Unit, load, pack

UNIT = Unit("seed.cu")


def fill(seed_offset: Tensor, seed: int, offset: int) -> None:
    """Write `[seed, offset]`. In a CUDA graph, each replay writes another offset."""
    device = device_of(seed_offset)
    words = (seed_offset.data.ptr, seed, offset, is_capturing(device.xp.cuda))
    load(device, UNIT, "fill_seed", 1).launch(1, pack(words))

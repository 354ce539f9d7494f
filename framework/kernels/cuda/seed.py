"""Puts a dropout seed on the GPU without waiting for it."""

from framework.devices import device_of
from framework.dtypes import Tensor
from framework.kernels.cuda.arguments import Temporaries
from framework.kernels.cuda.runtime import Unit, is_capturing, load, pack

UNIT = Unit("seed.cu")


def fill(seed_offset: Tensor, seed: int, offset: int) -> None:
    """Write `[seed, offset]`. In a CUDA graph, each replay writes another offset."""
    device = device_of(seed_offset)
    Temporaries(device).hold(seed_offset)  # an op may drop it, while replays still write to it
    words = (seed_offset.data.ptr, seed, offset, is_capturing(device))
    load(device, UNIT, "fill_seed", 1).launch(1, pack(words))

"""Puts a dropout seed on the GPU without waiting for it."""

from typing import Annotated

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import INT64, Tensor
from framework.kernels.cuda.host.graphs import is_capturing
from framework.kernels.cuda.host.runtime import Kernel, Unit, starter
from framework.kernels.cuda.host.structs import I64, Bool, Pointer, Struct, words_of

KERNEL = Kernel(Unit("seed.cu"), "fill_seed", 1)


class SeedParams(Struct):
    seed_offset: Annotated[Pointer, "i64*"]
    seed: I64
    offset: I64
    in_graph: Bool


def fill(seed_offset: Tensor, seed: int, offset: int) -> None:
    """Write `[seed, offset]`. In a CUDA graph, each replay writes another offset."""
    device = device_of(seed_offset)
    arguments = SeedParams(
        seed_offset=seed_offset.data.ptr,
        seed=seed,
        offset=offset,
        in_graph=is_capturing(device.xp.cuda),
    )
    starter(device, KERNEL, 1, np.array(words_of(arguments), INT64))()

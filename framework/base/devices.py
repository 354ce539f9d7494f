"""Where an array lives. All CuPy use goes through `Device.xp`, so nothing here imports it."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from framework.base.dtypes import Tensor


class Device(NamedTuple):
    kind: str  # "cpu" or "cuda"
    ordinal: int
    xp: Any  # the array module: numpy or cupy

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.ordinal}"

    @property
    def capability(self) -> int:
        """A GPU's compute capability, such as 90 for an H100."""
        return _capability(self)


@functools.cache
def _capability(device: Device) -> int:
    return int(device.xp.cuda.Device(device.ordinal).compute_capability)


CPU = Device("cpu", 0, np)


def is_native(value: object) -> bool:
    """Whether kernels take `value` as it is: a NumPy or CuPy array."""
    cupy = sys.modules.get("cupy")
    return isinstance(value, np.ndarray) or (cupy is not None and isinstance(value, cupy.ndarray))


def device_of(array: Tensor) -> Device:
    if isinstance(array, np.ndarray):
        return CPU
    return Device("cuda", array.device.id, sys.modules["cupy"])

"""The places where an op can be run."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from framework.base.dtypes import BYTE, Tensor, is_float8


class Target(NamedTuple):
    name: str
    to_device: Callable[[Tensor], Tensor]  # copies a NumPy array
    to_host: Callable[[Tensor], Tensor]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


def through_bytes(move: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """CuPy holds float8 only as a view."""
    return lambda x: move(x.view(BYTE)).view(x.dtype) if is_float8(x.dtype) else move(x)


CPU = Target("cpu", np.array, np.asarray)
GPU = Target(
    "gpu",
    through_bytes(lambda x: importlib.import_module("cupy").array(x)),
    through_bytes(lambda x: x.get()),
)


def available_targets() -> list[Target]:
    """The CPU, and the GPU if CuPy finds one."""
    try:
        has_gpu = importlib.import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        has_gpu = False
    return [CPU, GPU] if has_gpu else [CPU]

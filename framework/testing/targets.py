"""The places where an op can be run."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from framework.base.dtypes import Tensor


class Target(NamedTuple):
    name: str
    to_device: Callable[[Tensor], Tensor]  # copies a NumPy array
    to_host: Callable[[Tensor], Tensor]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


CPU = Target("cpu", np.array, np.asarray)
GPU = Target("gpu", lambda x: importlib.import_module("cupy").array(x), lambda x: x.get())


def available_targets() -> list[Target]:
    """The CPU, and the GPU if CuPy finds one."""
    try:
        has_gpu = importlib.import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        has_gpu = False
    return [CPU, GPU] if has_gpu else [CPU]

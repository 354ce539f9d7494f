"""NVIDIA's C libraries, for the calls that CuPy does not wrap or will not make."""

import ctypes
import functools
import importlib
from typing import Any

from framework.base.system import SYSTEM


@functools.cache
def driver() -> Any:
    return ctypes.CDLL(SYSTEM.cuda_driver)


@functools.cache
def cublas() -> Any:
    """The copy that CuPy uses, found as CuPy finds it."""
    pathfinder = importlib.import_module("cuda.pathfinder")
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)


def call(library: Any, name: str, *arguments: Any) -> None:
    """A plain Python integer is passed as a C `int`."""
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")

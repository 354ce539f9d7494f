"""PyTorch's OpenMP team. Its idle threads spin, so threads of our own would compete with them."""

import ctypes
import functools

import torch

from framework.kernels.cpu.host.openmp import OpenMpTeam


@functools.cache
def team(threads: int) -> OpenMpTeam | None:
    """None where PyTorch has no runtime with GNU OpenMP's entry points."""
    if not torch.backends.openmp.is_available():
        return None
    # A symbol is looked up in a library's dependencies too, so this finds the runtime in use.
    library = ctypes.CDLL(torch._C.__file__)
    return OpenMpTeam(library, threads) if hasattr(library, "GOMP_parallel") else None

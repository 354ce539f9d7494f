"""Keeps CuPy on PyTorch's device, stream and memory, so that neither has to wait for the other."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from framework.base.devices import CPU, Device
from framework.kernels.cuda.host import graphs
from framework.kernels.cuda.host.context import Result, on_stream


@functools.cache
def _cupy_stream(cupy: Any, ordinal: int, handle: int) -> Any:
    """For the current stream. PyTorch has a fixed few, and never destroys one."""
    return cupy.cuda.Stream.from_external(torch.cuda.current_stream(ordinal))


def on_current_stream(ordinal: int, function: Callable[[], Result]) -> Result:
    """Call `function` with CuPy on one of PyTorch's GPUs, and on its current stream there."""
    cupy = sys.modules.get("cupy") or importlib.import_module("cupy")
    # `torch.cuda.device` and `current_stream`, less the objects that they make.
    before = torch.cuda._exchange_device(ordinal)
    try:
        cupy.cuda.runtime.setDevice(ordinal)  # which gives a new thread the context
        stream = _cupy_stream(cupy, ordinal, torch._C._cuda_getCurrentRawStream(ordinal))
        return on_stream(cupy.cuda, stream, function)
    finally:
        torch.cuda._maybe_exchange_device(before)


class _Allocator(graphs.Allocator):
    """Gives CuPy memory from PyTorch's pool. Each block has its `storage`."""

    def __init__(self, cupy: Any, device: torch.device) -> None:
        self._device, self._pointer = device, cupy.cuda.MemoryPointer
        self._memory = type("TorchMemory", (cupy.cuda.UnownedMemory,), {})

    def __call__(self, size: int) -> Any:
        block = torch.empty(size, dtype=torch.uint8, device=self._device)
        memory = self._memory(block.data_ptr(), size, block, self._device.index)
        memory.storage = block.untyped_storage()
        return self._pointer(memory, 0)


_allocator = functools.cache(_Allocator)


def allocating_from_torch(device: torch.device) -> AbstractContextManager[Any]:
    cupy = importlib.import_module("cupy")
    return cupy.cuda.using_allocator(_allocator(cupy, device))


def torch_follows_cupy(device: Device) -> AbstractContextManager[Any]:
    """PyTorch, and so NCCL, orders its work on CuPy's current stream."""
    if device is CPU:
        return nullcontext()
    pointer = device.xp.cuda.get_current_stream(device.ordinal).ptr
    if pointer == torch.cuda.current_stream(device.ordinal).cuda_stream:
        return nullcontext()
    if not pointer:
        return torch.cuda.stream(torch.cuda.default_stream(device.ordinal))
    return torch.cuda.stream(torch.cuda.get_stream_from_external(pointer, device.ordinal))

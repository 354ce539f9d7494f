"""Keeps CuPy and PyTorch on one stream, so that neither has to wait for the other."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from framework.devices import CPU, Device


@contextmanager
def cupy_follows_torch(device: torch.device) -> Iterator[None]:
    """CuPy launches on PyTorch's current stream, and allocates from PyTorch's pool."""
    from cupy import cuda

    def allocate(size: int) -> Any:
        block = torch.empty(size, dtype=torch.uint8, device=device)
        return cuda.MemoryPointer(
            cuda.UnownedMemory(block.data_ptr(), size, block, device.index), 0
        )

    with (
        cuda.Device(device.index),
        cuda.Stream.from_external(torch.cuda.current_stream(device)),
        cuda.using_allocator(allocate),
    ):
        yield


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

"""PyTorch tensors as a replay takes them: by their addresses, with no array in between."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

import numpy as np
import torch

from framework.base.devices import CPU, Device
from framework.base.dtypes import BFLOAT16, Tensor
from framework.base.view import ALIGNMENT
from framework.interop.torch import cuda, threads, views
from framework.kernels.cpu.host.openmp import host_team
from framework.kernels.tracing import Allocation
from framework.runtime import replay
from framework.runtime.script import Allocator

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
STATE_LIMIT = 2**62


def random_state(device: torch.device) -> torch.Tensor:
    """A `(seed, offset)` from the device's generator, which checkpointing restores."""
    return torch.randint(STATE_LIMIT, (2,), device=device)


def _torch_device(device: Device) -> torch.device:
    return torch.device(str(device))


class Tensors(replay.Arrays):
    to_array = staticmethod(views.to_array)

    def sign(self, key: list[Any], positions: Sequence[int]) -> list[int] | None:
        addresses = []
        for position in positions:
            if (tensor := key[position]) is not None:
                if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
                    return None
                addresses.append(address := tensor.data_ptr())
                place = -1 if tensor.is_cpu else (tensor.device, address % ALIGNMENT)
                key[position] = (tensor.shape, tensor.stride(), tensor.dtype, place)
        key.append(torch.get_num_threads())
        return None if 0 in addresses else addresses

    def host_indices(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) is not torch.Tensor:
            return super().host_indices(value)
        if not value.is_cpu or value.numel() > replay.MOST_INDICES:
            return None
        return value.dtype, value.shape, *value.flatten().tolist()

    def allocator(self, device: Device, allocation: Allocation) -> Allocator:
        shape, dtype, zeroed = allocation
        if device is not CPU:
            make = torch.zeros if zeroed else torch.empty
            kind, home = views.TORCH_DTYPES[dtype], _torch_device(device)
            return lambda: (x := make(shape, dtype=kind, device=home), x.data_ptr())
        # NumPy allocates faster, and asks for huge pages.
        array, wrap = np.zeros if zeroed else np.empty, torch.from_numpy
        if dtype == BFLOAT16:
            return lambda: (x := wrap(array(shape, np.int16)).view(torch.bfloat16), x.data_ptr())
        return lambda: (x := wrap(array(shape, dtype)), x.data_ptr())

    def next_seed(self, device: Device) -> tuple[Tensor, int]:
        return (state := random_state(_torch_device(device))), state.data_ptr()

    def run(self, like: Tensor, function: Callable[[], Any]) -> Any:
        if like.is_cuda:
            return cuda.on_current_stream(like.get_device(), function)
        context = copy_context()  # so that no interrupt can leave the team set
        context.run(host_team.set, threads.team(torch.get_num_threads()))
        return context.run(function)

"""What the runtime needs of PyTorch's tensors. It knows nothing of autograd or tracing."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

from framework.base.devices import CPU, Device
from framework.base.dtypes import BFLOAT16, DType, Tensor
from framework.base.registry import Op
from framework.base.view import ALIGNMENT
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.autocast import autocast
from framework.interop.torch import cuda, threads, views
from framework.kernels.cpu.host.openmp import OpenMpTeam
from framework.kernels.program import Allocation
from framework.runtime.adapter import Adapter, Maker, Result

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_STATE_LIMIT = 2**62


def _cast(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    return tensor.to(views.TORCH_DTYPES[dtype])


def refuse_lazy(tensor: torch.Tensor) -> None:
    """For a tensor that is to be written."""
    if tensor.is_neg() or tensor._is_zerotensor():
        raise TypeError(
            "is a lazily negated or zero tensor, whose memory does not hold its values; "
            "write into its clone()"
        )


def repeatable_state(device: torch.device, wants_gradient: bool) -> torch.Tensor:
    """A `(seed, offset)` that comes out the same if a compiler draws it again to save memory.

    The compiler restores the generator only for draws that are marked as a checkpoint marks them.
    It refuses that mark in a graph that has no backward.
    """
    before = traceback.current_meta
    try:
        if wants_gradient:
            traceback.current_meta = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE} | before
        # Inductor would swap the plain overload for a draw of its own, and lose the mark.
        return torch.ops.aten.randint.generator(_STATE_LIMIT, [2], generator=None, device=device)
    finally:
        traceback.current_meta = before


class TorchAdapter(Adapter):
    kind = "a PyTorch tensor"
    tensor_type = torch.Tensor
    counts_elements = True
    to_array = staticmethod(views.to_array)

    def describe_data(
        self, op: Op, values: list[Any], positions: Sequence[int], key: list[Any]
    ) -> list[int]:
        addresses = []
        for position in positions:
            if (tensor := values[position]) is None:
                continue
            try:
                is_plain = type(tensor) in PLAIN_TYPES and not tensor.is_neg()
                shape, address = (tensor.shape, tensor.data_ptr()) if is_plain else ((), 0)
            except RuntimeError:  # sparse or nested
                address = 0
            if not address:
                tensor = values[position] = self.admit(op, position, tensor, views.readable)
                shape, address = tensor.shape, tensor.data_ptr()
            addresses.append(address)
            place = None if tensor.is_cpu else (tensor.device, address % ALIGNMENT)
            key[position] = shape, tensor.stride(), tensor.dtype, place
        key.append(torch.get_num_threads())
        return addresses

    def maker(self, device: Device, allocation: Allocation) -> Maker:
        shape, dtype, zeroed = allocation
        if device is not CPU:
            make = torch.zeros if zeroed else torch.empty
            kind, home = views.TORCH_DTYPES[dtype], torch.device(str(device))
            return lambda: (x := make(shape, dtype=kind, device=home), x.data_ptr())
        # NumPy allocates faster, and asks for huge pages.
        array, wrap = np.zeros if zeroed else np.empty, torch.from_numpy
        if dtype == BFLOAT16:
            return lambda: (x := wrap(array(shape, np.int16)).view(torch.bfloat16), x.data_ptr())
        return lambda: (x := wrap(array(shape, dtype)), x.data_ptr())

    def next_seed(self, device: Device) -> tuple[Tensor, int]:
        """From the device's generator, which checkpointing restores."""
        return (state := torch.randint(_STATE_LIMIT, (2,), device=str(device))), state.data_ptr()

    def team(self) -> OpenMpTeam | None:
        return threads.team(torch.get_num_threads())

    def within(
        self, device: Device, allocates: bool, function: Callable[..., Result], *args: Any
    ) -> Result:
        if device is CPU:
            return function(*args)
        with cuda.allocating_from_torch(torch.device(str(device))) if allocates else nullcontext():
            return cuda.on_current_stream(device.ordinal, lambda: function(*args))

    def mark_written(self, op: Op, position: int, tensor: Tensor) -> None:
        self.admit(op, position, tensor, refuse_lazy)
        torch.autograd.graph.increment_version(tensor)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def meta(self, tensor: Tensor) -> MetaTensor:
        """A symbolic size is unknown."""
        sizes = [size if isinstance(size, int) else None for size in tensor.shape]
        return MetaTensor(sizes, views.numpy_dtype(tensor))

    def autocast(self, op: Op, args: list[Any]) -> list[Any]:
        device = args[op.lead].device.type
        if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
            return args
        return autocast(self, op, args, views.NUMPY_DTYPES[torch.get_autocast_dtype(device)], _cast)


ADAPTER = TorchAdapter()

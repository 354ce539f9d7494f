"""The sum across processes behind `ring_id`, on `torch.distributed`."""

import sys
from typing import Any

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels import tracing

# Process groups by `ring_id`. 0 is always the default group, and is not listed.
groups: dict[int, Any] = {}


def _group(ring_id: int) -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        raise ValueError(
            f"ring_id is {ring_id}, but torch.distributed is not initialised; call "
            "torch.distributed.init_process_group first, or pass ring_id=-1 for one process"
        )
    if ring_id == 0:
        return distributed.group.WORLD
    if ring_id not in groups:
        raise ValueError(
            f"ring_id must be one of {[0, *sorted(groups)]}, got {ring_id}; 0 is the default "
            "group, and framework.distributed.register_ring adds others"
        )
    return groups[ring_id]


def check_ring(ring_id: int) -> None:
    """Raise ValueError unless `ring_id` names a process group. Nothing is communicated."""
    tracing.refuse()  # the groups may change, and a sum over one is no launch
    _group(ring_id)


def all_reduce(array: Tensor, ring_id: int) -> None:
    """Replace a NumPy or CuPy `array` with its sum over the processes of `ring_id`."""
    group = _group(ring_id)
    import torch

    from framework.interop.torch.cuda import torch_follows_cupy
    from framework.interop.torch.views import to_tensor

    # Transports take contiguous memory, and would round a half type after each addition.
    total = array.astype(ACCUMULATOR[array.dtype], order="C", copy=False)
    with torch_follows_cupy(device_of(array)):
        torch.distributed.all_reduce(to_tensor(total), group=group)
    if total is not array:
        array[...] = total.astype(array.dtype, copy=False)

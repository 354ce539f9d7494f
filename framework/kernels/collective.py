"""The sum across processes behind `ring_id`, on `torch.distributed`."""

import sys
from typing import Any

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.base.hooks import BadInputError
from framework.base.libraries import ALL_REDUCE
from framework.base.registry import resolve

# Process groups by `ring_id`. 0 is always the default group, and is not listed.
groups: dict[int, Any] = {}


def _group(ring_id: int) -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        raise BadInputError(
            f"ring_id is {ring_id}, but torch.distributed is not initialised; call "
            "torch.distributed.init_process_group first, or pass ring_id=-1 for one process"
        )
    if ring_id == 0:
        return distributed.group.WORLD
    if ring_id not in groups:
        raise BadInputError(
            f"ring_id must be one of {[0, *sorted(groups)]}, got {ring_id}; 0 is the default "
            "group, and framework.distributed.register_ring adds others"
        )
    return groups[ring_id]


def check_ring(ring_id: int) -> None:
    """Raise ValueError unless `ring_id` names a process group. Nothing is communicated."""
    _group(ring_id)


def all_reduce(array: Tensor, ring_id: int) -> None:
    """Replace a NumPy or CuPy `array` with its sum over the processes of `ring_id`."""
    # Transports take contiguous memory, and would round a half type after each addition.
    total = array.astype(ACCUMULATOR[array.dtype], order="C", copy=False)
    resolve(ALL_REDUCE)(total, _group(ring_id))
    if total is not array:
        array[...] = total.astype(array.dtype, copy=False)

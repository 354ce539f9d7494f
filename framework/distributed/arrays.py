"""NumPy and CuPy arrays on their way through `torch.distributed`, which takes only tensors."""

from collections.abc import Callable
from typing import Any

import torch

from framework.base.devices import CPU, device_of, is_native
from framework.base.dtypes import Tensor
from framework.interop.torch.cuda import torch_follows_cupy
from framework.interop.torch.views import to_array, to_tensor


def _as_tensor(array: Tensor) -> torch.Tensor:
    # PyTorch has no read-only tensors and no negative strides.
    is_read_only = device_of(array) is CPU and not array.flags.writeable
    is_awkward = is_read_only or any(step < 0 or step % array.itemsize for step in array.strides)
    return to_tensor(array.copy() if is_awkward else array)


@torch.compiler.disable
def on_tensors(function: Callable[..., torch.Tensor], *given: Any) -> Tensor:
    """`function(*given)`, never compiled. If all are NumPy or CuPy arrays, so is the result."""
    if not all(map(is_native, given)):
        return function(*given)
    with torch_follows_cupy(device_of(given[0])):
        return to_array(function(*map(_as_tensor, given)))


def check_tensors(**given: Any) -> None:
    for name, value in given.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"expected only PyTorch tensors, or only NumPy or CuPy arrays, but {name} is "
                f"of type {type(value).__name__}"
            )

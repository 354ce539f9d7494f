"""NumPy and CuPy arrays summed by `torch.distributed`."""

from typing import Any

import torch

from framework.base.devices import device_of
from framework.base.dtypes import Tensor
from framework.interop.torch.cuda import torch_follows_cupy
from framework.interop.torch.views import to_tensor


def all_reduce(array: Tensor, group: Any) -> None:
    with torch_follows_cupy(device_of(array)):
        torch.distributed.all_reduce(to_tensor(array), group=group)

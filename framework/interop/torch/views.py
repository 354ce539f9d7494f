"""PyTorch tensors as NumPy or CuPy arrays, and back, on the same memory."""

import numpy as np
import torch

from framework.dtypes import BFLOAT16, Tensor


def to_tensor(array: Tensor) -> torch.Tensor:
    # NumPy exports no bfloat16, so its bits travel as int16.
    if array.dtype == BFLOAT16:
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if type(array) is np.ndarray else torch.from_dlpack(array)

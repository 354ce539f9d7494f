"""The matrix product of NumPy or CuPy arrays."""

import numpy as np

from framework.devices import device_of
from framework.dtypes import Tensor
from framework.kernels.cuda import blas


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for operands with the same leading axes."""
    if isinstance(a, np.ndarray):
        return a @ b
    dtype = np.result_type(a.dtype, b.dtype)
    out = device_of(a).xp.empty((*a.shape[:-1], b.shape[-1]), dtype)
    blas.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False), out)
    return out

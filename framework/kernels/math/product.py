"""The matrix product of NumPy or CuPy arrays."""

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import FLOAT64, Tensor
from framework.kernels.cuda.host import blas

_MOST_TERMS = 1024  # in one float32 sum, whose error grows with their number


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for operands with the same leading axes. Parts of a long sum add up in float64."""
    if a.dtype == FLOAT64 or a.shape[-1] <= _MOST_TERMS:
        return _at_once(a, b)
    total = device_of(a).xp.zeros((*a.shape[:-1], b.shape[-1]), FLOAT64)
    for first in range(0, a.shape[-1], _MOST_TERMS):
        total += _at_once(
            a[..., first : first + _MOST_TERMS], b[..., first : first + _MOST_TERMS, :]
        )
    return total.astype(np.result_type(a.dtype, b.dtype))


def _at_once(a: Tensor, b: Tensor) -> Tensor:
    if isinstance(a, np.ndarray):
        return a @ b
    dtype = np.result_type(a.dtype, b.dtype)
    out = device_of(a).xp.empty((*a.shape[:-1], b.shape[-1]), dtype)
    blas.matmul_arrays(a.astype(dtype, copy=False), b.astype(dtype, copy=False), out)
    return out

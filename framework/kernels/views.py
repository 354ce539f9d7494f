"""Arrays in the form that a pass over them needs, with no copy that can be spared."""

from typing import Any

from framework.base.dtypes import DType, Tensor


def unbroadcast(array: Tensor) -> Tensor:
    """`array` with size 1 along each axis on which it only repeats itself."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def dense(xp: Any, array: Tensor, dtype: DType) -> Tensor:
    """`array` in C order and in `dtype`, as an array of `xp`."""
    is_ready = isinstance(array, xp.ndarray) and array.dtype == dtype and array.flags.c_contiguous
    return array if is_ready else xp.asarray(array, dtype=dtype, order="C")

"""Views that spare a pass over an array from visiting a broadcast element twice."""

from framework.dtypes import Tensor


def unbroadcast(array: Tensor) -> Tensor:
    """`array` with size 1 along each axis on which it only repeats itself."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]

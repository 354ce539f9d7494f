"""Whether two arrays may share memory, judged by the first and last byte of each."""

import numpy as np

from framework.base.addresses import data_pointer
from framework.base.dtypes import Tensor
from framework.base.view import Phantom
from framework.kernels import tracing


def _reach(array: Tensor) -> tuple[int, int]:
    """From the array's address to its lowest byte, and to the one after its highest."""
    low, high = 0, array.itemsize
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """A trace takes two of its inputs to lie apart, and is replayed only on inputs that do."""
    if not (a.size and b.size):
        return False
    (a_low, a_high), (b_low, b_high) = _reach(a), _reach(b)
    distances = range(b_low - a_high + 1, b_high - a_low)  # of a's address past b's
    if type(a) is np.ndarray:
        return data_pointer(id(a) >> 3) - data_pointer(id(b) >> 3) in distances
    if type(a) is not Phantom:
        return a.data.ptr - b.data.ptr in distances
    trace = tracing.current.get()
    assert trace is not None and not (a.offset or b.offset)
    trace.apart.append((a.memory.slot, b.memory.slot, distances))
    return False

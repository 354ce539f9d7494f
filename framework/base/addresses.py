"""NumPy arrays by their addresses."""

import ctypes

import numpy as np

from framework.base.dtypes import Tensor

CACHE_LINE = 64

# `data_pointer(id(array) >> 3)` reads an array's first field. `array.ctypes` is ten times slower.
data_pointer = (
    memoryview((ctypes.c_char * 2**57).from_address(object.__basicsize__))
    .cast("B")
    .cast("q")
    .__getitem__
)


def _check_data_pointer() -> None:
    whole = np.empty(16, np.uint8)
    if any(data_pointer(id(x) >> 3) != x.ctypes.data for x in (whole, whole[3:], whole[::-1])):
        raise ImportError(
            f"framework cannot find an array's data in NumPy {np.__version__} on this Python: "
            "its address is not the array's first field"
        )


_check_data_pointer()


def aligned_bytes(size: int, zeroed: bool = False) -> tuple[Tensor, int]:
    """A buffer that starts on a cache line, and its address."""
    buffer = (np.zeros if zeroed else np.empty)(size + CACHE_LINE, np.uint8)
    skipped = -(address := data_pointer(id(buffer) >> 3)) % CACHE_LINE
    return buffer[skipped : skipped + size], address + skipped

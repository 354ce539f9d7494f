"""Memory for a call's temporaries. Fresh memory would spend a sixth of a call on page faults."""

import threading

import numpy as np

from framework.devices import Device
from framework.dtypes import Tensor
from framework.kernels.host import aligned_bytes

MOST_KEPT = 64 << 20  # bytes


class Kept(threading.local):
    """Each thread's buffer, which grows to the largest request."""

    block: tuple[Tensor, int] = (np.empty(0, np.uint8), 0)

    def reserve(self, size: int) -> tuple[Tensor, int]:
        """At least `size` aligned bytes, and their address. They are reused by the next request."""
        block = self.block
        if size > len(block[0]):
            block = aligned_bytes(size)
            if size <= MOST_KEPT:
                self.block = block
        return block


temporaries = Kept()


def temporary(device: Device, size: int, zeroed: bool) -> tuple[Tensor, int]:
    return aligned_bytes(size, True) if zeroed else temporaries.reserve(size)

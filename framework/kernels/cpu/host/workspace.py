"""Memory for a call's temporaries. Fresh memory would spend a sixth of a call on page faults."""

import threading

import numpy as np

from framework.base.addresses import aligned_bytes
from framework.base.dtypes import Tensor

MOST_KEPT = 64 << 20  # bytes

Block = tuple[Tensor, int]  # aligned bytes, and their address
NOTHING: Block = (np.empty(0, np.uint8), 0)


class Kept(threading.local):
    """Each thread's buffer, which grows to the largest request.

    It is lent to one user at a time, so a call from a signal handler gets other memory. A user
    that is interrupted need not give it back.
    """

    block = NOTHING

    def take(self, size: int) -> Block:
        block = self.block
        if size > len(block[0]):
            return aligned_bytes(size)
        self.block = NOTHING
        return block

    def give_back(self, block: Block) -> None:
        if len(self.block[0]) < len(block[0]) <= MOST_KEPT:
            self.block = block


temporaries = Kept()


def temporary(size: int, zeroed: bool) -> Block:
    """The caller gives a block that is not `zeroed` back to `temporaries`."""
    return aligned_bytes(size, True) if zeroed else temporaries.take(size)

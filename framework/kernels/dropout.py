"""Dropout as a pure function of the call's seed and the element's position.

The array code here is the definition. The Numba and CUDA kernels compute the same bits.
"""

from typing import Any, NamedTuple

import numpy as np

from framework.base.dtypes import Tensor

# Odd multipliers: SplitMix64's for the row keys, and well-mixing 32-bit ones for the elements.
GOLDEN = 0x9E3779B97F4A7C15
ROW_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
ELEMENT_MULTIPLIERS = (0x9E3779B1, 0x21F0AAAD, 0x735A2D97)


class Dropout(NamedTuple):
    rate: float  # in (0, 1]
    seed_offset: Tensor  # contiguous int64 [2], on the call's device
    flip: int = 0  # bits to flip in both, for a fused block's second mask

    @property
    def threshold(self) -> int:
        """An element is kept when its 32 random bits are at least this."""
        return min(int(self.rate * 2**32), 2**32 - 1)

    @property
    def gain(self) -> float:
        """What a kept element is multiplied by."""
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0


def _absorb(key: Tensor, word: Tensor) -> Tensor:
    x = (key ^ word) + np.uint64(GOLDEN)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(ROW_MULTIPLIERS[0])
    x = (x ^ (x >> np.uint64(27))) * np.uint64(ROW_MULTIPLIERS[1])
    return x ^ (x >> np.uint64(31))


def kept(xp: Any, dropout: Dropout, shape: tuple[int, int, int, int]) -> Tensor:
    """Which elements of a `[batch, head, row, column]` grid are kept."""
    seed_offset = dropout.seed_offset.astype(np.uint64) ^ np.uint64(dropout.flip)
    key = _absorb(_absorb(np.uint64(0), seed_offset[:1]), seed_offset[1:])
    for size in shape[:3]:
        key = _absorb(key[..., None], xp.arange(size, dtype=np.uint64))
    key = key[0][..., None]
    low, high = key.astype(np.uint32), (key >> np.uint64(32)).astype(np.uint32)

    first, second, third = (np.uint32(m) for m in ELEMENT_MULTIPLIERS)
    x = (xp.arange(shape[3], dtype=np.uint32) + low) * first
    x = (x ^ (x >> np.uint32(16)) ^ high) * second
    x = (x ^ (x >> np.uint32(15))) * third
    return x >= np.uint32(dropout.threshold)

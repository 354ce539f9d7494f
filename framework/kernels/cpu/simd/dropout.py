"""The bits that `kernels.dropout` defines, on vectors."""

from framework.kernels.cpu.host.records import Ints, Vec
from framework.kernels.cpu.simd.language import inline
from framework.kernels.cpu.simd.vectors import at_least_unsigned, int32s, int64s
from framework.kernels.dropout import ELEMENT_MULTIPLIERS, GOLDEN, ROW_MULTIPLIERS

_ROW_1, _ROW_2 = ROW_MULTIPLIERS
_ELEMENT_1, _ELEMENT_2, _ELEMENT_3 = ELEMENT_MULTIPLIERS


@inline
def _absorb(key: Vec, word: Vec) -> Vec:
    x = (key ^ word) + GOLDEN
    x = (x ^ (x >> 30)) * _ROW_1
    x = (x ^ (x >> 27)) * _ROW_2
    return x ^ (x >> 31)


@inline
def row_keys(seed_offset: Ints, flip: int, batch: Vec, head: Vec, row: Vec) -> tuple[Vec, Vec]:
    """The (low, high) words of each lane's row. A position may be a scalar or a vector."""
    key = _absorb(_absorb(int64s(0), int64s(seed_offset[0] ^ flip)), int64s(seed_offset[1] ^ flip))
    key = _absorb(_absorb(_absorb(key, int64s(batch)), int64s(head)), int64s(row))
    return int32s(key), int32s(key >> 32)


@inline
def kept(low: Vec, high: Vec, column: Vec, threshold: int) -> Vec:
    x = (low + int32s(column)) * _ELEMENT_1
    x = (x ^ (x >> 16) ^ high) * _ELEMENT_2
    x = (x ^ (x >> 15)) * _ELEMENT_3
    return at_least_unsigned(x, threshold)

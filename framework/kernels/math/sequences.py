"""Moves rows between storage (padded, packed or paged) and a dense `[sequence, row]` grid."""

from typing import Any

import numpy as np

from framework.base.dtypes import BYTE, FLOAT32, INT64, DType, Tensor, is_float8
from framework.kernels.lowering.problem import Rows

ALL = slice(None)


def _from_float8(xp: Any, codes: Tensor) -> Tensor:
    """From its bytes, as CuPy has no arithmetic for the type."""
    codes = codes.astype(np.int32)
    exponent, fraction = codes >> 3 & 15, codes & 7
    steps = xp.where(exponent > 0, (fraction + 8) << exponent, 2 * fraction).astype(FLOAT32)
    return xp.where(codes & 127 == 127, np.nan, xp.where(codes > 127, -steps, steps) / 1024)


class Sequences:
    """The query side or the key side of a problem. No step reads an index value on the host."""

    def __init__(
        self,
        xp: Any,
        tensor: Tensor,
        rows: Rows | None,
        table: Tensor | None = None,
        part: slice = ALL,
    ) -> None:
        """The grid has a `part` of the rows. Only a whole one can be scattered."""
        self.xp = xp
        batch, stored = tensor.shape[:2]
        self.starts = self.address = None
        if rows is None:
            self.lengths, longest = xp.full(batch, stored, INT64), stored
        else:
            self.lengths, longest = xp.asarray(rows.lengths).astype(INT64), rows.longest
        self.part = slice(*part.indices(longest))
        self.row = xp.arange(self.part.start, self.part.stop)[None, :]
        self.present = self.row < self.lengths[:, None]
        self.bad = (self.lengths < 0) | (self.lengths > longest)
        # Rows that exist by the lengths but lie on a page that does not.
        self.lost = xp.zeros_like(self.present)
        if rows is not None and rows.starts is not None:
            self.starts = xp.asarray(rows.starts).astype(INT64)
            self.bad |= (self.starts < 0) | (self.starts + self.lengths > stored)
            self.address = (0, xp.clip(self.starts[:, None] + self.row, 0, stored - 1))
        elif table is not None and longest:
            page = xp.asarray(table).astype(INT64)[:, self.row[0] // stored]
            self.lost = self.present & ((page < 0) | (page >= batch))
            self.address = (xp.clip(page, 0, batch - 1), self.row % stored)

    def gather(self, tensor: Tensor, dtype: DType, used: Tensor | None = None) -> Tensor:
        """`[sequence, head, row, feature]`, with zeros in the rows that are not used."""
        used = self.present if used is None else used
        if tensor.size == 0 or used.size == 0:
            dense = self.xp.zeros((*used.shape, *tensor.shape[2:]), dtype)
        else:
            where = (ALL, self.part) if self.address is None else self.address
            is_coded = self.xp is not np and is_float8(tensor.dtype)
            dense = _from_float8(self.xp, tensor.view(BYTE)[where]) if is_coded else tensor[where]
            if tensor.dtype == BYTE:  # as in Paddle's caches
                dense = dense.astype(dtype) - 128
        return self.xp.where(used[:, :, None, None], dense.astype(dtype), 0).transpose(0, 2, 1, 3)

    def scaled(self, dense: Tensor, scale: Tensor | None, used: Tensor) -> Tensor:
        """What `gather` gave, times each row's scale."""
        return dense if scale is None else dense * self.gather(scale[..., None], dense.dtype, used)

    def scatter(self, dense: Tensor, tensor: Tensor, spoiled: Tensor) -> None:
        """Undo `gather`, with NaN in the `spoiled` sequences."""
        xp = self.xp
        if dense.size == 0:
            return
        dense = xp.where(self.present[:, :, None, None], dense.transpose(0, 2, 1, 3), 0)
        if self.starts is None:
            dense = xp.where(spoiled[:, None, None, None], np.nan, dense)
            tensor[:, : dense.shape[1]] = dense.astype(tensor.dtype)
            return
        stored = xp.arange(tensor.shape[1])
        sequence = xp.maximum(xp.searchsorted(self.starts, stored, side="right") - 1, 0)
        row = stored - self.starts[sequence]
        owned = (row >= 0) & (row < self.lengths[sequence])
        packed = dense[sequence, xp.clip(row, 0, dense.shape[1] - 1)]
        packed = xp.where(owned[:, None, None], packed, tensor[0].astype(packed.dtype))
        tensor[0] = xp.where(spoiled[sequence][:, None, None], np.nan, packed).astype(tensor.dtype)

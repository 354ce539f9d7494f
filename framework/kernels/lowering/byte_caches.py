"""The scales of Paddle's 8-bit caches, which hold `round(x * quant scale) + 128`."""

from typing import NamedTuple

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import FLOAT32, INT64, Tensor
from framework.base.view import View
from framework.kernels.lowering.problem import Rows
from framework.kernels.program import Builder


def _peaks(rows: Tensor, starts: Tensor, counts: Tensor) -> Tensor:
    """Each sequence's maximum, with no sync. At each pass, a row covers twice as many after it."""
    xp, total = device_of(rows).xp, len(rows)
    number = xp.arange(total)
    left = (starts + counts)[xp.searchsorted(starts, number, side="right") - 1] - number
    for step in (2**n for n in range((total - 1).bit_length())):
        near, far = rows[:-step], rows[step:]
        near[...] = xp.where(left[:-step, None] > step, xp.maximum(near, far), near)
    return rows[xp.clip(starts, 0, total - 1)]


@np.errstate(all="ignore")
def _measure(
    quant: Tensor,
    dequant: Tensor,
    rows: Tensor,
    starts: Tensor,
    counts: Tensor,
    full_scale: float,
) -> None:
    xp = device_of(rows).xp
    peaks = _peaks(abs(rows.astype(FLOAT32, copy=False)).max(axis=2), starts, counts)
    peaks, is_prompt = xp.where(peaks == 0, 1, peaks), counts[:, None] > 0
    quant[...] = xp.where(is_prompt, full_scale / peaks, quant)
    dequant[...] = xp.where(is_prompt, peaks / full_scale, dequant)


def _spread(by_page: Tensor, scales: Tensor, table: Tensor, counts: Tensor, size: int) -> None:
    """Give each page in use its sequence's scales. The other entries go to a spare last page."""
    xp, spare, table = device_of(table).xp, len(by_page) - 1, table.astype(INT64)
    is_used = (xp.arange(table.shape[1]) * size < counts[:, None]) & (table >= 0) & (table < spare)
    by_page[xp.where(is_used, table, spare)] = scales.astype(FLOAT32)[:, None]


class Scales(NamedTuple):
    """Of the keys or of the values: `[Hk]`, or `[B, Hk]` if each prompt sets its own."""

    quant: View
    dequant: View

    @property
    def is_dynamic(self) -> bool:
        return self.quant.ndim == 2

    def gain(self, program: Builder) -> View:
        """For a `Part`."""
        quant = program.on_device(self.quant)
        return quant[:, :, None] if self.is_dynamic else quant[None, :, None]

    def measure(self, program: Builder, rows: View, prompts: Rows, full_scale: float) -> None:
        """Set each prompt's scales from its `[tokens, Hk, D]` rows."""
        if self.is_dynamic and rows.size:
            program.call(_measure, *self, rows, prompts.starts, prompts.lengths, full_scale)

    def of_rows(self, program: Builder, pool: View, table: View, counts: View) -> View:
        """For a `Problem` on these pages."""
        pages, size, heads, _ = pool.shape
        if not self.is_dynamic:
            return program.dense(self.dequant, FLOAT32).broadcast_to(pages, size, heads)
        by_page = program.empty((pages + 1, heads), FLOAT32)
        program.call(_spread, by_page, self.dequant, program.on_device(table), counts, size)
        return by_page[:pages, None].broadcast_to(pages, size, heads)

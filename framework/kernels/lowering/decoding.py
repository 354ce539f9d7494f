"""What Paddle's two decoding ops share: packed heads, masks, and the quantised output."""

import math
from typing import NamedTuple

from framework.base.dtypes import DType
from framework.base.view import Slot, View
from framework.infermeta.checks import MAX_LENGTH
from framework.kernels.lowering.cached_attention import Stages
from framework.kernels.lowering.rotation import Part, Rotation, Rounding
from framework.kernels.program import Builder


def by_head(program: Builder, tensor: View | None, size: int) -> View | None:
    """A value for each channel, as `[heads, size]`."""
    return tensor and program.reshape(tensor, tensor.size // (size or 1), size)


def packed_heads(rows: View, key_heads: int, size: int) -> View:
    """`[tokens, H + 2 Hk, D]`."""
    return rows.reshape(rows.shape[0], rows.shape[1] // size if size else 2 * key_heads, size)


def per_sequence(lengths: View, count: int) -> View:
    """The first of an array that is `[batch]` or `[batch, 1]`."""
    return lengths[:count] if lengths.ndim == 1 else lengths[:count, 0]


def columns_of(mask: View | None) -> int | Slot:
    return MAX_LENGTH if mask is None else mask.shape_words[3]


def corner(mask: View | None, batch: int, rows: int, columns: int) -> View | None:
    """What attention reads of a mask that was allocated for more. One that grows is left whole."""
    return mask if mask is None or mask.growing else mask[:batch, :, :rows, :columns]


def rounding(round_type: int, high: float, low: float) -> Rounding:
    return Rounding(math.ceil(low), math.floor(high), ties_away=round_type == 1)


class Output(NamedTuple):
    """`out = (context + shift) * smooth * factor`, rounded if it has 8 bits."""

    out: View  # [B, S, H, D]
    context: View  # what attention writes, which is `out` if nothing follows
    shift: View | None
    smooth: View | None
    factor: float
    rounding: Rounding | None

    @classmethod
    def of(
        cls,
        program: Builder,
        out: View,
        dtype: DType,
        shift: View | None,
        smooth: View | None,
        out_scale: float,
        quantising: tuple[int, float, float],
    ) -> "Output":
        shift, smooth = (by_head(program, x, out.shape[3]) for x in (shift, smooth))
        is_plain = out.dtype == dtype and shift is None and smooth is None
        context = out if is_plain else program.zeros(out.shape, dtype)
        if out_scale <= 0:
            return cls(out, context, shift, smooth, 1.0, None)
        return cls(out, context, shift, smooth, quantising[1] * out_scale, rounding(*quantising))

    def finish(self, stages: Stages) -> None:
        if self.context is not self.out:
            gain = self.smooth and self.smooth[None]
            part = Part(self.context, self.out, self.shift, gain=gain, factor=self.factor)
            stages.rotate(Rotation((part,), rounding=self.rounding))

"""The step that takes each token's heads from a projection to attention or to a cache."""

import math
from typing import Any, NamedTuple

from framework.base.dtypes import DType, Tensor, is_float
from framework.base.view import Slot
from framework.kernels.lowering.problem import Rows

# 2 pi in two parts. The first has so few bits that its product with a count of turns is exact.
TURN, TURN_REST = 6.283185243606567, 6.357301909411278e-08


class Channels(NamedTuple):
    """Each has an entry for every channel that turns."""

    sign: Tensor
    partner: Tensor
    column: Tensor  # in the tables
    frequency: Tensor  # float64


class Angles(NamedTuple):
    """`x[c] * cos[c] + sign[c] * x[partner[c]] * sin[c]`, for the first `width` channels of a head.

    A token's angles are a row of the tables. Past their end, or without them, pair `n` turns by
    `row * base ** (-2 n / width)`, and if there is no base the row is a bad index.
    """

    width: int
    distance: int  # between partners: 1 for neighbours, `width // 2` for halves
    cos: Tensor | None = None  # [B or 1, rows, width or width / 2], any float dtype
    sin: Tensor | None = None  # of the same shape and dtype
    base: float | None = None
    ids: Tensor | None = None  # [B or 1, S]: each token's row. By default it is the position.
    from_zero: bool = False  # whether a sequence's first new token takes row 0 instead
    transposed: bool = False  # as gradients need

    def channels(self, xp: Any) -> Channels:
        """Computed by `xp`, since a CUDA graph could not copy them from the host."""
        channel = xp.arange(self.width)
        span, within = xp.divmod(channel, self.distance)
        sign, pair = span % 2 * 2 - 1, span // 2 * self.distance + within
        return Channels(
            sign=sign,
            partner=channel - sign * self.distance,
            column=channel if self.cos is None or self.cos.shape[-1] == self.width else pair,
            frequency=self.base ** (-2 * pair / self.width) if self.base else pair * math.nan,
        )


class Rounding(NamedTuple):
    """How a target of 8 bits is written. An integer takes NaN as 0, and uint8 holds 128 more."""

    low: int
    high: int
    ties_away: bool  # from zero, rather than to even; float8 always rounds to even


class Part(NamedTuple):
    """`target = turned(source * scale + bias) * gain * factor`. The target may be the source."""

    source: Tensor  # [B, S, heads, D], float or int32
    target: Tensor  # likewise, or a cache: [B, slots, heads, D] or [pages, page size, heads, D]
    bias: Tensor | None = None  # [heads, D], any float dtype
    turns: bool = True
    is_cache: bool = False  # whether a token goes to the slot of its position
    scale: Tensor | None = None  # like the bias
    gain: Tensor | None = None  # [sequences or 1, heads, D or 1], any float dtype
    factor: float = 1.0


class Rotation(NamedTuple):
    """Up to three parts with the same `B`, `S` and float dtype, in one launch.

    Token `s` of sequence `b` has position `past[b] + s`. Rows in no sequence are left alone, as are
    sequences with a negative `past`. Indices on the host must have been checked. On a GPU, a token
    with a bad slot is left out of the caches, and one with a bad row of angles turns into NaN.
    """

    parts: tuple[Part, ...]
    angles: Angles | None = None
    past: int | Slot | Tensor = 0
    rows: Rows | None = None
    block_table: Tensor | None = None  # [B, pages per sequence]
    first_slot: int = 0  # that of position 0
    rounding: Rounding | None = None

    @property
    def dtype(self) -> DType:
        source, target = self.parts[0][:2]
        return source.dtype if is_float(source.dtype) else target.dtype

    @property
    def pulled_back(self) -> "Rotation":
        """On the gradients of a plain rotation: what fills the sources' from the targets'."""
        parts = tuple(Part(part.target, part.source) for part in self.parts)
        angles = self.angles and self.angles._replace(transposed=True)
        return self._replace(parts=parts, angles=angles)

    @property
    def busy_parts(self) -> list[Part]:
        """Those that have anything to write."""
        if self.rows is not None and not self.rows.lengths.size:
            return []
        return [part for part in self.parts if part.source.size and part.target.size]

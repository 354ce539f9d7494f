"""From a packed projection to the context: bias, rotation, the cache write, and attention."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from framework.base.view import Slot, View
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.lowering.rotation import Angles, Part, Rotation, Rounding
from framework.kernels.program import Builder


class Stages(NamedTuple):
    """One backend's operations, each of which adds steps to `program`."""

    program: Builder
    rotate: Callable[[Rotation], None]
    attend: Callable[[Problem], None]


class Staged(Protocol):
    """An op that is lowered to those."""

    def run(self, stages: Stages) -> None: ...


def split_heads(packed: View, key_heads: int) -> tuple[View, View, View]:
    """Query, key and value, from `[..., H + 2 Hk, D]`."""
    first = packed.shape[-2] - 2 * key_heads
    second = first + key_heads
    return packed[..., :first, :], packed[..., first:second, :], packed[..., second:, :]


class CachedAttention(NamedTuple):
    """Two launches, and no step in Python if the indices are int64.

    `Rotation` says what `past` and `first_slot` mean. Rows of `out` in no sequence are not written.
    """

    qkv: View  # [B, S, H + 2 Hk, D]
    key_cache: View  # [B, slots, Hk, D], or [pages, page size, Hk, D] with a block table
    value_cache: View
    out: View  # [B, S, H, D]
    keys: Rows | None  # the slots in use once the new tokens are there; None for all
    past: int | Slot | View = 0
    queries: Rows | None = None
    bias: View | None = None  # [H + 2 Hk, D]
    angles: Angles | None = None
    mask: View | None = None
    causal: bool = False  # with each sequence's last query level with its last key
    block_table: View | None = None
    first_slot: int = 0
    qkv_scale: View | None = None  # like the bias; `qkv` may then be int32
    # For caches of 8 bits: what multiplies keys and values when written, and when read.
    gains: tuple[View | None, ...] = (None, None)
    row_scales: tuple[View | None, ...] = (None, None)
    rounding: Rounding | None = None

    def write(self, stages: Stages) -> View:
        """Put the keys and values in the caches, and give the query."""
        key_heads = self.key_cache.shape[2]
        query, key, value = split_heads(self.qkv, key_heads)
        biases, scales = (
            (None,) * 3 if x is None else split_heads(x, key_heads)
            for x in (self.bias, self.qkv_scale)
        )
        parts = [
            Part(key, self.key_cache, biases[1], True, True, scales[1], self.gains[0]),
            Part(value, self.value_cache, biases[2], False, True, scales[2], self.gains[1]),
        ]
        if any(x is not None for x in (self.bias, self.angles, self.qkv_scale)):
            turned = stages.program.empty(query.shape, self.out.dtype)
            parts.append(Part(query, turned, biases[0], scale=scales[0]))
            query = turned
        places = self.past, self.queries, self.block_table, self.first_slot
        stages.rotate(Rotation(tuple(parts), self.angles, *places, self.rounding))
        return query

    def problem(self, query: View) -> Problem:
        return Problem(
            *(query, self.key_cache, self.value_cache, self.out),
            scale=(query.shape[3] or 1) ** -0.5,
            right=0 if self.causal else None,
            mask=self.mask,
            offset=None,
            queries=self.queries,
            keys=self.keys,
            block_table=self.block_table,
            key_scale=self.row_scales[0],
            value_scale=self.row_scales[1],
        )

    def run(self, stages: Stages) -> None:
        query = self.write(stages)
        if self.out.size:
            stages.attend(self.problem(query))

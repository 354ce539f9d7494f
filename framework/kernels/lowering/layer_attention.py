"""The middle of each attention block in a stack, and the positions that all of them share."""

from typing import NamedTuple

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import BOOL, INT64, Tensor, is_float
from framework.base.hooks import BadInputError
from framework.base.view import View
from framework.kernels.dropout import Dropout
from framework.kernels.lowering.cached_attention import CachedAttention, split_heads
from framework.kernels.lowering.indices import check_range, extremes, on_host
from framework.kernels.lowering.problem import Rows
from framework.kernels.lowering.rotation import Angles, Part, Rotation
from framework.kernels.lowering.self_attention import bool_or_float
from framework.kernels.lowering.step import Tools
from framework.kernels.program import Builder


class Positions(NamedTuple):
    """Where a call's tokens lie, in the terms of `CachedAttention`. It is worked out once."""

    slots: int  # of a cache, that the call may use
    keys: Rows | None = None
    past: int | View = 0
    queries: Rows | None = None
    angles: Angles | None = None
    mask: View | None = None
    causal: bool = False
    first_slot: int = 0


def _ready(program: Builder, indices: View) -> View:
    """As kernels take them, so that no layer has a conversion of its own."""
    return program.dense(indices, INT64)


def _lengthened(lengths: Tensor, more: int) -> Tensor:
    """A negative length stays one, for a kernel on a GPU to find."""
    lengths = lengths.astype(INT64)
    return device_of(lengths).xp.where(lengths < 0, lengths, lengths + more)


def prefill(
    program: Builder,
    length: int,
    prefix: int,
    seq_lens: View | None,
    angles: Angles | None,
    mask: View | None,
) -> Positions:
    """Each sequence's tokens follow `prefix` slots. Without a mask, they are causal."""
    slots, keys, queries = prefix + length, None, None
    if seq_lens is not None:
        check_range(program, "seq_lens", seq_lens, 0, length, "x's length")
        queries = keys = Rows(_ready(program, seq_lens), length)
        if prefix:
            lengths = program.derive(seq_lens.shape, INT64, _lengthened, seq_lens, prefix)
            keys = Rows(_ready(program, lengths), slots)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)][:, :, : length or 1, : slots or 1]
        mask = bool_or_float(program, mask)
    return Positions(slots, keys, 0, queries, angles, mask, mask is None, prefix)


def _pasts_and_lengths(steps: Tensor, batch: int, skips_empty: bool) -> Tensor:
    """`[2, batch]`. A sequence that is skipped has a negative past and no key."""
    xp, steps = device_of(steps).xp, steps.astype(INT64)
    is_live = steps > 0 if skips_empty else steps >= 0
    found = xp.empty((2, batch), INT64)
    found[0], found[1] = xp.where(is_live, steps, -1), steps + is_live
    return found


def _refuse_short_mask(steps: np.ndarray, mask: Tensor) -> None:
    if steps.size and mask.shape[3] != 1 and (most := extremes(steps)[1]) > mask.shape[3]:
        raise BadInputError(
            f"attn_mask must have a column for each of {most} cached tokens, got {mask.shape[3]}"
        )


def _decoding_mask(mask: Tensor, past: Tensor, slots: int) -> Tensor:
    """A mask of any width as one of `slots` columns, in which each new token sees itself."""
    xp, mask = device_of(mask).xp, mask[:, :, :1, :slots]
    if not is_float(mask.dtype):
        mask = mask != 0
    width = slots if mask.shape[3] == 1 else mask.shape[3]
    found = xp.zeros((len(past), mask.shape[1], 1, slots), mask.dtype)
    found[..., :width] = mask
    is_own = xp.arange(slots) == past[:, None, None, None]
    return xp.where(
        is_own, xp.ones((), BOOL) if mask.dtype == BOOL else xp.zeros((), mask.dtype), found
    )


def decode(
    program: Builder,
    batch: int,
    slots: int,
    time_step: View,
    seq_lens: View | None,
    angles: Angles | None,
    mask: View | None,
) -> Positions:
    """Each sequence's one token goes to the slot that its length, or else `time_step`, names."""
    name, steps = (
        ("time_step", time_step.reshape(1)) if seq_lens is None else ("seq_lens", seq_lens)
    )
    check_range(program, name, steps, 0, slots - 1, "the last slot of cache_kvs")
    if angles is not None and angles.cos is not None:
        rows = angles.cos.shape[1]
        angles = angles._replace(from_zero=rows == 1)
        if rows != 1:
            check_range(program, name, steps, 0, rows - 1, "the last row of rotary_embs")
    if (ceiling := steps.memory.ceiling) is not None:
        slots = min(slots, ceiling + 1)
    given = steps, batch, seq_lens is not None
    both = _ready(program, program.derive((2, batch), INT64, _pasts_and_lengths, *given))
    if mask is not None:
        mask = mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]
        if on_host(steps):
            program.call(_refuse_short_mask, steps, mask)
        dtype = mask.dtype if is_float(mask.dtype) else BOOL
        shape = batch, mask.shape[1], 1, slots
        mask = program.derive(shape, dtype, _decoding_mask, mask, both[0], slots)
    return Positions(slots, Rows(both[1], slots), both[0], None, angles, mask)


class LayerAttention(NamedTuple):
    """Turns the projected rows, `[B * S, (H + 2 Hk) * D]`, into the context, `[B * S, H * D]`."""

    positions: Positions
    context: View  # [B, S, H, D]
    key_heads: int
    bias: View | None  # [H + 2 Hk, D]
    cache: View | None  # [2, B or more, Hk, slots, D]
    prefix: View | None  # likewise, for the slots before the first token's
    dropout: Dropout | None

    def _halves(self, cache: View) -> list[View]:
        batch, slots = self.context.shape[0], self.positions.slots
        return [cache[half, :batch, :, :slots].swapaxes(1, 2) for half in range(2)]

    def forward(self, tools: Tools, rows: View, keep: bool, backend: str) -> View:
        (batch, length, heads, size), stages = self.context.shape, tools.stages(backend)
        at, qkv = self.positions, rows.reshape(batch, length, heads + 2 * self.key_heads, size)
        query, *fresh = split_heads(qkv, self.key_heads)
        cache = self.cache
        if cache is None and self.prefix is not None:
            cache = tools.program.empty((2, batch, self.key_heads, at.slots, size), qkv.dtype)
        stored = fresh if cache is None else self._halves(cache)
        if self.prefix is not None:
            pairs = zip(self._halves(self.prefix), stored, strict=True)
            stages.rotate(Rotation(tuple(Part(*pair, is_cache=True) for pair in pairs)))
        attention = CachedAttention(
            *(qkv, stored[0], stored[1], self.context),
            bias=self.bias,
            **{name: x for name, x in at._asdict().items() if name != "slots"},
        )
        if cache is not None or self.bias is not None or at.angles is not None:
            query = attention.write(stages)
        if self.context.size:
            problem = attention.problem(query)
            problem.dropout = self.dropout
            stages.attend(problem)
        return self.context.reshape(batch * length, heads * size)

"""The middle of each attention block in a stack, and the positions that all of them share."""

from typing import NamedTuple

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import BOOL, INT64, Tensor, is_float
from framework.base.hooks import BadInputError
from framework.base.view import View
from framework.infermeta.meta_tensor import MetaTensor
from framework.infermeta.transformer import attn_mask_shape
from framework.kernels.dropout import Dropout
from framework.kernels.lowering.attention import lengthened
from framework.kernels.lowering.beams import following, refuse_bad_beams
from framework.kernels.lowering.cached_attention import CachedAttention, split_heads
from framework.kernels.lowering.decoding import columns_of
from framework.kernels.lowering.indices import check_range, extremes, on_host, refuse_outside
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
    beam_offsets: View | None = None


def _ready(program: Builder, indices: View) -> View:
    """As kernels take them, so that no layer has a conversion of its own."""
    return program.dense(indices, INT64)


def _refuse_narrow_mask(columns: int, mask: MetaTensor, scores: tuple[int, ...]) -> None:
    """For a mask that may grow, of which infermeta has seen only one width."""
    try:
        attn_mask_shape(MetaTensor((*mask.shape[:3], columns), mask.dtype), scores)
    except ValueError as error:
        raise BadInputError(error) from None


def prefill(
    program: Builder,
    scores: tuple[int, int, int, int],
    seq_lens: View | None,
    angles: Angles | None,
    mask: View | None,
) -> Positions:
    """`scores` is `[B, H, S, prefix + S]`. Without a mask, the tokens are causal."""
    (length, slots), keys, queries = scores[2:], None, None
    if seq_lens is not None:
        check_range(program, "seq_lens", seq_lens, 0, length, "x's length")
        queries = keys = Rows(_ready(program, seq_lens), length)
        if slots > length:
            lengths = program.derive(seq_lens.shape, INT64, lengthened, seq_lens, slots - length)
            keys = Rows(_ready(program, lengths), slots)
    if mask is not None:
        if mask.growing:
            meta = MetaTensor(mask.shape, mask.dtype)
            program.check(_refuse_narrow_mask, columns_of(mask), meta, scores)
        mask = bool_or_float(program, mask.corner(*mask.shape[:2], length or 1, slots or 1))
    return Positions(slots, keys, 0, queries, angles, mask, mask is None, slots - length)


def _pasts_and_lengths(steps: Tensor, batch: int, skips_empty: bool, columns: int) -> Tensor:
    """`[2, batch]`. A sequence that is skipped has a negative past and no key.

    A step that is out of range gets this far only on a GPU. Its length is negative, and gives NaN.
    """
    xp, steps = device_of(steps).xp, steps.astype(INT64)
    is_live = steps > 0 if skips_empty else steps >= 0
    found = xp.empty((2, batch), INT64)
    found[0] = xp.where(is_live, steps, -1)
    found[1] = xp.where(steps > columns, -1, steps + is_live)
    return found


def _refuse_short_mask(steps: np.ndarray, columns: int) -> None:
    if steps.size and (most := extremes(steps)[1]) > columns:
        raise BadInputError(
            f"attn_mask must have a column for each of {most} cached tokens, got {columns}"
        )


def _refuse_missing_angles(steps: np.ndarray, name: str, prefix: int, rows: int) -> None:
    live = steps[steps != 0] if name == "seq_lens" else steps
    meaning = "the last row of rotary_embs" + (", after pre_caches" if prefix else "")
    refuse_outside(live, name, prefix, prefix + rows - 1, meaning)


def _after_prefix(past: Tensor, prefix: int) -> Tensor:
    return ((past - prefix) * (past >= 0))[:, None]


def _decoding_mask(mask: Tensor, past: Tensor, slots: int) -> Tensor:
    """A mask of any width as one of `slots` columns, in which each new token sees itself."""
    xp, mask, is_added = device_of(mask).xp, mask[:, :, :1, :slots], is_float(mask.dtype)
    found = xp.zeros((len(past), mask.shape[1], 1, slots), mask.dtype if is_added else BOOL)
    found[..., : slots if mask.shape[3] == 1 else mask.shape[3]] = mask if is_added else mask != 0
    is_own = xp.arange(slots) == past[:, None, None, None]
    return xp.where(is_own, xp.zeros((), found.dtype), found) if is_added else found | is_own


def decode(
    program: Builder,
    cache: View,
    time_step: View,
    seq_lens: View | None,
    angles: Angles | None,
    mask: View | None,
    beam_offsets: View | None,
    prefix: int,
) -> Positions:
    """Each sequence's one token goes to the slot that its length, or else `time_step`, names.

    As in a prompt, its position does not count the `prefix` slots.
    """
    _, batch, _, slots, _ = cache.shape
    name, steps = "seq_lens", seq_lens
    if steps is None:
        name, steps = "time_step", time_step.reshape()
    check_range(program, name, steps, 0, slots - 1, "the last slot of cache_kvs")
    if angles is not None and angles.cos is not None:
        rows = angles.cos.shape[1]
        angles = angles._replace(from_zero=rows == 1)
        if rows != 1 and on_host(steps):
            program.check(_refuse_missing_angles, steps, name, prefix, rows)
    columns = columns_of(None if mask is None or mask.shape[3] == 1 else mask)
    if mask is not None and on_host(steps):
        program.check(_refuse_short_mask, steps, columns)
    if beam_offsets is not None:
        if on_host(beam_offsets, steps):
            program.check(refuse_bad_beams, beam_offsets, steps, "beam_offset")
        beam_offsets = program.on_device(beam_offsets)

    if (ceiling := steps.memory.ceiling) is not None:
        slots = min(slots, ceiling + 1)
    given = program.on_device(steps), batch, seq_lens is not None, columns
    both = program.derive((2, batch), INT64, _pasts_and_lengths, *given)
    if prefix and angles is not None and not angles.from_zero:
        ids = program.derive((batch, 1), INT64, _after_prefix, both[0], prefix)
        angles = angles._replace(ids=ids)
    if mask is not None:
        shape, dtype = (
            (batch, mask.shape[1], 1, slots),
            mask.dtype if is_float(mask.dtype) else BOOL,
        )
        mask = program.derive(shape, dtype, _decoding_mask, mask, both[0], slots)
    keys = Rows(both[1], slots)
    return Positions(slots, keys, both[0], None, angles, mask, beam_offsets=beam_offsets)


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
            **{name: x for name, x in at._asdict().items() if name in CachedAttention._fields},
        )
        if cache is not None or self.bias is not None or at.angles is not None:
            query = attention.write(stages)
        if self.context.size:
            if cache is not None and at.beam_offsets is not None:
                history = cache[:, :batch].swapaxes(2, 3)
                attention = following(tools.program, attention, history, at.beam_offsets)
            problem = attention.problem(query)
            problem.dropout = self.dropout
            stages.attend(problem)
        return self.context.reshape(batch * length, heads * size)

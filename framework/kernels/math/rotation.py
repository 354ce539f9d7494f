"""Bias, rotation and the move into a cache, as array code. No step reads an index on the host."""

from typing import Any, NamedTuple

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, FLOAT64, INT64, Tensor
from framework.kernels.lowering.rotation import Angles, Part, Rotation
from framework.kernels.program import Builder


class _Tokens(NamedTuple):
    """Each is `[B, S]`."""

    sequence: Tensor
    number: Tensor  # within its sequence's new tokens
    position: Tensor
    present: Tensor


def _tokens(xp: Any, rotation: Rotation) -> _Tokens:
    rows, (batch, length) = rotation.rows, rotation.parts[0].source.shape[:2]
    sequence, number = xp.divmod(xp.arange(batch * length).reshape(batch, length), length)
    if rows is not None and rows.starts is not None:
        starts = xp.asarray(rows.starts).astype(INT64)
        sequence = xp.maximum(xp.searchsorted(starts, number, side="right") - 1, 0)
        number = number - starts[sequence]
    past = xp.asarray(rotation.past).astype(INT64)
    past = past[sequence] if past.ndim else past
    present = (past >= 0) & (number >= 0)
    if rows is not None:
        present &= number < xp.asarray(rows.lengths).astype(INT64)[sequence]
    return _Tokens(sequence, number, past + number, present)


def _cos_and_sin(xp: Any, angles: Angles, tokens: _Tokens) -> Tensor:
    """`[2, B, S, 1, width]`, in float64."""
    row = tokens.number if angles.from_zero else tokens.position
    if angles.ids is not None:
        row = xp.broadcast_to(xp.asarray(angles.ids).astype(INT64), row.shape)
    channels = angles.channels(xp)
    angle = row[..., None] * channels.frequency
    found = xp.where(row[..., None] < 0, np.nan, xp.stack([xp.cos(angle), xp.sin(angle)]))
    if angles.cos is not None and angles.sin is not None and angles.cos.size:
        entries, rows, _ = angles.cos.shape
        at = tokens.sequence % entries, xp.clip(row, 0, rows - 1)
        listed = xp.stack([table[at].astype(FLOAT64) for table in (angles.cos, angles.sin)])
        listed = listed[..., channels.column]
        found = xp.where(((row >= 0) & (row < rows))[..., None], listed, found)
    return found[:, :, :, None]


def _turn(xp: Any, x: Tensor, angles: Angles, cos: Tensor, sin: Tensor) -> None:
    sign, partner, *_ = angles.channels(xp)
    sin = sin * sign.astype(sin.dtype)
    sin = sin[..., partner] if angles.transposed else sin
    x[..., : angles.width] = x[..., : angles.width] * cos + x[..., partner] * sin


def _store_in_cache(xp: Any, x: Tensor, cache: Tensor, rotation: Rotation, tokens: _Tokens) -> None:
    page, slot = tokens.sequence, tokens.position + rotation.first_slot
    fits = tokens.present
    if rotation.block_table is not None:
        table = xp.asarray(rotation.block_table).astype(INT64)
        if not table.size:
            return
        number, slot = xp.divmod(slot, cache.shape[1])
        fits = fits & (number < table.shape[1])
        page = table[page, xp.clip(number, 0, table.shape[1] - 1)]
    fits = (fits & (page >= 0) & (page < len(cache)) & (slot < cache.shape[1])).ravel()
    # A token that does not fit repeats one that does. If none does, a slot keeps its value.
    chosen = xp.where(fits, xp.arange(fits.size), fits.argmax())
    at = tuple(xp.where(fits[chosen], index.ravel()[chosen], 0) for index in (page, slot))
    values = x.reshape(fits.size, *x.shape[2:])[chosen]
    cache[at] = xp.where(fits[chosen, None, None], values, cache[at])


def _biased(part: Part) -> Tensor:
    x = part.source.astype(ACCUMULATOR[part.source.dtype])
    return x if part.bias is None else x + part.bias.astype(x.dtype)


@np.errstate(all="ignore")
def forward(rotation: Rotation) -> None:
    if not (parts := rotation.busy_parts):
        return
    xp, angles = device_of(parts[0].source).xp, rotation.angles
    tokens = _tokens(xp, rotation)
    factors = None if angles is None or not angles.width else _cos_and_sin(xp, angles, tokens)
    for part in parts:
        x, target = _biased(part), part.target
        if part.turns and angles is not None and factors is not None:
            _turn(xp, x, angles, *factors.astype(x.dtype))
        x = x.astype(target.dtype)
        if part.is_cache:
            _store_in_cache(xp, x, target, rotation, tokens)
        else:
            target[...] = xp.where(tokens.present[..., None, None], x, target)


def rotate(program: Builder, rotation: Rotation) -> None:
    program.call(forward, rotation)

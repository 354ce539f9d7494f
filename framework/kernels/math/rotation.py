"""Bias, rotation and the move into a cache, as array code. No step reads an index on the host."""

from typing import Any, NamedTuple

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, BYTE, FLOAT64, INT64, DType, Tensor, is_float8
from framework.kernels.lowering.rotation import Angles, Part, Rotation, Rounding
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


def factors(rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """What multiplies each channel that turns, what multiplies its partner, and the partners."""
    xp, angles = device_of(rotation.parts[0].source).xp, rotation.angles
    assert angles is not None
    (cos, sin), channels = _cos_and_sin(xp, angles, _tokens(xp, rotation)), angles.channels(xp)
    sin = sin * channels.sign
    return cos, sin[..., channels.partner] if angles.transposed else sin, channels.partner


def _turn(x: Tensor, cos: Tensor, sin: Tensor, partner: Tensor) -> None:
    own = x[..., : len(partner)]
    own[...] = own * cos.astype(x.dtype) + x[..., partner] * sin.astype(x.dtype)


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


def _biased(part: Part, real: DType) -> Tensor:
    x = part.source.astype(real)
    x = x if part.scale is None else x * part.scale.astype(real)
    return x if part.bias is None else x + part.bias.astype(real)


def _float8_bits(xp: Any, x: Tensor) -> Tensor:
    """CuPy has no conversion to it."""
    exponent = xp.frexp(xp.maximum(abs(x), 2.0**-6))[1]
    code = xp.rint(xp.ldexp(abs(x), 4 - exponent)) + 8 * (exponent + 5)
    return xp.where(xp.isnan(x), 0x7F, code + 128 * xp.signbit(x)).astype(BYTE)


def _rounded(xp: Any, x: Tensor, dtype: DType, rounding: Rounding) -> Tensor:
    """As bytes."""
    x = xp.clip(x, rounding.low, rounding.high)
    if is_float8(dtype):
        return _float8_bits(xp, x)
    whole = xp.rint(x)
    if rounding.ties_away:
        whole = xp.where(abs(x - whole) == 0.5, x + xp.sign(x) / 2, whole)
    whole = xp.where(xp.isnan(x), 0, whole) + 128 * (dtype == BYTE)
    return whole.astype(dtype).view(BYTE)


@np.errstate(all="ignore")
def forward(rotation: Rotation) -> None:
    if not (parts := rotation.busy_parts):
        return
    xp, angles = device_of(parts[0].source).xp, rotation.angles
    tokens = _tokens(xp, rotation)
    turning = factors(rotation) if angles is not None and angles.width else None
    for part in parts:
        x, target = _biased(part, ACCUMULATOR[rotation.dtype]), part.target
        if part.turns and turning is not None:
            _turn(x, *turning)
        if part.gain is not None:
            x = x * part.gain[tokens.sequence % len(part.gain)].astype(x.dtype)
        x = x * part.factor
        if rotation.rounding is not None and target.itemsize == 1:
            x, target = _rounded(xp, x, target.dtype, rotation.rounding), target.view(BYTE)
        x = x.astype(target.dtype)
        if part.is_cache:
            _store_in_cache(xp, x, target, rotation, tokens)
        else:
            target[...] = xp.where(tokens.present[..., None, None], x, target)


def rotate(program: Builder, rotation: Rotation) -> None:
    program.call(forward, rotation)


def backward(program: Builder, rotation: Rotation, grads: Rotation) -> None:
    rotate(program, grads.pulled_back)

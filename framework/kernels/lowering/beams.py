"""Beam search, in which a sequence's earlier tokens may lie in other sequences' caches."""

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import INT64, Tensor
from framework.base.view import View
from framework.kernels.lowering.cached_attention import CachedAttention
from framework.kernels.lowering.indices import refuse_outside
from framework.kernels.program import Builder


def refuse_bad_beams(offsets: np.ndarray, past: np.ndarray | int, name: str) -> None:
    """`past` is one length, or one for each sequence."""
    past = np.reshape(past, (*offsets.shape[:2], 1) if np.size(past) != 1 else ())
    used = offsets[np.broadcast_to(np.arange(offsets.shape[2]) < past, offsets.shape)]
    refuse_outside(used, name, 0, offsets.shape[1] - 1, "the beams")


def _follow_beams(cache: Tensor, offsets: Tensor, counts: Tensor, followed: Tensor) -> None:
    """Copy each sequence's history. As in Paddle, an offset of 0 is the sequence's own token."""
    xp, (batch, slots), beams = device_of(cache).xp, followed.shape[1:3], offsets.shape[1]
    own, slot = xp.arange(batch)[:, None], xp.arange(slots)
    beam = offsets[:, :, :slots].astype(INT64).reshape(batch, slots) * (slot < counts[:, None] - 1)
    is_bad = (beam < 0) | (beam >= beams)
    followed[...] = cache[:, xp.where(is_bad | (beam == 0), own, own // beams * beams + beam), slot]
    if xp is not np:
        counts[...] = xp.where(is_bad.any(axis=1), -1, counts)


def following(
    program: Builder, attention: CachedAttention, cache: View, offsets: View | None
) -> CachedAttention:
    """`attention` on each sequence's own history, from a written `[2, B, slots, Hk, D]` cache."""
    if offsets is None or (keys := attention.keys) is None:
        return attention
    cache = cache[:, :, : keys.longest]
    followed = program.empty(cache.shape, cache.dtype)
    program.call(_follow_beams, cache, offsets, keys.lengths, followed)
    return attention._replace(key_cache=followed[0], value_cache=followed[1])

"""Writes new keys and values into a paged cache on the host."""

import numpy as np

from framework.base.dtypes import ACCUMULATOR, FLOAT32, INT8, DType, Tensor, is_float8
from framework.kernels.lowering.cache import CacheWrite, full_scale, limits, places


def _single_rounded_to_odd(x: Tensor) -> Tensor:
    """Rounding this again, to fewer bits, gives what one rounding of `x` would."""
    near = x.astype(FLOAT32)
    bits = near.view(np.uint32)
    is_inexact = (near != x) & np.isfinite(x)
    return ((bits - (np.abs(near) > np.abs(x))) | is_inexact).view(FLOAT32)


def _converted(rows: Tensor, scale: Tensor | None, dtype: DType) -> Tensor:
    if scale is None and rows.dtype == dtype:
        return rows
    x = rows.astype(ACCUMULATOR[rows.dtype])
    scaled = x if scale is None else x / np.where(scale == 0, 1, scale)[..., None]
    clamped = np.clip(scaled, *limits(dtype))
    if dtype == INT8:
        return np.rint(np.nan_to_num(clamped)).astype(dtype)
    x = np.where(np.isfinite(x), clamped, np.nan if is_float8(dtype) else scaled)
    return (_single_rounded_to_odd(x) if x.itemsize == 8 > dtype.itemsize else x).astype(dtype)


def _scale_of(rows: Tensor, dtype: DType) -> Tensor:
    peak = np.abs(rows.astype(ACCUMULATOR[rows.dtype])).max(axis=-1, initial=0)
    scale = peak / full_scale(dtype)
    return np.where(np.isfinite(scale), np.minimum(scale, limits(FLOAT32)[1]), scale).astype(
        FLOAT32
    )


@np.errstate(all="ignore")
def write(lowered: CacheWrite) -> None:
    source, target = places(lowered)
    for cache, rows, scales, fills_scale in (lowered.keys, lowered.values):
        rows, scale = rows[source], None
        if scales is not None:
            if fills_scale:
                scales[target] = _scale_of(rows, cache.dtype)
            scale = scales[target]
        cache[target] = _converted(rows, scale, cache.dtype)

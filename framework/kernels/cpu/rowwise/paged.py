"""Converts new tokens, and puts them in their pages. The indices have been checked."""

import math

import numpy as np

from framework.kernels.cpu.attention.addressing import entry
from framework.kernels.cpu.host.records import SIGNED_BYTE, Array
from framework.kernels.cpu.rowwise.records import CacheJob, CacheStore
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import F32, inline, native, primitive
from framework.kernels.cpu.simd.memory import fetch, locate, put
from framework.kernels.cpu.simd.quantise import put_cached
from framework.kernels.cpu.simd.rows import Row, get, open_row
from framework.kernels.cpu.simd.structs import given
from framework.kernels.cpu.simd.vectors import (
    absolute,
    bits_of,
    first_lane,
    from_bits,
    lane_maximum,
    maximum,
    minimum,
    real,
    splat,
    where,
)

_LARGEST_SINGLE = float(np.finfo(np.float32).max)
_singles_at = primitive(lambda builder, address: builder.inttoptr(address, F32.as_pointer()))


@inline
def _scale_of(source: Row, full_scale: float) -> float:
    peaks = bits_of(real(0))  # as integers, magnitudes keep their order, and NaN is the greatest
    for at in range(0, source[2], build.LANES):
        peaks = maximum(peaks, bits_of(absolute(get(source, at))))
    scale = from_bits(splat(lane_maximum(peaks))) / full_scale
    return first_lane(where(scale < math.inf, minimum(scale, _LARGEST_SINGLE), scale))


@inline
def _divisor(store: CacheStore, source: Row, page: int, row: int, head: int) -> float:
    if not given(store.scale):
        return 1.0
    scale = _singles_at(locate(store.scale, page, row, head))
    if store.fills_scale:
        scale[0] = _scale_of(source, store.full_scale)
    return scale[0] if scale[0] != 0 else 1.0


@native
def _store_token(store: CacheStore, page: int, row: int, b: int, token: int) -> None:
    rows, kind, stride = store.rows, store.kind, store.cache.strides[3]
    size, step = rows.shape[3], max(1, min(store.run, build.LANES))
    is_copy = kind == build.KIND and not given(store.scale)
    least, greatest = real(store.least), real(store.greatest)
    for head in range(rows.shape[2]):
        source = open_row(locate(rows, b, token, head), rows.strides[3], size)
        target = locate(store.cache, page, row, head)
        divisor = real(_divisor(store, source, page, row, head))
        for at in range(0, size, step):
            count = min(step, size - at)
            x = fetch(source[0] + at * source[1], source[1], count)
            if is_copy:
                put(target + at * stride, x, count)
                continue
            scaled = x / divisor
            clamped = minimum(greatest, maximum(least, scaled))  # NaN stays
            if kind != SIGNED_BYTE:
                clamped = where(absolute(x) < math.inf, clamped, scaled)
            put_cached(kind, target + at * stride, clamped, count)


@inline
def _sequence_of(bounds: Array, token: int) -> int:
    """The last one that starts at or before a token; or the first."""
    low, high = 0, bounds.shape[0] - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if entry(bounds, middle, 0) <= token:
            low = middle
        else:
            high = middle
    return low


@native
def write(job: CacheJob, task: int, scratch: int) -> None:
    entries, length = job.keys.rows.shape[0], job.keys.rows.shape[1]
    for number in range(task * job.band, min((task + 1) * job.band, entries * length)):
        b, token = divmod(number, length)
        sequence = _sequence_of(job.bounds, token) if given(job.bounds) else b
        start = entry(job.bounds, sequence, length - entry(job.new_lens, sequence, length))
        end = entry(job.bounds, sequence + 1, length)
        position = entry(job.kv_lens, sequence, 0) - end + token
        if position >= 0 and start <= token < end:
            slot, row = divmod(position, job.keys.cache.shape[1])
            page = entry(job.block_table, sequence * job.block_table.shape[1] + slot, 0)
            _store_token(job.keys, page, row, b, token)
            _store_token(job.values, page, row, b, token)

"""Keys and values that have scales, or a dtype of their own.

A scale belongs to a whole row, so it multiplies that key's scores or weights, and the products
take the elements as they are stored.
"""

from framework.kernels.cpu.attention.addressing import locate_places
from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.host.records import Array, Reals, Vec
from framework.kernels.cpu.matmul.packing import Rows
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import inline, native, primitive
from framework.kernels.cpu.simd.memory import (
    address_of,
    fetch_key,
    fetch_singles,
    fetch_value,
    load,
    prefetch_near,
    put,
    single_at,
    store,
)
from framework.kernels.cpu.simd.structs import given
from framework.kernels.cpu.simd.vectors import int32s, lane_numbers, minimum, real

_permute = primitive(FAMILY.permute)


@native
def _scale_patch(work: Work, tile: Tile, scales: Array) -> None:
    """Multiply each key's lanes of the patch by their key head's scale for it."""
    addresses, stride, rows = work.addresses, scales.strides[2], tile.count // work.tile_heads
    locate_places(addresses, work.places, work.key1, scales, work.key_head)
    for lane in range(work.lane0, work.lane1, build.LANES):
        first = lane // rows
        count = min((lane + build.LANES - 1) // rows + 1, work.tile_heads) - first
        heads = minimum(int32s((real(lane_numbers() + lane) + 0.5) / rows) - first, count - 1)
        factors, source = real(0), 0
        for n in range(work.key0, work.key1):
            if addresses[n] != source:
                source = addresses[n]
                if count == 1 or stride == 0:
                    factors = real(single_at(source + first * stride))
                else:
                    factors = _permute(fetch_singles(source + first * stride, stride, count), heads)
            at = work.scores + (n * build.TILE + lane)
            store(at, load(at) * factors)


@inline
def expect_scales(job: Job, work: Work) -> None:
    for scales in (job.key_scale, job.value_scale):
        if build.HAS_OWN_STORAGE and given(scales):
            locate_places(work.addresses, work.places, work.key1, scales, work.key_head)
            for n in range(work.key0, work.key1):
                prefetch_near(work.addresses[n])


@inline
def scale_scores(job: Job, work: Work, tile: Tile) -> None:
    if build.HAS_OWN_STORAGE and given(job.key_scale):
        _scale_patch(work, tile, job.key_scale)


@inline
def scale_weights(job: Job, work: Work, tile: Tile) -> None:
    if build.HAS_OWN_STORAGE and given(job.value_scale):
        _scale_patch(work, tile, job.value_scale)


@inline
def fetch_side(is_value: bool, address: int, stride: int, count: int) -> Vec:
    if is_value:
        return fetch_value(address, stride, count)
    return fetch_key(address, stride, count)


@native
def converted(job: Job, work: Work, target: Reals, rows: Rows, is_value: bool) -> Rows:
    """A block's rows as reals in `target`. For products of pairs, as bfloat16 in spare memory."""
    addresses, count, size, stride = rows
    for n in range(count):
        line = (work.spare if build.PAIRED else target) + n * job.tiling.row
        for at in range(0, size, build.LANES):
            x = fetch_side(is_value, addresses[n] + at * stride, stride, size - at)
            if build.PAIRED:
                put(address_of(line) + at * build.STORED_BYTES, x, build.LANES)
            else:
                store(line + at, x)
        work.addresses[n] = address_of(line)
    return work.addresses, count, size, build.STORED_BYTES

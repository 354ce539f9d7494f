"""Copies users' rows into the forms that `matmul` takes.

Dtypes, strides, pages and tails end here: past this point every operand is dense. A product sums
over `build.DEPTH` factors in each word, so each form says along which axis it pairs them.
"""

from framework.kernels.cpu.attention.records import Work
from framework.kernels.cpu.host.records import Ints, Reals
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import (
    fetch,
    fetch_reals,
    load,
    put,
    reals_at,
    store,
    transpose_square,
)
from framework.kernels.cpu.simd.pairs import pair_across, pair_neighbours

_FEW_TILES = 2
Rows = tuple[Ints, int, int, int]  # addresses, how many, their size, and its stride


@inline
def words(factors: int) -> int:
    return ceil_div(factors, build.DEPTH)


@native
def clear(start: Reals, count: int) -> None:
    for at in range(0, count, build.LANES):
        store(start + at, 0.0)


@native
def pack_features(target: Reals, target_row: int, rows: Rows, factor: float) -> None:
    """`[row][feature]`, for a product that sums over features. Pairs leave `factor` to `matmul`."""
    addresses, count, size, stride = rows
    step = build.DEPTH * build.LANES
    whole = size & -step if stride == build.STORED_BYTES else 0
    for n in range(count):
        row, line, at = addresses[n], target + n * target_row, 0
        while at < whole:
            start = row + at * build.STORED_BYTES
            if build.PAIRED:  # neighbours are already paired in memory
                store(line + (at >> 1), fetch_reals(start, build.REAL_BYTES, build.LANES))
            else:
                store(line + at, fetch(start, build.STORED_BYTES, build.LANES) * factor)
            at += step
        while at < size:
            x = fetch(row + at * stride, stride, size - at)
            if build.PAIRED:
                after = at + build.LANES
                x = pair_neighbours(x, fetch(row + after * stride, stride, size - after))
            store(line + words(at), x if build.PAIRED else x * factor)
            at += step


@native
def pack_rows(target: Reals, target_row: int, rows: Rows) -> None:
    """`[row][feature]`, for a product that sums over rows."""
    if not build.PAIRED:
        pack_features(target, target_row, rows, 1.0)
        return
    addresses, count, size, stride = rows
    for n in range(words(count)):
        even, odd = addresses[2 * n], addresses[2 * n + 1]
        odd_size = size if 2 * n + 1 < count else 0
        for at in range(0, size, build.LANES):
            x = fetch(even + at * stride, stride, size - at)
            y = fetch(odd + at * stride, stride, odd_size - at)
            store(target + (n * target_row + at), pair_across(x, y))


@native
def transpose(
    target: Reals, target_row: int, source: Reals, source_row: int, rows: int, columns: int
) -> None:
    """Both sizes round up to a vector."""
    for row in range(0, rows, build.LANES):
        for column in range(0, columns, build.LANES):
            corner = source + (row * source_row + column)
            transpose_square(target + (column * target_row + row), target_row, corner, source_row)


@native
def pack_lanes(target: Reals, spare: Reals, spare_row: int, rows: Rows, factor: float) -> None:
    """`[feature][lane]` with no gaps, for a product that sums over features.

    `spare` is left as `pack_features` fills it.
    """
    addresses, count, size, stride = rows
    for lane in range(0, count, build.LANES):
        some = spare + lane * spare_row
        pack_features(some, spare_row, (addresses + lane, build.LANES, size, stride), factor)
        transpose(target + lane, count, some, spare_row, build.LANES, words(size))


@native
def pair_keys(target: Reals, scores: Reals, work: Work) -> Reals:
    """A patch of `scores`, for a product that sums over keys. Gives where it starts."""
    if not build.PAIRED:
        return scores + (work.key0 * build.TILE + work.lane0)
    key0, lane0, lane1 = work.key0, work.lane0, work.lane1
    for n in range(words(work.key1 - key0)):
        source = scores + (key0 + 2 * n) * build.TILE
        for lane in range(lane0, lane1, build.LANES):
            x, y = load(source + lane), load(source + (build.TILE + lane))
            store(target + (n * build.TILE + lane), pair_across(x, y))
    return target + lane0


@native
def pair_lanes(target: Reals, scores: Reals, work: Work) -> Reals:
    """A patch of `scores`, for a product that sums over lanes. Gives where it starts."""
    key0, lane0, lane1 = work.key0, work.lane0, work.lane1
    if not build.PAIRED:
        return scores + (key0 * build.TILE + lane0)
    for n in range(key0, (work.key1 + 3) & -4):
        source = scores + (n * build.TILE + lane0)
        for at in range(0, lane1 - lane0, 2 * build.LANES):
            x, y = load(source + at), load(source + (at + build.LANES))
            store(target + (n * build.TILE + (at >> 1)), pair_neighbours(x, y))
    return target + key0 * build.TILE


@inline
def put_row(address: int, source: Reals, size: int, factor: float) -> None:
    at = 0
    while at + build.LANES <= size:
        put(address + at * build.STORED_BYTES, load(source + at) * factor, build.LANES)
        at += build.LANES
    if at < size:
        put(address + at * build.STORED_BYTES, load(source + at) * factor, size - at)


@native
def operand(
    work: Work, target: Reals, target_row: int, rows: Rows, by_rows: bool, tiles: int
) -> tuple[Reals, int]:
    """The start and row stride of a block's keys or values, for products with this many tiles.

    Evenly spaced reals may be read in place. A product that sums over rows loads them as vectors,
    which are mostly misaligned, so for several tiles a copy pays. Rounding to int16 loads all rows
    as vectors, but only once.
    """
    addresses, count, size, stride = rows
    is_plain = build.KIND == build.REAL_KIND and stride == build.REAL_BYTES and work.is_even
    is_plain &= count == work.count and (addresses[0] | addresses[1]) % build.REAL_BYTES == 0
    if by_rows or build.INT16:
        is_plain &= size % build.LANES == 0 and (tiles <= _FEW_TILES or build.INT16)
    if is_plain:
        return reals_at(addresses[0]), (addresses[1] - addresses[0]) // build.REAL_BYTES
    if by_rows:
        pack_rows(target, target_row, rows)
    else:
        pack_features(target, target_row, rows, 1.0)
    return target, target_row

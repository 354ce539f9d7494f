"""The products for decoding, when a key head has too few query rows to fill a tile.

K and V are read in place, once. A tile holds the rows of several key heads, which lie side by side
in most caches.
"""

from framework.kernels.cpu.attention import streaming
from framework.kernels.cpu.attention.addressing import query_rows
from framework.kernels.cpu.attention.narrow_tiles import (
    MOST_HEIGHT,
    dot_shape,
    dot_tile,
    most_dot_rows,
    sum_tile,
    sum_vectors,
)
from framework.kernels.cpu.attention.records import KEY_RUN, Job, Tile, Work
from framework.kernels.cpu.attention.softmax import fill_blank
from framework.kernels.cpu.attention.storage import expect_scales
from framework.kernels.cpu.host.records import Array, Ints, Reals
from framework.kernels.cpu.matmul.packing import clear, pack_features, pair_keys, words
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import address_of, copy_key, copy_value, load, store

Side = tuple[Array, Ints]  # the keys or the values, and their listed rows
_STRIP = 16  # words of weights in a `sum_tile`


@native
def arrange_rows(job: Job, work: Work, tile: Tile, target: Reals, tensor: Array) -> None:
    """The tile's rows of `tensor` as `dot_tile` takes them, one of its tiles after another."""
    addresses, _, size, stride = query_rows(work, tile, tensor)
    row, rows = job.tiling.row, tile.count // work.tile_heads
    pack_features(work.spare, row, (addresses, tile.count, size, stride), 1.0)
    for head in range(work.tile_heads):
        for first in range(0, rows, most_dot_rows()):
            height, width = dot_shape(min(rows - first, most_dot_rows()))
            for word in range(0, words(size), width):
                for n in range(height):  # the next store overwrites what is past `width`
                    lane = head * rows + min(first + n, rows - 1)
                    store(target, load(work.spare + (lane * row + word)))
                    target += width


@inline
def load_queries(job: Job, work: Work, tile: Tile) -> None:
    arrange_rows(job, work, tile, tile.queries, job.query)


@native
def _stage(job: Job, work: Work, tensor: Array, first: int, end: int, is_value: bool) -> None:
    """Copy the rows at `work.addresses`, dense and padded with zeros, and list the copies."""
    size, stride, step = tensor.shape[3], tensor.strides[3], build.LANES * build.DEPTH
    for n in range(first, end):
        copy = address_of(work.spare + n * job.tiling.row)
        for at in range(0, (size + step - 1) & -step, build.LANES):
            source = work.addresses[n] + at * stride
            if is_value:
                copy_value(copy + at * build.VALUE_BYTES, source, stride, size - at)
            else:
                copy_key(copy + at * build.KEY_BYTES, source, stride, size - at)
        work.addresses[n] = copy


@inline
def _head_rows(
    job: Job, work: Work, side: Side, first: int, end: int, head: int, is_value: bool
) -> Ints:
    """The addresses of a head's rows, which are copied first unless they can be read in place."""
    (tensor, listed), addresses = side, work.addresses
    for n in range(first & -build.LANES, end, build.LANES):
        store(addresses + n, load(listed + n) + head * tensor.strides[2])
    is_dense = tensor.strides[3] == (build.VALUE_BYTES if is_value else build.KEY_BYTES)
    if not is_dense or (tensor.shape[3] % (build.LANES * build.DEPTH) and not build.MASKS_LOADS):
        _stage(job, work, tensor, first, end, is_value)
    return addresses


@native
def dot_rows(
    job: Job,
    work: Work,
    tile: Tile,
    target: Reals,
    lanes: Reals,
    side: Side,
    factor: float,
    ahead: int,
) -> None:
    """The patch of `target = side lanes^T factor`. Meanwhile `ahead` bytes are streamed."""
    rows, size = tile.count // work.tile_heads, side[0].shape[3]
    first_key, end = work.key0 & -KEY_RUN, (work.key1 + KEY_RUN - 1) & -KEY_RUN
    tiles = work.tile_heads * ceil_div(rows, most_dot_rows()) * ((end - first_key) // KEY_RUN)
    pace = ceil_div(ahead, tiles)
    for head in range(work.tile_heads):
        keys = _head_rows(job, work, side, first_key, end, head, False)
        for first in range(0, rows, most_dot_rows()):
            height, width = dot_shape(min(rows - first, most_dot_rows()))
            for key in range(first_key, end, KEY_RUN):
                streaming.advance(work, pace)
                scores = target + (key * build.TILE + head * rows + first)
                dot_tile(height, scores, lanes, keys + key, size, factor)
            lanes += height * ((words(size) + width - 1) & -width)


@native
def add_weighted_rows(
    job: Job, work: Work, tile: Tile, weights: Reals, side: Side, ahead: int
) -> None:
    """`tile.sums += weights^T side`. Meanwhile `ahead` bytes are streamed."""
    row, rows, size = job.tiling.row, tile.count // work.tile_heads, side[0].shape[3]
    key0, key1, steps = work.key0, work.key1, words(work.key1 - work.key0)
    weights, passes = pair_keys(work.pairs, weights, work), ceil_div(rows, MOST_HEIGHT)
    height = ceil_div(rows, passes)
    panels = ceil_div(size, sum_vectors(height) * build.LANES)
    pace = ceil_div(ahead, max(work.tile_heads * ceil_div(steps, _STRIP) * passes * panels, 1))
    is_odd = steps * build.DEPTH > key1 - key0  # then zeros complete the last pair
    if is_odd:
        clear(work.values, size)
    for head in range(work.tile_heads):
        values = _head_rows(job, work, side, key0, key1, head, True)
        if is_odd:
            values[key1] = address_of(work.values)
        for step in range(0, steps, _STRIP):
            strip, count = values + (key0 + step * build.DEPTH), min(_STRIP, steps - step)
            for first in range(0, rows, height):
                lane, column = head * rows + first, 0
                while column < size:
                    streaming.advance(work, pace)
                    column += sum_tile(
                        min(height, rows - first),
                        (tile.sums + (lane * row + column), row),
                        weights + (step * build.TILE + lane),
                        (strip, column * build.VALUE_BYTES),
                        count,
                        size - column,
                    )


@inline
def stream_later_keys(job: Job, work: Work) -> int:
    row_bytes = job.tiling.size * build.KEY_BYTES
    return streaming.aim(
        work, job.key, work.later_rows, work.later_count, work.later_heads, row_bytes
    )


@inline
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    expect_scales(job, work)
    # The values may lie within the keys, or be those that another sequence has just read.
    is_at_hand = work.value_rows[0] == work.key_rows[0] or work.value_rows[0] == work.last_values
    count = work.key1 if job.tiling.streams and not is_at_hand else 0
    row_bytes = job.tiling.value_size * build.VALUE_BYTES
    ahead = streaming.aim(work, job.value, work.value_rows, count, work.tile_heads, row_bytes)
    if not row_bytes:  # there is no second product to stream the next keys during
        ahead = stream_later_keys(job, work)
    work.last_values = work.value_rows[0]
    keys = job.key, work.key_rows
    dot_rows(job, work, tile, work.scores, tile.queries, keys, job.scale, ahead)


@inline
def add_values(job: Job, work: Work, tile: Tile) -> None:
    fill_blank(job, tile)
    values = job.value, work.value_rows
    add_weighted_rows(job, work, tile, work.scores, values, stream_later_keys(job, work))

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
Listed = tuple[Ints, int]  # rows' addresses, and the bytes to add to each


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
def _staged(job: Job, work: Work, tensor: Array, rows: Listed, count: int, is_value: bool) -> Ints:
    """Copy the rows, dense and padded with zeros, and list the copies."""
    size, stride, step = tensor.shape[3], tensor.strides[3], build.LANES * build.DEPTH
    for n in range(count):
        copy = address_of(work.spare + n * job.tiling.row)
        for at in range(0, (size + step - 1) & -step, build.LANES):
            source = rows[0][n] + rows[1] + at * stride
            if is_value:
                copy_value(copy + at * build.VALUE_BYTES, source, stride, size - at)
            else:
                copy_key(copy + at * build.KEY_BYTES, source, stride, size - at)
        work.addresses[n] = copy
    return work.addresses


@inline
def _is_readable(tensor: Array, element_bytes: int) -> bool:
    """Whether register tiles can read its rows in place."""
    has_tail = tensor.shape[3] % (build.LANES * build.DEPTH) != 0
    return tensor.strides[3] == element_bytes and (build.MASKS_LOADS or not has_tail)


@inline
def _heads_together(job: Job, work: Work, tensor: Array, row_bytes: int) -> int:
    """Rows are read in the order that they are streamed in, and otherwise head by head."""
    return streaming.heads_in_run(tensor, work.tile_heads, row_bytes) if job.tiling.streams else 1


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
    (tensor, listed), rows = side, tile.count // work.tile_heads
    size, is_readable = tensor.shape[3], _is_readable(tensor, build.KEY_BYTES)
    first_key, end = work.key0 & -KEY_RUN, (work.key1 + KEY_RUN - 1) & -KEY_RUN
    tiles = work.tile_heads * ceil_div(rows, most_dot_rows()) * ((end - first_key) // KEY_RUN)
    pace, together = (
        ceil_div(ahead, tiles),
        _heads_together(job, work, tensor, size * build.KEY_BYTES),
    )
    for first_head in range(0, work.tile_heads, together):
        queries = lanes
        for key in range(first_key, end, KEY_RUN):
            queries = lanes
            for head in range(first_head, first_head + together):
                keys = listed + key, head * tensor.strides[2]
                if not is_readable:
                    keys = _staged(job, work, tensor, keys, KEY_RUN, False), 0
                for first in range(0, rows, most_dot_rows()):
                    height, width = dot_shape(min(rows - first, most_dot_rows()))
                    streaming.advance(work, pace)
                    scores = target + (key * build.TILE + head * rows + first)
                    dot_tile(height, scores, queries, keys, size, factor)
                    queries += height * ((words(size) + width - 1) & -width)
        lanes = queries


@inline
def _strip_words(key_bytes: int) -> int:
    """The words of weights in a `sum_tile`. Its rows should stay in L1 for all heads."""
    word_bytes = build.DEPTH * key_bytes
    return 16 if 16 * word_bytes <= streaming.LEAD else 8 if 8 * word_bytes <= streaming.LEAD else 4


@inline
def _strip_rows(job: Job, work: Work, side: Side, key: int, count: int, head: int) -> Listed:
    """A head's rows from `key` on. Zeros complete a last pair."""
    tensor, rows = side[0], (side[1] + key, head * side[0].strides[2])
    if count % build.DEPTH == 0 and _is_readable(tensor, build.VALUE_BYTES):
        return rows
    copies = _staged(job, work, tensor, rows, count, True)
    if count % build.DEPTH:
        clear(work.values, tensor.shape[3])
        copies[count] = address_of(work.values)
    return copies, 0


@native
def add_weighted_rows(
    job: Job, work: Work, tile: Tile, weights: Reals, side: Side, ahead: int
) -> None:
    """`tile.sums += weights^T side`. Meanwhile `ahead` bytes are streamed."""
    row, rows, size = job.tiling.row, tile.count // work.tile_heads, side[0].shape[3]
    key0, key1, steps = work.key0, work.key1, words(work.key1 - work.key0)
    weights, passes = pair_keys(work.pairs, weights, work), ceil_div(rows, MOST_HEIGHT)
    height, row_bytes = ceil_div(rows, passes), size * build.VALUE_BYTES
    together = _heads_together(job, work, side[0], row_bytes)
    strip = _strip_words(together * row_bytes)
    panels = ceil_div(size, sum_vectors(height) * build.LANES)
    pace = ceil_div(ahead, max(work.tile_heads * ceil_div(steps, strip) * passes * panels, 1))
    for first_head in range(0, work.tile_heads, together):
        step = 0
        while step < steps:
            key = key0 + step * build.DEPTH
            count = min(strip * build.DEPTH, (key1 - key) & -build.DEPTH) or 1  # half a pair, last
            for head in range(first_head, first_head + together):
                addresses, shift = _strip_rows(job, work, side, key, count, head)
                for first in range(0, rows, height):
                    lane, column = head * rows + first, 0
                    while column < size:
                        streaming.advance(work, pace)
                        column += sum_tile(
                            min(height, rows - first),
                            (tile.sums + (lane * row + column), row),
                            weights + (step * build.TILE + lane),
                            (addresses, shift + column * build.VALUE_BYTES),
                            words(count),
                            size - column,
                        )
            step += words(count)


@inline
def stream_later_keys(job: Job, work: Work) -> int:
    row_bytes = job.tiling.size * build.KEY_BYTES
    return streaming.queue(
        work, job.key, work.later_rows, work.later_count, work.later_heads, row_bytes
    )


@inline
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    expect_scales(job, work)
    # The values may lie within the keys, or be those that another sequence has just read.
    is_at_hand = work.value_rows[0] == work.key_rows[0] or work.value_rows[0] == work.last_values
    count = work.key1 if job.tiling.streams and not is_at_hand else 0
    row_bytes = job.tiling.value_size * build.VALUE_BYTES
    ahead = streaming.queue(work, job.value, work.value_rows, count, work.tile_heads, row_bytes)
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

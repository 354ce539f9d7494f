"""From a sequence, a head and a position to a row in memory. Paging and grouping end here."""

import math

from framework.kernels.cpu.attention import streaming
from framework.kernels.cpu.attention.records import BLOCK, KEY_RUN, Job, Tile, Work
from framework.kernels.cpu.host.records import Array, Ints
from framework.kernels.cpu.matmul.packing import Rows
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import fetch_kind, ints_at, load, locate, store
from framework.kernels.cpu.simd.rows import list_evenly
from framework.kernels.cpu.simd.structs import given, viewer
from framework.kernels.cpu.simd.vectors import any_lane, lane_numbers, maximum, minimum, real

_as_work, _as_tile = viewer(Work), viewer(Tile)


@inline
def open_work(job: Job, task: int, scratch: int) -> Work:
    work = _as_work(scratch)
    work.matrix_bytes, work.tiles_at = job.tiling.matrix_bytes, scratch + job.tiling.work_bytes
    work.task, work.last_values = task, 0
    streaming.forget(work)
    return work


@inline
def tile_in_slot(job: Job, work: Work, slot: int) -> Tile:
    return _as_tile(work.tiles_at + slot * job.tiling.tile_bytes)


@inline
def entry(array: Array, index: int, default: int) -> int:
    """An element of an optional int64 array."""
    return ints_at(array.data)[index] if given(array) else default


@native
def open_unit(job: Job, work: Work, sequence: int, key_head: int) -> int:
    """Gives the unit's number of tiles."""
    tiling = job.tiling
    work.sequence, work.key_head = sequence, key_head
    work.tile_heads = min(tiling.tile_heads, tiling.key_heads - key_head)
    work.query_start = entry(job.query_starts, sequence, 0)
    work.query_length = entry(job.query_lengths, sequence, job.query.shape[1])
    work.key_start = entry(job.key_starts, sequence, 0)
    work.key_length = entry(job.key_lengths, sequence, job.key.shape[1])
    from_end = job.offset_from_end * (work.key_length - work.query_length)
    work.offset = entry(job.offsets, sequence, job.offset + from_end)
    return ceil_div(work.query_length * tiling.fold, build.TILE) * (tiling.group // tiling.fold)


@native
def place_tile(job: Job, work: Work, tile: Tile, number: int) -> None:
    """Give each lane its query row and head."""
    group, fold, length = job.tiling.group, job.tiling.fold, work.query_length
    start = number // (group // fold) * build.TILE
    head = work.key_head * group + number % (group // fold) * fold
    count = min(build.TILE, length * fold - start) * work.tile_heads
    width = (count + build.LANES - 1) & -build.LANES
    rows, heads = tile.row, tile.head
    row, member = start // fold, start % fold
    tile.first_row, tile.first_head = row, head
    tile.last_row = min(length - 1, (start + count - 1) // fold)
    tile.last_head = head + fold * work.tile_heads - 1
    if fold == 1 and work.tile_heads == 1:
        for lane in range(0, width, build.LANES):
            store(rows + lane, minimum(lane_numbers() + (row + lane), length - 1))
            store(heads + lane, head)
    else:
        for lane in range(width):
            rows[lane], heads[lane] = row, head + member
            if lane + 1 < count:
                member += 1
                if member == fold:
                    row, member = row + 1, 0
                    if row == length:
                        row, head = 0, head + group
    tile.matrix_bytes, tile.number, tile.count, tile.width = work.matrix_bytes, number, count, width


@native
def lane_addresses(target: Ints, tile: Tile, start: int, row_stride: int, head_stride: int) -> None:
    rows, heads = tile.row, tile.head
    for lane in range(0, tile.width, build.LANES):
        store(
            target + lane, load(rows + lane) * row_stride + load(heads + lane) * head_stride + start
        )


@inline
def query_rows(work: Work, tile: Tile, tensor: Array) -> Rows:
    """The tile's rows of a `[B, S, H, ...]` tensor."""
    start = locate(tensor, work.sequence, work.query_start, 0)
    lane_addresses(work.addresses, tile, start, tensor.strides[1], tensor.strides[2])
    return work.addresses, tile.width, tensor.shape[3], tensor.strides[3]


@inline
def figure_rows(work: Work, tile: Tile, tensor: Array) -> Ints:
    """The tile's elements of a `[B, H, S, ...]` tensor."""
    start = locate(tensor, work.sequence, 0, work.query_start)
    lane_addresses(work.addresses, tile, start, tensor.strides[2], tensor.strides[1])
    return work.addresses


@inline
def mask_rows(target: Ints, work: Work, tile: Tile, mask: Array) -> None:
    """The tile's rows of a tensor that broadcasts to the scores."""
    start = locate(mask, work.sequence, 0, 0)
    row_stride, head_stride = locate(mask, 0, 0, 1) - mask.data, locate(mask, 0, 1, 0) - mask.data
    lane_addresses(target, tile, start, row_stride, head_stride)


@inline
def column_stride(mask: Array) -> int:
    return mask.strides[3] if mask.shape[3] > 1 else 0


@inline
def block_keys(work: Work) -> tuple[int, int]:
    """The block's first key, and how many it has."""
    first = work.block * BLOCK
    return first, min(BLOCK, work.key_length - first)


@native
def _list_places(job: Job, places: Ints, keys: Ints, count: int, sequence: int, live: int) -> None:
    """Each key's page, and from BLOCK on its row there. Storage that is not paged is one page.

    Keys before `live` may be in pages that were freed, so that one stands in for them.
    """
    rows = places + BLOCK
    if not given(job.block_table):
        for n in range(0, count, build.LANES):
            store(places + n, sequence)
            store(rows + n, load(keys + n) + entry(job.key_starts, sequence, 0))
        return
    size, table, n = job.key.shape[1], job.block_table, 0
    while n < count:
        number = max(keys[n], live) // size
        page, start = entry(table, sequence * table.shape[1] + number, 0), number * size
        while n + build.LANES <= count and keys[n + build.LANES - 1] < start + size:
            store(places + n, page)
            store(rows + n, maximum(load(keys + n), live) - start)
            n += build.LANES
        while n < count and keys[n] < start + size:
            places[n], rows[n] = page, max(keys[n], live) - start
            n += 1


@native
def locate_places(target: Ints, places: Ints, count: int, tensor: Array, head: int) -> None:
    """Their addresses in a tensor that is laid out like the keys."""
    start = locate(tensor, 0, 0, head)
    page_stride = locate(tensor, 1, 0, head) - start
    for n in range(0, count, build.LANES):
        pages, rows = load(places + n), load(places + (BLOCK + n))
        store(target + n, pages * page_stride + rows * tensor.strides[1] + start)


@native
def list_keys(job: Job, work: Work) -> None:
    """List the block's keys with their rows, leaving out those that a padding mask hides."""
    first, size = block_keys(work)
    index, bias, count = work.index, work.key_bias, size
    list_evenly(index, first, size, 1)
    if job.pads_keys:
        stride, hidden = column_stride(job.mask), real(0) != 0
        start = locate(job.mask, work.sequence, 0, 0) + first * stride
        for at in range(0, size, build.LANES):
            biases = fetch_kind(job.mask_kind, start + at * stride, stride, size - at)
            store(bias + at, biases)
            hidden |= biases == -math.inf
        count = 0 if any_lane(hidden) else size
        for n in range(count, size):
            index[count], bias[count] = first + n, bias[n]
            count += bias[n] != -math.inf
    work.count = count
    if count == 0:
        return
    padded = (count + KEY_RUN - 1) & -KEY_RUN
    work.is_even = index[count - 1] - index[0] == count - 1 and not given(job.block_table)
    for n in range(count, padded):
        index[n] = index[count - 1]
    live = min(work.offset - job.left, work.key_length - 1)
    _list_places(job, work.places, index, padded, work.sequence, live)
    locate_places(work.key_rows, work.places, padded, job.key, work.key_head)
    locate_places(work.value_rows, work.places, padded, job.value, work.key_head)


@native
def list_later_keys(job: Job, work: Work, sequence: int, key_head: int, block: int) -> None:
    """The rows of a block that is to be prefetched, so they need not be valid."""
    length = entry(job.key_lengths, sequence, job.key.shape[1])
    work.later_count = count = max(min(BLOCK, length - block * BLOCK), 0)
    list_evenly(work.later_rows, block * BLOCK, count, 1)
    _list_places(job, work.later_places, work.later_rows, count, sequence, 0)
    locate_places(work.later_rows, work.later_places, count, job.key, key_head)


@inline
def is_next_listed(job: Job, work: Work, n: int, key: int) -> bool:
    """Whether a key of the block is in its list, given that `n` earlier ones are."""
    return not job.pads_keys or (n < work.count and work.index[n] == key)


@inline
def listed_rows(work: Work, addresses: Ints, tensor: Array) -> Rows:
    return addresses, (work.count + 3) & -4, tensor.shape[3], tensor.strides[3]


@inline
def expect_tile(work: Work, tile: Tile, tensor: Array) -> None:
    rows, size = query_rows(work, tile, tensor)[0], tensor.shape[3] * build.STORED_BYTES
    lookahead.expect(work.ahead, rows, tile.count, 0, size)


@native
def expect_rows(work: Work, tensor: Array, block: int) -> None:
    """A block's rows of a tensor that is laid out like unpaged keys."""
    count = min(BLOCK, work.key_length - block * BLOCK)
    start = locate(tensor, work.sequence, work.key_start + block * BLOCK, work.key_head)
    list_evenly(work.addresses, start, count, tensor.strides[1])
    lookahead.expect(work.ahead, work.addresses, count, 0, tensor.shape[3] * build.STORED_BYTES)


@native
def expect_block(job: Job, work: Work, block: int) -> None:
    list_later_keys(job, work, work.sequence, work.key_head, block)
    count, tiling = work.later_count, job.tiling
    locate_places(work.addresses, work.later_places, count, job.value, work.key_head)
    lookahead.expect(work.ahead, work.addresses, count, 0, tiling.value_size * build.VALUE_BYTES)
    lookahead.expect(work.ahead, work.later_rows, count, 0, tiling.size * build.KEY_BYTES)

"""The products for decoding, when a key head has too few query rows to fill a vector.

Features lie along the lanes, and K and V are read in place, once. A tile holds the rows of several
key heads, which walk each strip of keys together so that memory is read in order. While
a block's keys are multiplied its values are fetched, and while those are, the next block's keys.
"""

from framework.kernels.cpu.attention.addressing import page_of, query_rows
from framework.kernels.cpu.attention.records import BLOCK, Job, Tile, Work
from framework.kernels.cpu.host.records import Array, Ints, Reals
from framework.kernels.cpu.matmul.packing import pack_features
from framework.kernels.cpu.matmul.register_tiles import ROWS, dots, matmul
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import address_of, load, locate, store
from framework.kernels.cpu.simd.rows import stage_row

Side = tuple[Array, Ints]  # the keys or the values, and their listed rows
_STRIP_BYTES, _LEAST_STRIP = 4096, 8


@inline
def _strip_keys(job: Job, work: Work) -> int:
    """A head's share of a strip is long enough to be worth a product, and the whole stays in L1."""
    keys, row_bytes = BLOCK, max(job.tiling.size, job.tiling.value_size) * build.STORED_BYTES
    while keys > _LEAST_STRIP and keys * row_bytes * min(work.tile_heads, 4) > 4 * _STRIP_BYTES:
        keys >>= 1
    return keys


@inline
def pack_tile(
    job: Job, work: Work, tile: Tile, target: Reals, tensor: Array, factor: float
) -> None:
    rows, _, size, stride = query_rows(work, tile, tensor)
    pack_features(target, job.tiling.row, (rows, tile.count, size, stride), factor)


@inline
def load_queries(job: Job, work: Work, tile: Tile) -> None:
    pack_tile(job, work, tile, tile.queries, job.query, job.scale)


@inline
def _strip(job: Job, work: Work, tensor: Array, rows: Ints, count: int, head: int) -> Ints:
    """The addresses of a head's rows, which are copied first unless they can be read in place."""
    size, stride, addresses = tensor.shape[3], tensor.strides[3], work.addresses
    shift = head * tensor.strides[2]
    for n in range(0, count, build.LANES):
        store(addresses + n, load(rows + n) + shift)
    if stride != build.STORED_BYTES or (size % build.LANES and not build.MASKS_LOADS):
        for n in range(count):
            copy = address_of(work.spare + n * job.tiling.row)
            stage_row(copy, addresses[n], tensor)
            addresses[n] = copy
    return addresses


@native
def dot_rows(
    job: Job, work: Work, tile: Tile, target: Reals, lanes: Reals, side: Side, later: Side
) -> None:
    """The patch of `target = side lanes^T`. Meanwhile the same keys of `later` are fetched."""
    (tensor, listed), row, rows = side, job.tiling.row, tile.count // work.tile_heads
    end, strip, size = (work.key1 + 3) & -4, _strip_keys(job, work), tensor.shape[3]
    for first in range(work.key0, end, strip):
        count = min(strip, end - first)
        for head in range(work.tile_heads):
            keys = _strip(job, work, tensor, listed + first, count, head)
            ahead = later[1][first] + head * later[0].strides[2] - keys[0]
            for member in range(0, rows, ROWS):
                lane = head * rows + member
                scores = target + (first * build.TILE + lane)
                dots(rows - member, scores, (lanes + lane * row, row), (keys, count), size, ahead)


@inline
def _key_a_block_later(job: Job, work: Work, n: int) -> int:
    key = work.index[n] + BLOCK
    if key >= min(work.key_length, work.end_block * BLOCK):
        return work.key_rows[n]
    page, row, _ = page_of(job, work, key)
    return locate(job.key, page, row + key, work.key_head)


@native
def add_weighted_rows(job: Job, work: Work, tile: Tile, weights: Reals, side: Side) -> None:
    """`tile.sums += weights^T side`. Meanwhile the next block's keys are fetched."""
    (tensor, listed), row, rows = side, job.tiling.row, tile.count // work.tile_heads
    strip, size = _strip_keys(job, work), tensor.shape[3]
    for first in range(work.key0, work.key1, strip):
        count = min(strip, work.key1 - first)
        next_key = _key_a_block_later(job, work, first)
        for head in range(work.tile_heads):
            values = _strip(job, work, tensor, listed + first, count, head)
            sums = tile.sums + head * rows * row, row
            factors = weights + (first * build.TILE + head * rows), 1, build.TILE
            ahead = next_key + head * job.key.strides[2] - values[0]
            adds = first > work.key0 or not tile.is_blank
            matmul(sums, factors, (values, 0), rows, size, count, 1.0, adds, ahead)


@inline
def multiply_keys(job: Job, work: Work, tile: Tile) -> None:
    keys, values = (job.key, work.key_rows), (job.value, work.value_rows)
    dot_rows(job, work, tile, work.scores, tile.queries, keys, values)


@inline
def add_values(job: Job, work: Work, tile: Tile) -> None:
    add_weighted_rows(job, work, tile, work.scores, (job.value, work.value_rows))

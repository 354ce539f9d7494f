"""Cuts an attention problem into tiles, chunks and tasks, from its shapes alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from framework.base.addresses import CACHE_LINE
from framework.base.dtypes import ACCUMULATOR, DType, Tensor
from framework.base.numbers import ceil_div, round_up
from framework.kernels.cpu.attention.records import (
    BLOCK,
    FEW_TILES,
    KEY_SUM_TERMS,
    LEAF_BLOCKS,
    TILE_BYTES,
    Tile,
    Tiling,
    Work,
)
from framework.kernels.cpu.host.records import size_of

_CHUNK_BYTES = 256 << 10  # of tile matrices in a chunk, which should stay in the L2 cache
_MAX_TILES = 8
_INT16_CHUNKS = 2  # times as long: a block takes longer to round than to pack, and less to multiply
_MAX_GRAIN, _TASK_WORK = 16, 3e8
_BACKWARD_TASK_WORK = 4e6  # tasks that are much shorter would fight over the counter
_TASKS_PER_THREAD = 4  # enough to even out unequal tasks
_NARROW_TASKS_PER_THREAD = 4
# Narrow forward takes this many rows of a key head, and this many queries.
_MOST_NARROW_ROWS, _MOST_NARROW_QUERIES = 16, 12
_MOST_UNSTREAMED_BYTES = 2 << 20  # a cache this small is likely to be in L2
_MOST_STREAMED_BYTES = 4096  # of a key's heads in one narrow tile, so that two blocks fit in L2
_MOST_HEAD_TILES = 4
_MOST_NARROW_BACKWARD_ROWS = 8
# A task of key weights packs each tile once for so many blocks, if its sums stay in the L2 cache.
_MOST_SUMMED_BLOCKS, _MOST_SUMS_BYTES = 16, 128 << 10
# Reading a key from memory, or from L2, takes as long as multiplying it with this many queries.
_MEMORY_BOUND_ROWS, _CACHE_BOUND_ROWS = 16, 4


@dataclass
class Shapes:
    sequences: int
    query_length: int
    key_length: int
    heads: int
    key_heads: int
    size: int
    value_size: int
    dtype: DType
    has_hook: bool
    stored_bytes: int  # of a key's element
    seen_keys: int  # the most that a sequence's queries see between them
    tokens: int  # the most queries in all
    ragged_queries: bool
    ragged_keys: bool
    heads_see_alike: bool  # no mask or hook hides a key from only some of them
    may_share_keys: bool  # between sequences

    @property
    def rows(self) -> int:
        """The query rows of one key head."""
        return self.query_length * self.group

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def longest_sequences(self) -> float:
        """How many sequences of the longest length its queries would make."""
        return min(self.sequences, self.tokens / (self.query_length or 1))

    @property
    def row_bytes(self) -> int:
        return max(self.size, self.value_size, 1) * self.stored_bytes

    @property
    def is_streamed(self) -> bool:
        rows = 2 * self.sequences * self.seen_keys * self.key_heads
        return rows * self.row_bytes > _MOST_UNSTREAMED_BYTES

    @property
    def narrow_length(self) -> int:
        """The most queries of a sequence that narrow forward takes. Other sequences have no say."""
        # Under a hook, a wide tile has the queries of only one head.
        fitting = lanes_per_tile(self.dtype) // self.group
        most = fitting if self.has_hook else max(_MOST_NARROW_ROWS // self.group, 1)
        return min(most, fitting, _MOST_NARROW_QUERIES)

    @property
    def work(self) -> float:
        least_rows = _MEMORY_BOUND_ROWS if self.is_streamed else _CACHE_BOUND_ROWS
        rows = max(self.rows, least_rows) * self.key_heads
        per_score = self.dtype.itemsize / 2 if self.dtype.itemsize > 4 else 2
        features = self.size + self.value_size + 16  # softmax costs about as much as 16 more
        return self.longest_sequences * rows * (self.key_length + 16) * features * per_score


class Schedule(NamedTuple):
    tiling: Tiling
    narrow: bool
    tasks: int
    scratch_bytes: int


def lanes_per_tile(dtype: DType) -> int:
    return TILE_BYTES // ACCUMULATOR[dtype].itemsize


def tiles_in_unit(tiling: Tiling, query_length: Tensor, dtype: DType) -> Tensor:
    return ceil_div(query_length * tiling.fold, lanes_per_tile(dtype)) * (
        tiling.group // tiling.fold
    )


def key_sums_shape(tiling: Tiling) -> tuple[int, int]:
    """Where a unit's key and value gradients are summed, and then where long sums are carried."""
    copies = 2 if tiling.unit_tiles >= KEY_SUM_TERMS else 1
    return copies * round_up(tiling.key_length, BLOCK), tiling.sums_row


def _whole_units(shapes: Shapes, narrow: bool, matrices: int, is_int16: bool = False) -> Tiling:
    """A tiling with the largest chunks, and nothing split."""
    itemsize, group = ACCUMULATOR[shapes.dtype].itemsize, shapes.group
    # An odd number of cache lines to a row spreads a column over all the cache's sets.
    features = round_up(max(shapes.size, shapes.value_size, 1), 32)
    row = features + CACHE_LINE // itemsize
    sums_row = round_up(round_up(shapes.size, 16) + shapes.value_size, 32) + CACHE_LINE // itemsize
    matrix_bytes = BLOCK * row * itemsize
    tiles = max(1, min(_MAX_TILES, _CHUNK_BYTES // (matrices * features * TILE_BYTES)))
    tiling = Tiling(
        *(shapes.sequences, shapes.key_length, shapes.key_heads, group),
        *(shapes.size, shapes.value_size, row, sums_row, matrix_bytes),
        *(size_of(Work, matrix_bytes), size_of(Tile, matrix_bytes)),
        # Hooks are quickest with one head in a tile.
        fold=1 if shapes.has_hook and not narrow else group,
        tiles=tiles * (_INT16_CHUNKS if is_int16 else 1),
    )
    return tiling._replace(unit_tiles=tiles_in_unit(tiling, shapes.query_length, shapes.dtype))


def _in_chunks(tiling: Tiling, at_least: int) -> Tiling:
    """Even chunks, and `at_least` of them in a unit if it has the tiles."""
    chunks = max(ceil_div(tiling.unit_tiles, tiling.tiles), at_least)
    tiles = max(1, ceil_div(tiling.unit_tiles, chunks))
    return tiling._replace(tiles=tiles, unit_chunks=ceil_div(tiling.unit_tiles, tiles))


def _heads_in_tile(shapes: Shapes, rows: int) -> int:
    return lanes_per_tile(shapes.dtype) >> (rows - 1).bit_length()


def _in_head_groups(
    tiling: Tiling, shapes: Shapes, rows: int, at_least: int, most_tiles: int = 1
) -> Tiling:
    """Groups of as many key heads as fit in `most_tiles`, but `at_least` groups if heads allow."""
    fitting = min(
        _heads_in_tile(shapes, rows) * most_tiles,
        max(1, _MOST_STREAMED_BYTES // shapes.row_bytes) if shapes.heads_see_alike else 1,
    )
    groups = max(ceil_div(tiling.key_heads, fitting), ceil_div(at_least, tiling.sequences))
    tile_heads = ceil_div(tiling.key_heads, groups)
    chunks = tiling.sequences * ceil_div(tiling.key_heads, tile_heads)
    streams = int(shapes.is_streamed)
    return tiling._replace(
        tiles=1, unit_tiles=1, tile_heads=tile_heads, chunks=chunks, streams=streams
    )


def _scheduled(tiling: Tiling, narrow: bool, tasks: int, extra_bytes: int = 0) -> Schedule:
    scratch_bytes = tiling.work_bytes + tiling.tiles * tiling.tile_bytes + extra_bytes
    return Schedule(tiling, narrow, tasks, scratch_bytes)


def _blocks(shapes: Shapes) -> int:
    return max(1, ceil_div(shapes.seen_keys, BLOCK))


def _in_splits(tiling: Tiling, shapes: Shapes, leaf: int, at_least: int) -> Tiling:
    """The longest spans of keys that make so many splits, and room for the states of a span."""
    span, blocks = leaf, _blocks(shapes)
    while span < blocks and ceil_div(blocks, 2 * span) >= at_least:
        span *= 2
    held_bytes = (span // leaf).bit_length() * (tiling.row + 2) * TILE_BYTES
    return tiling._replace(
        splits=ceil_div(blocks, span),
        span=span,
        tile_bytes=tiling.tile_bytes + held_bytes,
        narrow_length=shapes.narrow_length,
    )


def by_kernel(shapes: Shapes) -> Iterator[tuple[Shapes, bool]]:
    """Each sequence gets the kernel that suits its own number of queries: narrow, or not."""
    if not (shapes.sequences and shapes.query_length and shapes.tokens):
        return
    if shapes.query_length > shapes.narrow_length:
        yield shapes, False
    few = min(shapes.query_length, shapes.narrow_length)
    if few == shapes.query_length or (few and shapes.ragged_queries):
        # However few tokens there are, each sequence may have one, and reads its keys.
        yield replace(shapes, query_length=few, tokens=shapes.tokens * few), True


def narrow_forward(shapes: Shapes, threads: int) -> Schedule:
    """For the sequences that have at most `shapes.query_length` queries."""
    leaves = ceil_div(_blocks(shapes), LEAF_BLOCKS[0])
    rows = shapes.group if shapes.ragged_queries else shapes.rows
    tiling = _whole_units(shapes, narrow=True, matrices=2)
    # Reading some heads of a key fetches the others too, so their tiles take turns in one task.
    most_tiles = _MOST_HEAD_TILES if shapes.is_streamed else 1
    tiling = _in_head_groups(tiling, shapes, rows, ceil_div(threads, leaves), most_tiles)
    head_tiles = ceil_div(tiling.tile_heads, _heads_in_tile(shapes, rows))
    wanted = 1 if threads == 1 else _NARROW_TASKS_PER_THREAD * threads
    # Sequences that take turns save the wait for a task's first keys, and read shared ones once.
    most_turns = tiling.chunks * (leaves if shapes.may_share_keys else 1) // wanted
    runs = ceil_div(shapes.sequences, max(1, min(_MAX_TILES // head_tiles, most_turns)))
    turns = ceil_div(shapes.sequences, runs)
    chunks = ceil_div(shapes.sequences, turns) * (tiling.chunks // shapes.sequences)
    wanted *= 2 if shapes.ragged_keys and threads > 1 else 1
    tiling = _in_splits(tiling, shapes, LEAF_BLOCKS[0], ceil_div(wanted, chunks))
    tiling = tiling._replace(tiles=turns, head_tiles=head_tiles, chunks=chunks)
    more_tiles = (head_tiles - 1) * turns
    return _scheduled(tiling, True, chunks * tiling.splits, more_tiles * tiling.tile_bytes)


def wide_forward(shapes: Shapes, threads: int, is_int16: bool) -> Schedule:
    wanted = 1 if threads == 1 else _TASKS_PER_THREAD * threads
    full_units = math.ceil(shapes.longest_sequences) * shapes.key_heads
    tiling = _whole_units(shapes, False, matrices=2, is_int16=is_int16)
    tiling = _in_chunks(tiling, ceil_div(wanted, full_units))
    full_chunks = full_units * tiling.unit_chunks
    may_have_few = shapes.ragged_queries or tiling.unit_tiles * shapes.key_heads < FEW_TILES
    leaf = LEAF_BLOCKS[1 if may_have_few else 2]
    tiling = _in_splits(tiling, shapes, leaf, ceil_div(wanted, full_chunks))
    grain = 1
    if tiling.splits == 1:
        most = int(_TASK_WORK * full_chunks / shapes.work)
        grain = max(1, min(_MAX_GRAIN, full_chunks // (2 * wanted), most))
    chunks = shapes.sequences * shapes.key_heads * tiling.unit_chunks
    tiling = tiling._replace(chunks=chunks, grain=grain)
    return _scheduled(tiling, False, ceil_div(chunks * tiling.splits, grain))


def key_weights(shapes: Shapes, narrow: bool, threads: int) -> Schedule:
    """A task is a span of keys, of a unit or of a narrow tile's units."""
    tiling = _whole_units(shapes, narrow, matrices=1)
    tiling = tiling._replace(chunks=shapes.sequences * shapes.key_heads)
    if narrow:
        tiling = _in_head_groups(tiling, shapes, shapes.rows, 1)
    wanted = 1 if threads == 1 else _TASKS_PER_THREAD * threads
    block_bytes = tiling.tile_heads * shapes.group * BLOCK * 8  # of doubles
    shared_out = _blocks(shapes) * tiling.chunks // wanted
    span = max(1, min(_MOST_SUMMED_BLOCKS, _MOST_SUMS_BYTES // block_bytes, shared_out))
    tiling = tiling._replace(span=span, narrow_length=shapes.narrow_length)
    tasks = tiling.chunks * ceil_div(shapes.key_length, span * BLOCK)
    return _scheduled(tiling, narrow, tasks, BLOCK * TILE_BYTES + (span + 1) * block_bytes)


def backward(shapes: Shapes, threads: int, most_tasks: int | None, is_int16: bool) -> Schedule:
    """Each unit is cut into parts x parts cells. A phase runs cells that share no row or key.

    `most_tasks` bounds the tasks where each needs its own copy of a shared gradient.
    """
    units = shapes.sequences * shapes.key_heads
    # A shared gradient is summed over whole vectors, and a narrow tile leaves some lanes unset.
    if 0 < shapes.rows <= _MOST_NARROW_BACKWARD_ROWS and units >= threads and most_tasks is None:
        wanted = 1 if threads == 1 else threads if shapes.sequences < threads else 2 * threads
        tiling = _in_head_groups(
            _whole_units(shapes, True, matrices=3), shapes, shapes.rows, wanted
        )
        return _scheduled(tiling, True, tiling.chunks)
    tiling = _whole_units(shapes, narrow=False, matrices=3, is_int16=is_int16)
    parts = 1
    if units < _TASKS_PER_THREAD * threads:
        parts = (
            threads
            if shapes.ragged_queries or shapes.ragged_keys
            else threads // math.gcd(units, threads)
        )
        parts = max(
            1, min(parts, tiling.unit_tiles, shapes.key_length // BLOCK, most_tasks or parts)
        )
    most = int(_BACKWARD_TASK_WORK * units / (shapes.work or 1))
    grain = max(1, min(_MAX_GRAIN, units // (2 * _TASKS_PER_THREAD * threads), most))
    runs = ceil_div(units, grain)
    slices = runs if most_tasks is None else max(1, min(runs, most_tasks // parts))
    tiling = _in_chunks(tiling, 1 if parts == 1 else 2 * parts)
    tiling = tiling._replace(grain=grain, slices=slices, parts=parts)
    sums = math.prod(key_sums_shape(tiling)) * ACCUMULATOR[shapes.dtype].itemsize
    return _scheduled(tiling, False, slices * parts, sums if parts == 1 else 0)

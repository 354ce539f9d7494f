"""Cuts an attention problem into tiles, chunks and tasks, from its shapes alone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from framework.base.addresses import CACHE_LINE
from framework.base.dtypes import ACCUMULATOR, DType, Tensor
from framework.base.numbers import ceil_div, round_up
from framework.kernels.cpu.attention.records import (
    BLOCK,
    KEY_SUM_TERMS,
    TILE_BYTES,
    Tile,
    Tiling,
    Work,
)
from framework.kernels.cpu.host.compiler import Build, processor
from framework.kernels.cpu.host.records import size_of

_CHUNK_BYTES = 256 << 10  # of tile matrices in a chunk, which should stay in the L2 cache
_MAX_TILES = 8
_MAX_GRAIN, _TASK_WORK = 16, 3e8
_TASKS_PER_THREAD = 4  # enough to even out unequal tasks
_MIN_SPLIT = 2 * BLOCK  # keys
_MOST_NARROW_BACKWARD_ROWS = 8
_MEMORY_BOUND_ROWS = 16  # reading a key takes as long as multiplying it with this many queries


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

    @property
    def rows(self) -> int:
        """The query rows of one key head."""
        return self.query_length * self.heads // self.key_heads

    @property
    def work(self) -> float:
        rows = max(self.rows, _MEMORY_BOUND_ROWS) * self.key_heads
        per_score = self.dtype.itemsize / 2 if self.dtype.itemsize > 4 else 2
        features = self.size + self.value_size + 16  # softmax costs about as much as 16 more
        return self.sequences * rows * (self.key_length + 16) * features * per_score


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


def _whole_units(shapes: Shapes, narrow: bool, matrices: int) -> Tiling:
    """A tiling with the largest chunks, and nothing split."""
    itemsize, group = ACCUMULATOR[shapes.dtype].itemsize, shapes.heads // shapes.key_heads
    # An odd number of cache lines to a row spreads a column over all the cache's sets.
    features = round_up(max(shapes.size, shapes.value_size, 1), 32)
    row = features + CACHE_LINE // itemsize
    sums_row = round_up(round_up(shapes.size, 16) + shapes.value_size, 32) + CACHE_LINE // itemsize
    matrix_bytes = BLOCK * row * itemsize
    tiling = Tiling(
        *(shapes.sequences, shapes.key_length, shapes.key_heads, group),
        *(shapes.size, shapes.value_size, row, sums_row, matrix_bytes),
        *(size_of(Work, matrix_bytes), size_of(Tile, matrix_bytes)),
        # Hooks are quickest with one head in a tile.
        fold=1 if shapes.has_hook and not narrow else group,
        tiles=max(1, min(_MAX_TILES, _CHUNK_BYTES // (matrices * features * TILE_BYTES))),
        **dict.fromkeys(
            (
                "unit_tiles",
                "unit_chunks",
                "tile_heads",
                "chunks",
                "splits",
                "grain",
                "slices",
                "parts",
            ),
            1,
        ),
    )
    return tiling._replace(unit_tiles=tiles_in_unit(tiling, shapes.query_length, shapes.dtype))


def _in_chunks(tiling: Tiling, at_least: int) -> Tiling:
    """Even chunks, and `at_least` of them in a unit if it has the tiles."""
    chunks = max(ceil_div(tiling.unit_tiles, tiling.tiles), at_least)
    tiles = max(1, ceil_div(tiling.unit_tiles, chunks))
    return tiling._replace(tiles=tiles, unit_chunks=ceil_div(tiling.unit_tiles, tiles))


def _in_head_groups(tiling: Tiling, shapes: Shapes, at_least: int) -> Tiling:
    """Narrow tiles of as many key heads as fit, but `at_least` tiles if heads allow."""
    fitting = lanes_per_tile(shapes.dtype) // shapes.rows
    groups = max(ceil_div(tiling.key_heads, fitting), ceil_div(at_least, tiling.sequences))
    tile_heads = ceil_div(tiling.key_heads, groups)
    chunks = tiling.sequences * ceil_div(tiling.key_heads, tile_heads)
    return tiling._replace(tiles=1, unit_tiles=1, tile_heads=tile_heads, chunks=chunks)


def _scheduled(tiling: Tiling, narrow: bool, tasks: int, extra_bytes: int = 0) -> Schedule:
    scratch_bytes = tiling.work_bytes + tiling.tiles * tiling.tile_bytes + extra_bytes
    return Schedule(tiling, narrow, tasks, scratch_bytes)


def _is_narrow(shapes: Shapes) -> bool:
    """Whether features should lie along the lanes, because the query rows would leave them idle."""
    lanes = processor().vector_bytes // ACCUMULATOR[shapes.dtype].itemsize
    group = shapes.heads // shapes.key_heads
    rows, fold = shapes.rows, 1 if shapes.has_hook else group
    wide = round_up(shapes.query_length * fold, lanes) * group / fold
    # Measured in the cache. A narrow score ends in a sum across the lanes, and never uses pairs.
    narrow = (
        rows * (1.2 + lanes / max(shapes.size, 1)) * (1.3 if Build(shapes.dtype).is_paired else 1)
    )
    return 0 < rows <= lanes_per_tile(shapes.dtype) and (narrow < wide or rows <= lanes // 4)


def forward(shapes: Shapes, threads: int) -> Schedule:
    narrow = _is_narrow(shapes)
    tiling = _whole_units(shapes, narrow, matrices=2)
    wanted = 1 if threads == 1 else _TASKS_PER_THREAD * threads
    most_splits = max(1, shapes.key_length // _MIN_SPLIT)
    if narrow:
        tiling = _in_head_groups(tiling, shapes, ceil_div(threads, most_splits))
        chunks = tiling.chunks
    else:
        units = shapes.sequences * shapes.key_heads
        tiling = _in_chunks(tiling, ceil_div(wanted, units))
        chunks = units * tiling.unit_chunks
    splits = min(most_splits, ceil_div(wanted, max(chunks, 1)))
    grain = 1
    if splits == 1 and chunks:
        grain = max(
            1, min(_MAX_GRAIN, chunks // (2 * wanted), int(_TASK_WORK * chunks / shapes.work))
        )
    tiling = tiling._replace(chunks=chunks, splits=splits, grain=grain)
    return _scheduled(tiling, narrow, ceil_div(chunks * splits, grain))


def backward(shapes: Shapes, threads: int, ragged: bool, most_tasks: int | None) -> Schedule:
    """Each unit is cut into parts x parts cells. A phase runs cells that share no row or key.

    `most_tasks` bounds the tasks where each needs its own copy of a shared gradient.
    """
    units = shapes.sequences * shapes.key_heads
    # A shared gradient is summed over whole vectors, and a narrow tile leaves some lanes unset.
    if 0 < shapes.rows <= _MOST_NARROW_BACKWARD_ROWS and units >= threads and most_tasks is None:
        wanted = 1 if threads == 1 else threads if shapes.sequences < threads else 2 * threads
        tiling = _in_head_groups(_whole_units(shapes, True, matrices=3), shapes, wanted)
        return _scheduled(tiling, True, tiling.chunks)
    tiling = _whole_units(shapes, narrow=False, matrices=3)
    parts = 1
    if units < _TASKS_PER_THREAD * threads:
        parts = threads if ragged else threads // math.gcd(units, threads)
        parts = max(
            1, min(parts, tiling.unit_tiles, shapes.key_length // BLOCK, most_tasks or parts)
        )
    slices = units if most_tasks is None else max(1, min(units, most_tasks // parts))
    tiling = _in_chunks(tiling, 1 if parts == 1 else 2 * parts)._replace(slices=slices, parts=parts)
    sums = math.prod(key_sums_shape(tiling)) * ACCUMULATOR[shapes.dtype].itemsize
    return _scheduled(tiling, False, slices * parts, sums if parts == 1 else 0)

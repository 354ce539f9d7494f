"""Launches the forward kernel, splitting the keys when the queries alone leave the GPU idle.

A ragged batch takes two launches: low tiles for its short sequences, and tall ones for the rest.
"""

import functools
import math
from collections.abc import Callable

from framework.base.dtypes import ACCUMULATOR, BOOL, INT64
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.records import (
    ForwardParams,
    ListTilesParams,
    MergeParams,
    Partials,
)
from framework.kernels.cuda.attention.shared.tiling import FORWARD, Tiling, row_class
from framework.kernels.cuda.attention.shared.variants import Variant, kernel_of, variant_of
from framework.kernels.cuda.host.arguments import strided
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, limits, typed_unit
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

ListTiles = Callable[[int], View]  # from their height
_RESIDENT_WARPS = 8  # per multiprocessor, as registers allow
_LEAST_TILES_PER_SPLIT = 2
_MOST_SPLITS = 256
_RAGGED = 4  # times as many rows as there are, if every sequence were the longest


def _defers_scale(problem: Problem) -> bool:
    """Whether the largest dot product gives the largest score, with room for the factor."""
    mask, hook = problem.mask, problem.hook
    is_plain = (mask is None or mask.dtype == BOOL) and (hook is None or hook.code.score is None)
    return is_plain and 1e-30 < problem.scale < 1e30


def _splits(problem: Problem, tiling: Tiling, blocks: int, multiprocessors: int) -> int:
    """Chosen from bounds that the host knows. The kernel shares out the keys that there are."""
    _, query_length, keys = problem.sizes
    if problem.left is not None and problem.right is not None:
        keys = min(keys, problem.left + problem.right + query_length)
    room = multiprocessors * _RESIDENT_WARPS // (blocks * tiling.warps)
    return max(1, min(room, keys // (_LEAST_TILES_PER_SPLIT * tiling.columns), _MOST_SPLITS))


def _is_ragged(problem: Problem) -> bool:
    """Whether packed queries may mix decoding with prefill, or are mostly far from the longest."""
    batch, query_length, _ = problem.sizes
    if problem.queries is None or problem.queries.starts is None or batch == 1:
        return False
    tokens, key_rows = problem.query.shape[1], math.prod(problem.key.shape[:2])
    return key_rows > tokens or batch * query_length >= _RAGGED * tokens


class _Launches:
    def __init__(self, program: Builder, problem: Problem, tensor_cores: bool) -> None:
        self.program, self.problem, self.tensor_cores = program, problem, tensor_cores
        self.group = problem.query.shape[2] // problem.key.shape[2]
        # The most that a sequence has for a key head.
        self.rows = min(problem.sizes[1], problem.query.shape[1]) * self.group
        self.common, self.results = params.tile_problem(program, problem), params.results(problem)
        self.arguments = functools.partial(ForwardParams, problem=self.common, results=self.results)

    def variant(self, rows: int) -> Variant:
        return variant_of(
            *(FORWARD, self.problem, self.tensor_cores),
            few_rows=row_class(rows, self.tensor_cores),
            defers_scale=_defers_scale(self.problem),
        )

    def short_rows(self) -> int:
        """As many as fit in the tiles that one token needs."""
        _, tiling = kernel_of(self.program.device, self.variant(self.group))
        return ceil_div(self.group, tiling.rows) * tiling.rows

    def list_tiles(self, short_rows: int, height: int) -> View:
        """Sequences share their rows, and only the last tile of each is not full."""
        rows = self.problem.query.shape[1] * self.group
        sequences = min(self.problem.sizes[0], rows // (short_rows + 1))
        most = ceil_div(self.rows, height)
        listed = self.program.empty((min(rows // height + sequences, sequences * most),), INT64)
        arguments = ListTilesParams(
            layout=self.common.layout,
            results=self.results,
            list=listed,
            room=listed.size,
            tile_height=height,
            most_short_rows=short_rows,
            past_the_end=most,
        )
        kernel = Kernel(typed_unit("list_tiles.cu", self.problem.query.dtype), "list_tiles", 32)
        launch_kernel(self.program, kernel, 1, arguments)
        return listed

    def add_longest(self, list_tiles: ListTiles | None = None) -> None:
        program, problem, variant = self.program, self.problem, self.variant(self.rows)
        if hopper.takes(program, FORWARD, problem, self.tensor_cores, problem.out):
            hopper.launch(program, variant, problem, self.arguments, list_tiles=list_tiles)
        else:
            self.add_portable(variant, self.rows, list_tiles)

    def add_portable(
        self, variant: Variant, rows: int, list_tiles: ListTiles | None = None
    ) -> None:
        """For the sequences that have up to `rows` for a key head."""
        program, problem = self.program, self.problem
        dtype, value_size = problem.query.dtype, problem.value.shape[3]
        kernel, tiling = kernel_of(program.device, variant)
        tiles = ceil_div(rows, tiling.rows) or 1
        listed = list_tiles(tiling.rows) if list_tiles else None
        count = params.tiles_in_all(problem, tiles, listed)
        slabs = tiling.slabs(FORWARD, problem.key.shape[3], value_size)
        splits = _splits(problem, tiling, count * slabs, limits(program.device).multiprocessors)
        shares = tiles, slabs, splits, problem.sizes[2], listed
        blocks, schedule = params.schedule(program, problem, *shares)
        if splits == 1:
            launch_kernel(program, kernel, blocks, self.arguments(schedule=schedule))
            return

        shape, real = (count * splits, min(rows, tiling.rows)), ACCUMULATOR[dtype]
        partials = Partials(
            out=params.matrix(program.empty((*shape, 1, value_size), real)),
            state=strided(program.empty((*shape, 2), real)[..., 0]),
        )
        launch_kernel(program, kernel, blocks, self.arguments(schedule=schedule, partials=partials))
        merged = MergeParams(
            layout=self.common.layout,
            results=self.results,
            partials=partials,
            schedule=schedule,
            tile_height=tiling.rows,
            rows=shape[1],
        )
        merge = Kernel(typed_unit("merge.cu", dtype), "merge_splits", 128)
        launch_kernel(program, merge, count * shape[1], merged)


def run(program: Builder, problem: Problem, tensor_cores: bool) -> None:
    if problem.sizes[0] == 0:
        return
    launches = _Launches(program, problem, tensor_cores)
    if _is_ragged(problem) and launches.rows > (short_rows := launches.short_rows()):
        program.note(
            f"sequences with over {short_rows} queries for a key head get their own launch"
        )
        launches.add_portable(launches.variant(launches.group), short_rows)
        launches.add_longest(functools.partial(launches.list_tiles, short_rows))
    else:
        launches.add_longest()

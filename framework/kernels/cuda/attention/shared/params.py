"""A Problem as the words of the structs in `params.cuh` and `problem.cuh`."""

import numpy as np

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.cuda.attention.shared import hooks, masks
from framework.kernels.cuda.host.arguments import (
    Temporaries,
    Words,
    divisor,
    floats,
    in_chunks,
    indices,
    real,
    strided,
)
from framework.kernels.cuda.host.runtime import limits
from framework.kernels.lowering.problem import Problem, Rows

_OPEN = 2**62  # a window side that hides nothing
_MOST_OFFSET = 2**60
_MOST_GROUP_ROWS = 2**31 - 1024  # a key head's queries, and a tile more, are counted in 32 bits
_NO_MATRIX, _NO_ROWS = (0,) * 7, (0,) * 6
_NO_PAGING, _NO_DROPOUT = (0,) * 7, (0,) * 2


def matrix(array: Tensor | None) -> Words:
    if array is None or array.size == 0:
        return _NO_MATRIX
    words = strided(array, 4)
    return (*words, array.shape[3], in_chunks(words, array))


def rows_first(array: Tensor | None, rank: int = 4) -> Words:
    """A `[B, H, S, ...]` array as a `Strided<rank>` over `[B, S, H, ...]`."""
    if array is None:
        return (0,) * (rank + 1)
    data, batch, head, row, *rest = strided(array, rank)
    return (data, batch, row, head, *rest, 0)[: rank + 1]


def _side(rows: Rows | None, stored: int, temporaries: Temporaries) -> Words:
    if rows is None:
        return (*_NO_ROWS, stored, stored)
    lengths, starts = temporaries.on_device(rows.lengths), temporaries.on_device(rows.starts)
    return (*indices(lengths), *indices(starts), rows.longest, stored)


def layout(problem: Problem, temporaries: Temporaries) -> Words:
    batch, query_length, _ = problem.sizes
    _, stored_keys, key_heads, _ = problem.key.shape
    group = problem.query.shape[2] // key_heads
    if query_length * group > _MOST_GROUP_ROWS:
        raise ValueError(
            f"on a GPU, a key head serves at most {_MOST_GROUP_ROWS} queries of a sequence, "
            f"got {query_length} in each of {group} heads"
        )
    if problem.block_table is not None:
        stored_keys *= problem.block_table.shape[1]
    return (
        *_side(problem.queries, problem.query.shape[1], temporaries),
        *_side(problem.keys, stored_keys, temporaries),
        *(batch, key_heads, *divisor(group)),
    )


def _window(problem: Problem, temporaries: Temporaries) -> Words:
    offset, left, right = problem.offset, problem.left, problem.right
    sides = (_OPEN if left is None else left, _OPEN if right is None else right)
    if offset is None or isinstance(offset, int | np.integer):
        fixed = max(-_MOST_OFFSET, min(int(offset or 0), _MOST_OFFSET))
        return (*indices(None), fixed, offset is None, *sides)
    return (*indices(temporaries.on_device(offset)), 0, False, *sides)


def _paging(problem: Problem, temporaries: Temporaries) -> Words:
    if problem.block_table is None:
        return _NO_PAGING
    pages, page_size = problem.key.shape[:2]
    table = strided(temporaries.on_device(problem.block_table), 2)
    return (*table, *divisor(page_size or 1), pages)


def dropout(problem: Problem) -> Words:
    if problem.dropout is None:
        return _NO_DROPOUT
    return problem.dropout.seed_offset.data.ptr, problem.dropout.threshold


def tile_problem(problem: Problem, layout_words: Words, temporaries: Temporaries) -> Words:
    """The struct `Problem`."""
    dtype = ACCUMULATOR[problem.query.dtype]
    return (
        *layout_words,
        *(*matrix(problem.query), *matrix(problem.key), *matrix(problem.value)),
        *_window(problem, temporaries),
        *masks.summarised(problem, temporaries),
        *_paging(problem, temporaries),
        *dropout(problem),
        0 if problem.dropout is None else real(problem.dropout.gain, dtype),
        real(problem.scale, dtype),
        *hooks.arguments(problem, temporaries),
    )


def results(problem: Problem) -> Words:
    return (
        *matrix(problem.out),
        *(*rows_first(problem.state), *rows_first(problem.lse)),
        *floats(problem.sinks),
    )


def schedule(
    problem: Problem, temporaries: Temporaries, tiles: int, slabs: int, splits: int, rows_read: int
) -> tuple[int, Words]:
    """The number of blocks, and a `Schedule`. The tiles of a key head read `rows_read` rows."""
    key_heads = problem.sizes[0] * problem.key.shape[2]
    row_bytes = (problem.key.shape[3] + problem.value.shape[3]) * problem.key.itemsize
    fitting = limits(temporaries.device).l2_bytes // 2 // max(rows_read * row_bytes, 1)
    return key_heads * tiles * slabs * splits, (
        tiles,
        slabs,
        splits,
        max(1, min(fitting, key_heads)),
    )

"""Describes a lowered problem to the kernels, in the structs of `records.py`."""

import dataclasses

from framework.base.hooks import BadInputError
from framework.base.view import Slot, View
from framework.kernels.cuda.attention.shared import hooks, masks, records
from framework.kernels.cuda.attention.shared.records import (
    Layout,
    Matrix,
    Paging,
    Results,
    Schedule,
    Side,
    Window,
)
from framework.kernels.cuda.host.arguments import (
    Strided,
    divisor,
    dropout,
    floats,
    in_chunks,
    indices,
    strided,
)
from framework.kernels.cuda.host.runtime import limits
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.program import Builder

_OPEN = 2**62  # a window side that hides nothing
_MOST_OFFSET = 2**60
_MOST_GROUP_ROWS = 2**31 - 1024  # a key head's queries, and a tile more, are counted in 32 bits


def matrix(view: View | None) -> Matrix | None:
    if view is None or view.size == 0:
        return None
    return Matrix(array=strided(view), width=view.shape[3], in_chunks=in_chunks(view))


def rows_first(view: View | None, rank: int = 4) -> Strided | None:
    """A `[B, H, S, ...]` array as a `Strided<rank>` over `[B, S, H, ...]`."""
    if (array := strided(view)) is None:
        return None
    batch, head, row, *rest = array.strides
    return dataclasses.replace(array, strides=(batch, row, head, *rest, 0)[:rank])


def _side(program: Builder, rows: Rows | None, stored: int | Slot) -> Side:
    if rows is None:
        return Side(longest=stored, stored=stored)
    lengths, starts = indices(program, rows.lengths), indices(program, rows.starts)
    return Side(lengths=lengths, starts=starts, longest=rows.longest, stored=stored)


def _layout(program: Builder, problem: Problem) -> Layout:
    batch, query_length, _ = problem.sizes
    stored_keys, key_heads = problem.key.shape_words[1], problem.key.shape[2]
    group = problem.query.shape[2] // key_heads
    if query_length * group > _MOST_GROUP_ROWS:
        raise BadInputError(
            f"on a GPU, a key head serves at most {_MOST_GROUP_ROWS} queries of a sequence, "
            f"got {query_length} in each of {group} heads"
        )
    if problem.block_table is not None:
        stored_keys *= problem.block_table.shape[1]
    return Layout(
        queries=_side(program, problem.queries, problem.query.shape[1]),
        keys=_side(program, problem.keys, stored_keys),
        batch=batch,
        key_heads=key_heads,
        group=divisor(group),
    )


def _window(program: Builder, problem: Problem) -> Window:
    offsets, offset = None, problem.offset
    if isinstance(offset, View):
        offsets, offset = indices(program, offset), 0
    elif not isinstance(offset, Slot):  # whose value the lowering checks
        offset = max(-_MOST_OFFSET, min(int(offset or 0), _MOST_OFFSET))
    return Window(
        offsets=offsets,
        offset=offset,
        aligns_ends=problem.offset is None,
        left=_OPEN if problem.left is None else problem.left,
        right=_OPEN if problem.right is None else problem.right,
    )


def _paging(program: Builder, problem: Problem) -> Paging | None:
    if problem.block_table is None:
        return None
    pages, page_size = problem.key.shape[:2]
    table = strided(program.on_device(problem.block_table))
    return Paging(table=table, page_size=divisor(page_size or 1), pages=pages)


def tile_problem(program: Builder, problem: Problem) -> records.Problem:
    """Adds the steps that summarise the mask and the hook's tensors."""
    layout = _layout(program, problem)
    return records.Problem(
        layout=layout,
        query=matrix(problem.query),
        key=matrix(problem.key),
        value=matrix(problem.value),
        key_scales=strided(problem.key_scale),
        value_scales=strided(problem.value_scale),
        window=_window(program, problem),
        mask=masks.summarised(program, problem, layout.keys.longest),
        paging=_paging(program, problem),
        dropout=dropout(problem.dropout),
        dropout_gain=0 if problem.dropout is None else problem.dropout.gain,
        scale=problem.scale,
        hook=hooks.arguments(program, problem),
    )


def results(problem: Problem) -> Results:
    return Results(
        out=matrix(problem.out),
        state=rows_first(problem.state),
        lse=rows_first(problem.lse),
        sinks=floats(problem.sinks),
    )


def tiles_in_all(problem: Problem, tiles: int, listed: View | None) -> int:
    """Each sequence has `tiles` for each key head, unless they are listed."""
    return (problem.sizes[0] * tiles if listed is None else listed.size) * problem.key.shape[2]


def schedule(
    program: Builder,
    problem: Problem,
    tiles: int,
    slabs: int,
    splits: int,
    rows_read: int,
    listed: View | None = None,
) -> tuple[int, Schedule]:
    """Also gives the number of blocks. The tiles of a key head read `rows_read` rows."""
    key_heads = problem.sizes[0] * problem.key.shape[2]
    row_bytes = sum(x.shape[3] * x.itemsize for x in (problem.key, problem.value))
    fitting = limits(program.device).l2_bytes // 2 // max(rows_read * row_bytes, 1)
    section = max(1, min(fitting, key_heads))
    plan = Schedule(tiles=tiles, slabs=slabs, splits=splits, section=section, list=listed)
    return tiles_in_all(problem, tiles, listed) * slabs * splits, plan

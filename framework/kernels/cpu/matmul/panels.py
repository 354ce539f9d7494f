"""`out = a @ b`. Each task packs panels of `b`, one tile wide, and runs a band of `a` past them."""

from collections.abc import Callable

from framework.kernels.cpu.attention.long_sums import TERMS, add_to, carry
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.matmul.packing import (
    pack_features,
    pack_rows,
    put_row,
    transpose,
    words,
)
from framework.kernels.cpu.matmul.register_tiles import matmul
from framework.kernels.cpu.rowwise.records import (
    PANEL_DEPTH,
    PRODUCT_STRIP,
    ProductJob,
    ProductWork,
)
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import load, put_reals, reals_at
from framework.kernels.cpu.simd.pairs import pair_neighbours
from framework.kernels.cpu.simd.rows import list_evenly, row_of
from framework.kernels.cpu.simd.structs import cancelled, viewer

Axis = tuple[int, int]  # size, stride
Span = tuple[int, int]  # first, count
Piece = tuple[int, Axis, Axis]  # its address, the axis that is kept, and the one that is summed
Step = Callable[..., None]
NO_COLUMN = -1
as_work = viewer(ProductWork)


@native
def _pack(work: ProductWork, target: Reals, row: int, piece: Piece, depth_first: bool) -> None:
    """Up to a tile of the kept axis, as `[word][kept]` if `depth_first`, else `[kept][word]`."""
    start, kept, (depth, step) = piece
    along_depth = abs(step) < abs(kept[1])
    is_turned = along_depth == depth_first
    for first in range(0, depth, build.TILE * build.DEPTH):
        count, corner = min(build.TILE * build.DEPTH, depth - first), start + first * step
        place = target + words(first) * (row if depth_first else 1)
        near, near_row = (work.spare, build.TILE) if is_turned else (place, row)
        if along_depth:
            list_evenly(work.addresses, corner, kept[0], kept[1])
            pack_features(near, near_row, (work.addresses, kept[0], count, step), 1.0)
            rows, columns = kept[0], words(count)
        else:
            list_evenly(work.addresses, corner, count, step)
            pack_rows(near, near_row, (work.addresses, count, kept[0], kept[1]))
            rows, columns = words(count), kept[0]
        if is_turned:
            transpose(place, row, near, near_row, rows, columns)


@native
def pack_left(job: ProductJob, index: int, scratch: int) -> None:
    """A tile's worth of the rows of `words`."""
    a, first = job.a, index * build.TILE
    rows = min(build.TILE, a.shape[0] - first), a.strides[0]
    piece = row_of(a, first), rows, (a.shape[1], a.strides[1])
    _pack(as_work(scratch), reals_at(row_of(job.words, first)), job.words.shape[1], piece, False)


@inline
def _panel(job: ProductJob, first: int, reach: int, column: int) -> Piece:
    b = job.b
    columns = min(build.TILE, b.shape[1] - column), b.strides[1]
    depth = min(reach, b.shape[0] - first), b.strides[0]
    return row_of(b, first) + column * b.strides[1], columns, depth


@native
def _expect(work: ProductWork, piece: Piece) -> None:
    start, kept, depth = piece
    inner, outer = (depth, kept) if depth[1] == build.STORED_BYTES else (kept, depth)
    for first in range(0, outer[0], build.TILE):
        count = min(build.TILE, outer[0] - first)
        list_evenly(work.addresses, start + first * outer[1], count, outer[1])
        lookahead.expect(work.ahead, work.addresses, count, 0, inner[0] * build.STORED_BYTES)


@inline
def is_last_panel(job: ProductJob, depths: Span) -> bool:
    return depths[0] + depths[1] == job.a.shape[1]


@inline
def expect_out(job: ProductJob, work: ProductWork, rows: Span, columns: Span) -> None:
    """It leaves the addresses of the strip's pieces of `out` in `work.addresses`."""
    start = row_of(job.out, rows[0]) + columns[0] * build.STORED_BYTES
    list_evenly(work.addresses, start, rows[1], job.out.strides[0])
    lookahead.expect(work.ahead, work.addresses, rows[1], 0, columns[1] * build.STORED_BYTES)


@native
def multiply_strip(
    job: ProductJob, work: ProductWork, sums: Reals, rows: Span, columns: Span, depths: Span
) -> Reals:
    """Some rows times the packed panel. Gives where the first one's sums are."""
    if is_last_panel(job, depths):
        expect_out(job, work, rows, columns)
    # Products take rows in fours, so the matrix's last strip may start early.
    early = max(0, rows[0] + (rows[1] + 3 & -4) - job.words.shape[0])
    a = reals_at(row_of(job.words, rows[0] - early)) + words(depths[0])
    matmul(
        (sums, build.TILE),
        (a, job.words.strides[0] // build.REAL_BYTES, 1),
        (work.panel, build.TILE),
        rows[1],
        columns[1],
        words(depths[1]),
        1.0,
        depths[0] > 0,
        work.ahead,
    )
    return sums + early * build.TILE


@inline
def _put_sums(address: int, sums: Reals, size: int) -> None:
    if not build.PAIRED or size < build.TILE:
        put_row(address, sums, size, 1.0)
        return
    for at in range(0, build.TILE, 2 * build.LANES):  # one instruction rounds two vectors
        pairs = pair_neighbours(load(sums + at), load(sums + (at + build.LANES)))
        put_reals(address + at * build.STORED_BYTES, pairs, build.LANES)


@inline
def _strip(
    job: ProductJob, work: ProductWork, sums: Reals, rows: Span, columns: Span, depths: Span
) -> None:
    sums = multiply_strip(job, work, sums, rows, columns, depths)
    for n in range(rows[1] if is_last_panel(job, depths) else 0):
        _put_sums(work.addresses[n], sums + n * build.TILE, columns[1])


@inline
def _carry_sums(job: ProductJob, work: ProductWork, panels_done: int, is_last: bool) -> None:
    size = job.band * build.TILE
    if panels_done and panels_done % TERMS == 0:
        carry(work.sums + size, work.sums, size, panels_done == TERMS)
    if is_last and panels_done >= TERMS:
        add_to(work.sums, work.sums + size, size)


@inline
def as_packed(job: ProductJob, work: ProductWork, rows: Span, columns: Span, depths: Span) -> None:
    pass


def sweeper(panel_depth: int, prepare: Step, strip: Step) -> Step:
    """A function that takes a band of rows down one tile of columns.

    `prepare` gets each panel once it is packed, and then `strip` gets it with each strip of rows.
    Meanwhile the next panel is fetched, which at the end is that of the column `later`.
    """

    @native
    def sweep(job: ProductJob, work: ProductWork, band: Span, column: int, later: int) -> None:
        depth, reach, (top, height) = job.a.shape[1], panel_depth * build.DEPTH, band
        for first in range(0, depth, reach):
            if cancelled(job):
                return
            piece, is_last = _panel(job, first, reach, column), first + reach >= depth
            columns, depths = (column, piece[1][0]), (first, piece[2][0])
            _pack(work, work.panel, build.TILE, piece, True)
            prepare(job, work, band, columns, depths)
            lookahead.forget(work.ahead)
            if not is_last:
                _expect(work, _panel(job, first + reach, reach, column))
            elif later != NO_COLUMN:
                _expect(work, _panel(job, 0, reach, later))
            _carry_sums(job, work, first // reach, is_last)
            for row in range(0, height, PRODUCT_STRIP):
                sums = work.sums + (row if depth > reach else 0) * build.TILE
                rows = top + row, min(PRODUCT_STRIP, height - row)
                strip(job, work, sums, rows, columns, depths)

    return sweep


def task_of(sweep: Step) -> Step:
    @native
    def task(job: ProductJob, index: int, scratch: int) -> None:
        work, width, span = as_work(scratch), job.b.shape[1], job.panels * build.TILE
        band, group = divmod(index, ceil_div(width, span))
        # Threads mostly claim tasks in turn.
        next_band, next_group = divmod(index + job.threads, ceil_div(width, span))
        after = next_group * span if next_band * job.band < job.a.shape[0] else NO_COLUMN
        top, end = band * job.band, min(width, (group + 1) * span)
        work.matrix_bytes = 0
        for column in range(group * span, end, build.TILE):
            rows = top, min(job.band, job.a.shape[0] - top)
            sweep(
                job, work, rows, column, column + build.TILE if column + build.TILE < end else after
            )

    return task


task = task_of(sweeper(PANEL_DEPTH, as_packed, _strip))

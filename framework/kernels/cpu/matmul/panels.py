"""`out = a @ b`. Each task packs panels of `b`, one tile wide, and runs a band of `a` past them."""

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
from framework.kernels.cpu.simd.memory import reals_at
from framework.kernels.cpu.simd.rows import list_evenly, row_of
from framework.kernels.cpu.simd.structs import cancelled, viewer

Axis = tuple[int, int]  # size, stride
Span = tuple[int, int]  # first, count
Piece = tuple[int, Axis, Axis]  # its address, the axis that is kept, and the one that is summed
_as_work = viewer(ProductWork)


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
    _pack(_as_work(scratch), reals_at(row_of(job.words, first)), job.words.shape[1], piece, False)


@inline
def _panel(job: ProductJob, first: int, column: int) -> Piece:
    b = job.b
    columns = min(build.TILE, b.shape[1] - column), b.strides[1]
    depth = min(PANEL_DEPTH * build.DEPTH, b.shape[0] - first), b.strides[0]
    return row_of(b, first) + column * b.strides[1], columns, depth


@native
def _expect(work: ProductWork, piece: Piece) -> None:
    start, kept, depth = piece
    inner, outer = (depth, kept) if depth[1] == build.STORED_BYTES else (kept, depth)
    for first in range(0, outer[0], build.TILE):
        count = min(build.TILE, outer[0] - first)
        list_evenly(work.addresses, start + first * outer[1], count, outer[1])
        lookahead.expect(work.ahead, work.addresses, count, 0, inner[0] * build.STORED_BYTES)


@native
def _strip(
    job: ProductJob, work: ProductWork, sums: Reals, rows: Span, columns: Span, depths: Span
) -> None:
    """Some rows times the packed panel. After the last panel of a column, they go to `out`."""
    out, size = job.out, columns[1] * build.STORED_BYTES
    is_last = depths[0] + depths[1] == job.a.shape[1]
    if is_last:
        list_evenly(work.addresses, row_of(out, rows[0]), rows[1], out.strides[0])
        lookahead.expect(work.ahead, work.addresses, rows[1], columns[0] * build.STORED_BYTES, size)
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
    for n in range(rows[1] if is_last else 0):
        target = work.addresses[n] + columns[0] * build.STORED_BYTES
        put_row(target, sums + (early + n) * build.TILE, columns[1], 1.0)


@inline
def _carry_sums(job: ProductJob, work: ProductWork, panels_done: int, is_last: bool) -> None:
    size = job.band * build.TILE
    if panels_done and panels_done % TERMS == 0:
        carry(work.sums + size, work.sums, size, panels_done == TERMS)
    if is_last and panels_done >= TERMS:
        add_to(work.sums, work.sums + size, size)


@native
def task(job: ProductJob, index: int, scratch: int) -> None:
    work, (height, depth) = _as_work(scratch), (job.a.shape[0], job.a.shape[1])
    width, span, reach = job.b.shape[1], job.panels * build.TILE, PANEL_DEPTH * build.DEPTH
    band, group = divmod(index, ceil_div(width, span))
    top, bottom = band * job.band, min(height, (band + 1) * job.band)
    end = min(width, (group + 1) * span)
    work.matrix_bytes = 0
    for column in range(group * span, end, build.TILE):
        for first in range(0, depth, reach):
            if cancelled(job):
                return
            piece, is_last = _panel(job, first, column), first + reach >= depth
            _pack(work, work.panel, build.TILE, piece, True)
            lookahead.forget(work.ahead)
            if not is_last:
                _expect(work, _panel(job, first + reach, column))
            elif column + build.TILE < end:
                _expect(work, _panel(job, 0, column + build.TILE))
            _carry_sums(job, work, first // reach, is_last)
            for row in range(top, bottom, PRODUCT_STRIP):
                sums = work.sums + (row - top if depth > reach else 0) * build.TILE
                _strip(
                    job,
                    work,
                    sums,
                    (row, min(PRODUCT_STRIP, bottom - row)),
                    (column, piece[1][0]),
                    (first, piece[2][0]),
                )

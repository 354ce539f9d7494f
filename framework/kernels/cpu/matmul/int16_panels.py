"""`out = a @ b` on int16. In each panel, a row of `a` and a column of `b` have steps of their own.

A row's error follows from those steps. If it is too large for the results that the row gets in a
tile of columns, they are computed again from the reals.
"""

import math

from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.matmul import panels
from framework.kernels.cpu.matmul.packing import clear, put_row
from framework.kernels.cpu.matmul.panels import Span, is_last_panel
from framework.kernels.cpu.matmul.register_tiles import matmul
from framework.kernels.cpu.matmul.rounding import (
    ERROR_PER_STEPS,
    FINE,
    LEAST_STEP,
    measure,
    round_features,
    step_for,
    usable,
)
from framework.kernels.cpu.rowwise.records import (
    INT16_PANEL_DEPTH,
    PANEL_DEPTH,
    ProductJob,
    ProductWork,
)
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.int16 import counted, pair_across
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import load, locate, reals_at, store
from framework.kernels.cpu.simd.rows import row_of
from framework.kernels.cpu.simd.vectors import (
    absolute,
    fma,
    lane_maximum,
    lane_numbers,
    lane_sum,
    maximum,
    real,
    sqrt,
    where,
)

_LEAST_VARIANCE = 1e-32  # of anything but zeros, so that one which underflows passes no test
_DOUBTED = -1.0  # takes the place of a variance that is too large


@native
def pack_left(job: ProductJob, index: int, scratch: int) -> None:
    """A tile's worth of the rows of `rounded`, and of `words` if that is a copy."""
    rounded, first, depth = panels.as_work(scratch).rounded, index * build.TILE, job.a.shape[1]
    count, row = min(build.TILE, job.a.shape[0] - first), job.words.strides[0] // build.REAL_BYTES
    reals = reals_at(row_of(job.words, first))
    if job.words.data != job.a.data:
        panels.pack_left(job, index, scratch)
        for n in range(count):
            store(reals + (n * row + depth), 0.0)
    for start in range(0, depth, INT16_PANEL_DEPTH):
        panel = start // INT16_PANEL_DEPTH
        measure(rounded, (reals + start, row), count, min(INT16_PANEL_DEPTH, depth - start), FINE)
        words = reals_at(locate(job.rounded, panel, first, 0))
        round_features(words, job.rounded.shape[2], rounded)
        for n in range(0, count, build.LANES):
            store(_row_steps(job, start, first + n), load(rounded.steps + n))


@inline
def _row_steps(job: ProductJob, depth: int, row: int) -> Reals:
    return reals_at(row_of(job.steps, depth // INT16_PANEL_DEPTH)) + row


@inline
def _panel_words(work: ProductWork) -> Reals:
    """They follow the panel's reals, and the row of zeros that an odd depth needs."""
    return work.panel + (INT16_PANEL_DEPTH + 1) * build.TILE


@native
def _round_columns(work: ProductWork, columns: int, depth: int) -> None:
    row, words = build.TILE, _panel_words(work)
    clear(work.panel + depth * row, row)
    for column in range(0, columns, build.LANES):
        reals, peak, even, odd = work.panel + column, real(0), real(0), real(0)
        for at in range(0, depth * row, 2 * row):
            x, y = load(reals + at), load(reals + (at + row))
            peak = maximum(maximum(absolute(x), absolute(y)), peak)
            even, odd = fma(x, x, even), fma(y, y, odd)
        step = usable(step_for(peak, even + odd, depth, FINE), even + odd)
        store(work.column_steps + column, where(lane_numbers() < columns - column, step, 0))
        inverse = 1 / step
        for at in range(0, depth * row, 2 * row):
            x, y = counted(load(reals + at), inverse), counted(load(reals + (at + row)), inverse)
            store(words + ((at >> 1) + column), pair_across(x, y))


@native
def _round_panel(
    job: ProductJob, work: ProductWork, rows: Span, columns: Span, depths: Span
) -> None:
    """It also adds the panel's share to the variance of each row's error, over all its columns."""
    _round_columns(work, columns[1], depths[1])
    largest, squares = real(0), real(0)
    for column in range(0, columns[1], build.LANES):
        largest = maximum(load(work.column_steps + column), largest)
    largest = real(lane_maximum(largest))
    for column in range(0, columns[1], build.LANES):
        share = load(work.column_steps + column) / largest
        squares = fma(share, share, squares)
    per_step = largest * sqrt(real(lane_sum(squares))) * ERROR_PER_STEPS
    for row in range(0, rows[1], build.LANES):
        step = load(_row_steps(job, depths[0], rows[0] + row))
        floor = where((step > LEAST_STEP) & (largest > LEAST_STEP), real(_LEAST_VARIANCE), 0)
        earlier = where(depths[0] > 0, load(work.variances + row), floor)
        error = step * per_step
        store(work.variances + row, fma(error, error, maximum(floor, earlier)))


@inline
def _energy(sums: Reals, size: int) -> float:
    squares = real(0)
    for at in range(0, size, build.LANES):
        x = load(sums + at)
        if size - at < build.LANES:
            x = where(lane_numbers() < size - at, x, 0)
        squares = fma(x, x, squares)
    return lane_sum(squares)


@inline
def _strip(
    job: ProductJob, work: ProductWork, sums: Reals, rows: Span, columns: Span, depths: Span
) -> None:
    is_last, variances = is_last_panel(job, depths), work.variances + rows[0] % job.band
    if is_last:
        panels.expect_out(job, work, rows, columns)
    words = reals_at(locate(job.rounded, depths[0] // INT16_PANEL_DEPTH, rows[0], 0))
    matmul(
        (sums, build.TILE),
        (words, job.rounded.shape[2], 1),
        (_panel_words(work), build.TILE),
        rows[1],
        columns[1],
        (depths[1] + 1) >> 1,
        (_row_steps(job, depths[0], rows[0]), work.column_steps),
        depths[0] > 0,
        work.ahead,
    )
    for n in range(rows[1] if is_last else 0):
        allowed = job.error * job.error * _energy(sums + n * build.TILE, columns[1])
        if variances[n] <= allowed < math.inf:
            put_row(work.addresses[n], sums + n * build.TILE, columns[1], 1.0)
        else:
            variances[n] = _DOUBTED
            work.doubts += 1


@inline
def _redo_strip(
    job: ProductJob, work: ProductWork, sums: Reals, rows: Span, columns: Span, depths: Span
) -> None:
    variances, is_doubted = work.variances + rows[0] % job.band, False
    for n in range(rows[1]):
        is_doubted |= variances[n] == _DOUBTED
    if is_doubted:
        sums = panels.multiply_strip(job, work, sums, rows, columns, depths)
        for n in range(rows[1] if is_last_panel(job, depths) else 0):
            if variances[n] == _DOUBTED:
                put_row(work.addresses[n], sums + n * build.TILE, columns[1], 1.0)


_sweep_int16 = panels.sweeper(INT16_PANEL_DEPTH, _round_panel, _strip)
_sweep_reals = panels.sweeper(PANEL_DEPTH, panels.as_packed, _redo_strip)


@inline
def _sweep(job: ProductJob, work: ProductWork, band: Span, column: int, later: int) -> None:
    work.doubts = 0
    _sweep_int16(job, work, band, column, later)
    if work.doubts:
        _sweep_reals(job, work, band, column, panels.NO_COLUMN)


task = panels.task_of(_sweep)

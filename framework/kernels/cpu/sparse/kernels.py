"""Attention over a CSR pattern. Features lie along the lanes, and keys are read where they are."""

import math
from typing import Any

from framework.kernels.cpu.attention.long_sums import TERMS, add_to, carry, exact_sum
from framework.kernels.cpu.attention.records import KEY_SUM_TERMS
from framework.kernels.cpu.attention.softmax import shift_for
from framework.kernels.cpu.host.records import Array, Ints, Reals, Vec
from framework.kernels.cpu.matmul.packing import clear, put_row
from framework.kernels.cpu.rowwise.records import STRETCH, SparseJob, SparseWork
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.elementary import exp
from framework.kernels.cpu.simd.language import I8, I16, I32, I64, inline, native, primitive
from framework.kernels.cpu.simd.memory import (
    address_of,
    int32s_at,
    ints_at,
    load,
    locate,
    reals_at,
    store,
)
from framework.kernels.cpu.simd.rows import read_row, stage_row
from framework.kernels.cpu.simd.structs import cancelled, given, viewer
from framework.kernels.cpu.simd.vectors import (
    first_lane,
    fma,
    int64s,
    lane_maximum,
    lane_numbers,
    lane_sum,
    maximum,
    real,
    where,
)
from framework.kernels.cpu.sparse.products import add_weighted_rows, row_dots

Place = tuple[int, int, int]  # batch, head, row
_KEYS, _VALUES = range(2)
_CARRY_ENTRIES = TERMS * STRETCH
_as_work = viewer(SparseWork)


def _loader(kind: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        bits = builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)
        return bits if kind == I64 else builder.zext(bits, I64)

    return primitive(emit)


_load_8, _load_16, _load_32, _load_64 = map(_loader, (I8, I16, I32, I64))


@inline
def _unsigned(address: int, size: int) -> int:
    """Indices have been checked, so this reads every integer dtype."""
    if size == 4:
        return _load_32(address)
    if size == 8:
        return _load_64(address)
    return _load_8(address) if size == 1 else _load_16(address)


@inline
def _keeps(mask: Array, size: int, row: int, column: int) -> bool:
    """Whether an element has a bit set other than its sign."""
    if not given(mask):
        return True
    down = row * mask.strides[0] if mask.shape[0] > 1 else 0
    across = column * mask.strides[1] if mask.shape[1] > 1 else 0
    return _unsigned(mask.data + down + across, size) << (65 - 8 * size) != 0


@inline
def _open(job: SparseJob, scratch: int) -> SparseWork:
    work = _as_work(scratch)
    work.matrix_bytes = job.row * build.REAL_BYTES
    return work


@inline
def _band(job: SparseJob, tensor: Array, task: int) -> tuple[int, int, int, int]:
    """A task's batch entry and head of `tensor`, and the start and end of its rows."""
    heads, rows = tensor.shape[1], tensor.shape[2]
    bands = ceil_div(rows, job.band)
    first = task % bands * job.band
    return task // bands // heads, task // bands % heads, first, min(first + job.band, rows)


@inline
def _span(job: SparseJob, place: Place) -> tuple[int, int]:
    b, h, row = place
    start = _unsigned(locate(job.offsets, b, h, row), job.offset_bytes)
    return start, _unsigned(locate(job.offsets, b, h, row + 1), job.offset_bytes)


@inline
def _read(target: Reals, tensor: Array, place: Place) -> None:
    read_row(
        target, locate(tensor, place[0], place[1], place[2]), tensor.strides[3], tensor.shape[3]
    )


@inline
def _write(tensor: Array, place: Place, source: Reals, factor: float) -> None:
    put_row(locate(tensor, place[0], place[1], place[2]), source, tensor.shape[3], factor)


@native
def _list_visible(job: SparseJob, work: SparseWork, place: Place, first: int, end: int) -> int:
    """List the entries of a stretch that both masks keep, and count them."""
    b, h, row = place
    start, stride, count = locate(job.columns, b, h, 0), job.columns.strides[2], 0
    is_masked = given(job.key_mask) or given(job.pair_mask)
    end = min(first + STRETCH, end)
    while not is_masked and stride == job.column_bytes == 4 and first + build.LANES <= end:
        store(work.entries + count, lane_numbers() + first)
        store(work.columns + count, int64s(load(int32s_at(start + 4 * first))) & 0xFFFFFFFF)
        first, count = first + build.LANES, count + build.LANES
    for entry in range(first, end):
        column = _unsigned(start + entry * stride, job.column_bytes)
        work.entries[count], work.columns[count] = entry, column
        count += not is_masked or (
            _keeps(job.key_mask, job.key_mask_bytes, b, column)
            and _keeps(job.pair_mask, job.pair_mask_bytes, row, column)
        )
    return count


@inline
def _head(job: SparseJob, work: SparseWork, place: Place, side: int) -> tuple[Array, int, int]:
    """The keys or the values, where this head's start, and where their copy does."""
    tensor = job.key if side == _KEYS else job.value
    start = locate(tensor, place[0], place[1] // (job.query.shape[1] // tensor.shape[1]), 0)
    return (
        tensor,
        start,
        address_of(work.rest) + side * tensor.shape[2] * job.row * build.STORED_BYTES,
    )


@native
def _copy_head(job: SparseJob, work: SparseWork, place: Place) -> None:
    for side in range(2 * job.copies_head):
        tensor, start, copy = _head(job, work, place, side)
        for key in range(tensor.shape[2]):
            stage_row(
                copy + key * job.row * build.STORED_BYTES, start + key * tensor.strides[2], tensor
            )


@native
def _find_rows(job: SparseJob, work: SparseWork, side: int, place: Place, count: int) -> None:
    """Address the listed keys or values, which are copied unless they are whole vectors."""
    tensor, start, copy = _head(job, work, place, side)
    addresses, row_stride = work.addresses, tensor.strides[2]
    if job.copies_head:
        start, row_stride = copy, job.row * build.STORED_BYTES
    for n in range(0, count, build.LANES):
        store(addresses + n, load(work.columns + n) * row_stride + start)
    if not job.copies_head and (
        tensor.strides[3] != build.STORED_BYTES or tensor.shape[3] % build.LANES
    ):
        for n in range(count):
            stage_row(address_of(work.rest + n * job.row), addresses[n], tensor)
            addresses[n] = address_of(work.rest + n * job.row)
    for n in range(count, (count + build.LANES - 1) & -build.LANES):
        addresses[n] = addresses[0]


@native
def _dots(
    work: SparseWork, target: Reals, row: Reals, size: int, count: int, factor: float
) -> None:
    """`factor` times the product of `row` with each row that was last found."""
    for first in range(0, count, build.LANES):
        store(target + first, row_dots(row, work.addresses + first, size) * factor)


@inline
def _add_rows(work: SparseWork, weights: Reals, size: int, count: int) -> None:
    add_weighted_rows(work.sums, weights, work.addresses, count, size)


@inline
def _scores_at(work: SparseWork, at: int, count: int) -> Vec:
    return where(lane_numbers() < count - at, load(work.scores + at), -math.inf)


@inline
def _relative(score: Vec, top: Vec) -> Vec:
    """A weight before its division by the total."""
    return exp(score - shift_for(top))


@inline
def _scale(row: Reals, size: int, factor: Vec) -> None:
    for at in range(0, size, build.LANES):
        store(row + at, load(row + at) * factor)


@inline
def _carries(work: SparseWork, done: int, size: int) -> bool:
    """Carry a row's sums, if that is due after the stretch that follows `done` entries."""
    is_due = (done + STRETCH) % _CARRY_ENTRIES == 0
    if is_due:
        carry(work.carried, work.sums, size, done < _CARRY_ENTRIES)
    return is_due


@inline
def _settle(work: SparseWork, entries: int, size: int) -> None:
    if entries > _CARRY_ENTRIES - STRETCH:
        add_to(work.sums, work.carried, size)


@inline
def _score(job: SparseJob, work: SparseWork, target: Reals, place: Place, count: int) -> None:
    _find_rows(job, work, _KEYS, place, count)
    _dots(work, target, work.query, job.key.shape[3], count, job.scale)


@native
def _score_ahead(job: SparseJob, work: SparseWork, place: Place, end_row: int) -> int:
    """Find the scores of as many rows as there is room for. Gives the row after those.

    The keys and then the values may fit a cache that could not hold both.
    """
    b, h, first_row = place
    base = _span(job, place)[0]
    work.early_scores = work.rest + (2 * job.key.shape[2] * job.row - base)
    for row in range(first_row, end_row):
        start, end = _span(job, (b, h, row))
        if end - base > job.early_entries:
            return row
        _read(work.query, job.query, (b, h, row))
        for first in range(start, end, STRETCH):
            count = _list_visible(job, work, (b, h, row), first, end)
            _score(job, work, work.early_scores + first, (b, h, row), count)
    return end_row


@native
def _attend(job: SparseJob, work: SparseWork, place: Place, is_scored: bool) -> None:
    value_size = job.value.shape[3]
    if not is_scored:
        _read(work.query, job.query, place)
    clear(work.sums, value_size)
    top, totals, carried_totals = real(-math.inf), real(0), real(0)
    start, end = _span(job, place)
    for first in range(start, end, STRETCH):
        count = _list_visible(job, work, place, first, end)
        if is_scored:
            for at in range(0, count, build.LANES):
                store(work.scores + at, load(work.early_scores + (first + at)))
        else:
            _score(job, work, work.scores, place, count)
        earlier = top
        for at in range(0, count, build.LANES):
            top = maximum(_scores_at(work, at, count), top)
        top = real(lane_maximum(top))
        if first > start:
            decay = _relative(earlier, top)
            totals, carried_totals = totals * decay, carried_totals * decay
            _scale(work.sums, value_size, decay)
            if first - start >= _CARRY_ENTRIES:
                _scale(work.carried, value_size, decay)
        for at in range(0, count, build.LANES):
            weights = _relative(_scores_at(work, at, count), top)
            store(work.scores + at, weights)
            totals += weights
        _find_rows(job, work, _VALUES, place, count)
        _add_rows(work, work.scores, value_size, count)
        if _carries(work, first - start, value_size):
            carried_totals, totals = exact_sum(carried_totals, totals)
    _settle(work, end - start, value_size)
    total = lane_sum(carried_totals + totals)
    _write(job.out, place, work.sums, 1.0 / total if total != 0 else 0.0)
    if given(job.state):
        state = reals_at(locate(job.state, place[0], place[1], place[2]))
        state[0], state[1] = first_lane(top), total


@native
def forward(job: SparseJob, task: int, scratch: int) -> None:
    work = _open(job, scratch)
    b, h, first, end = _band(job, job.query, task)
    _copy_head(job, work, (b, h, 0))
    scored = first
    for row in range(first, end):
        if job.early_entries and row >= scored:
            scored = _score_ahead(job, work, (b, h, row), end)
        _attend(job, work, (b, h, row), row < scored)


@native
def _differentiate(job: SparseJob, work: SparseWork, place: Place) -> None:
    """One query's gradient, and the factors that its entries contribute to the keys' gradients."""
    size, value_size = job.key.shape[3], job.value.shape[3]
    state = reals_at(locate(job.state, place[0], place[1], place[2]))
    top, inverse_total = real(state[0]), 1.0 / state[1] if state[1] != 0 else 0.0
    factors = reals_at(locate(job.factors, place[0], place[1], 0))
    _read(work.query, job.query, place)
    _read(work.out_grad, job.out_grad, place)
    _read(work.sums, job.out, place)
    delta = real(0)
    for at in range(0, value_size, build.LANES):
        delta = fma(load(work.out_grad + at), load(work.sums + at), delta)
    delta = real(lane_sum(delta))
    clear(work.sums, size)
    start, end = _span(job, place)
    for first in range(start, end, STRETCH):
        count = _list_visible(job, work, place, first, end)
        _find_rows(job, work, _VALUES, place, count)
        _dots(work, work.products, work.out_grad, value_size, count, 1.0)
        _score(job, work, work.scores, place, count)
        for at in range(0, count, build.LANES):
            weights = _relative(_scores_at(work, at, count), top) * inverse_total
            store(work.scores + at, weights)
            store(work.products + at, weights * (load(work.products + at) - delta))
        _add_rows(work, work.products, size, count)
        _carries(work, first - start, size)
        for n in range(count):
            pair = factors + 2 * work.entries[n]
            pair[0], pair[1] = work.scores[n], work.products[n]
    _settle(work, end - start, size)
    _write(job.query_grad, place, work.sums, job.scale)


@native
def query_grad(job: SparseJob, task: int, scratch: int) -> None:
    work = _open(job, scratch)
    b, h, first, end = _band(job, job.query, task)
    _copy_head(job, work, (b, h, 0))
    for row in range(first, end):
        _differentiate(job, work, (b, h, row))


@inline
def _add_multiple(target: Reals, factor: float, source: Reals, size: int) -> None:
    for at in range(0, size, build.LANES):
        store(target + at, fma(load(source + at), factor, load(target + at)))


@inline
def _beyond_sums(job: SparseJob, work: SparseWork) -> tuple[int, Ints]:
    """From a key's sums to where they are carried, and each key's count of additions."""
    distance = 2 * job.band * job.row
    return distance, ints_at(address_of(work.rest + 2 * distance))


@native
def _scatter(job: SparseJob, work: SparseWork, place: Place, first_key: int, keys: int) -> None:
    """Add one query's share to the gradients of the keys in a band."""
    start, end = _span(job, place)
    columns, stride = locate(job.columns, place[0], place[1], 0), job.columns.strides[2]
    factors = reals_at(locate(job.factors, place[0], place[1], 0))
    _read(work.query, job.query, place)
    _read(work.out_grad, job.out_grad, place)
    distance, additions = _beyond_sums(job, work)
    for first in range(start, end, STRETCH):
        count = 0
        for entry in range(first, min(first + STRETCH, end)):
            key = _unsigned(columns + entry * stride, job.column_bytes) - first_key
            work.entries[count], work.columns[count] = entry, key
            count += (key >= 0) & (key < keys) & (factors[2 * entry] != 0)
        for n in range(count):
            pair, sums = factors + 2 * work.entries[n], work.rest + 2 * work.columns[n] * job.row
            _add_multiple(sums, pair[1], work.query, job.key.shape[3])
            _add_multiple(sums + job.row, pair[0], work.out_grad, job.value.shape[3])
            terms = additions[work.columns[n]] = additions[work.columns[n]] + 1
            if terms % KEY_SUM_TERMS == 0:
                carry(sums + distance, sums, 2 * job.row, terms == KEY_SUM_TERMS)


@native
def key_grad(job: SparseJob, task: int, scratch: int) -> None:
    """A task owns a band of keys. Each key sums its queries in order, however the bands are cut."""
    work, group = _open(job, scratch), job.query.shape[1] // job.key.shape[1]
    b, key_head, first, end = _band(job, job.key, task)
    clear(work.rest, 2 * (end - first) * job.row)
    distance, additions = _beyond_sums(job, work)
    for key in range(end - first):
        additions[key] = 0
    for h in range(key_head * group, (key_head + 1) * group):
        for row in range(job.query.shape[2]):
            if cancelled(job):
                return
            _scatter(job, work, (b, h, row), first, end - first)
    for key in range(first, end):
        sums = work.rest + 2 * (key - first) * job.row
        if additions[key - first] >= KEY_SUM_TERMS:
            add_to(sums, sums + distance, 2 * job.row)
        _write(job.key_grad, (b, key_head, key), sums, job.scale)
        _write(job.value_grad, (b, key_head, key), sums + job.row, 1.0)

"""Adds a bias to each token's heads, turns them, and stores them. The indices have been checked."""

from framework.kernels.cpu.attention.addressing import entry
from framework.kernels.cpu.host.records import Array, Ints, Reals
from framework.kernels.cpu.rowwise.rotation_records import (
    AnglesJob,
    PartJob,
    RotationJob,
    RotationWork,
)
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.elementary import cos_and_sin
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import fetch_kind, gather, load, locate, store
from framework.kernels.cpu.simd.rows import get, open_row, write
from framework.kernels.cpu.simd.structs import given, viewer
from framework.kernels.cpu.simd.vectors import fma, real, where

_as_work = viewer(RotationWork)


@inline
def _sequence_of(starts: Array, row: int) -> int:
    """The last one that starts at or before a packed row."""
    low, high = 0, starts.shape[0]
    while high - low > 1:
        middle = (low + high) // 2
        if entry(starts, middle, 0) <= row:
            low = middle
        else:
            high = middle
    return low


@native
def _read_table(
    target: Reals,
    table: Array,
    columns: Ints,
    angles: AnglesJob,
    work: RotationWork,
    b: int,
    row: int,
) -> None:
    start, stride, size = locate(table, b, row, 0), table.strides[2], table.shape[2]
    for at in range(0, size, build.LANES):
        x = fetch_kind(angles.table_kind, start + at * stride, stride, size - at)
        store(work.staged + at, x)
    for at in range(0, angles.width, build.LANES):
        store(target + at, gather(work.staged, load(columns + at)))


@inline
def _find_angles(angles: AnglesJob, work: RotationWork, b: int, row: int) -> None:
    if given(angles.cos) and row < angles.cos.shape[1]:
        _read_table(work.cos, angles.cos, angles.cos_columns, angles, work, b, row)
        _read_table(work.sin, angles.sin, angles.sin_columns, angles, work, b, row)
    else:
        for at in range(0, angles.width, build.LANES):
            cos, sin = cos_and_sin(load(angles.frequencies + at) * float(row))
            store(work.cos + at, cos)
            store(work.sin + at, sin)
    for at in range(0, angles.width, build.LANES):
        sign = real(load(angles.signs + at))
        store(work.signs + at, sign)
        store(work.sin + at, load(work.sin + at) * sign * angles.sine_sign)


@inline
def _stage(part: PartJob, heads: Reals, pitch: int, b: int, s: int) -> None:
    source, bias, size = part.source, part.bias, part.source.shape[3]
    for head in range(source.shape[2]):
        row = open_row(locate(source, b, s, head), source.strides[3], size)
        for at in range(0, size, build.LANES):
            x = get(row, at)
            if given(bias):
                start = bias.data + head * bias.strides[0] + at * bias.strides[1]
                x += fetch_kind(part.bias_kind, start, bias.strides[1], size - at)
            store(heads + head * pitch + at, x)


@inline
def _place(job: RotationJob, cache: Array, sequence: int, position: int) -> tuple[int, int]:
    """A position's page, and its slot there."""
    slot, table = position + job.first_slot, job.block_table
    if not given(table):
        return sequence, slot
    number, slot = divmod(slot, cache.shape[1])
    return entry(table, sequence * table.shape[1] + number, 0), slot


@native
def _move(
    job: RotationJob,
    part: PartJob,
    work: RotationWork,
    b: int,
    s: int,
    sequence: int,
    position: int,
) -> None:
    # All heads are staged before any is turned: a partner that had only just been stored would
    # straddle two stores, and stall its load.
    heads, pitch = work.heads, work.matrix_bytes // build.REAL_BYTES
    _stage(part, heads, pitch, b, s)
    target, size, width, distance = part.target, part.source.shape[3], 0, 0
    if part.is_cache:
        b, s = _place(job, target, sequence, position)
    if part.turns:
        width, distance = job.angles.width, job.angles.distance
    cos, sin, signs = work.cos, work.sin, work.signs
    for head in range(part.source.shape[2]):
        row = open_row(locate(target, b, s, head), build.STORED_BYTES, size)
        for at in range(0, size, build.LANES):
            here = head * pitch + at
            x = load(heads + here)
            if at < width:
                sign = load(signs + at)
                ahead, behind = load(heads + (here + distance)), load(heads + (here - distance))
                turned = fma(where(sign < 0, ahead, behind), load(sin + at), x * load(cos + at))
                x = where(sign == 0, x, turned)
            write(row, at, x)


@native
def rotate(job: RotationJob, task: int, scratch: int) -> None:
    work, angles = _as_work(scratch), job.angles
    work.matrix_bytes = job.row_bytes
    batch, length = job.first.source.shape[0], job.first.source.shape[1]
    for token in range(task * job.band, min((task + 1) * job.band, batch * length)):
        b, s = divmod(token, length)
        sequence = _sequence_of(job.starts, s) if given(job.starts) else b
        number, past = s - entry(job.starts, sequence, 0), entry(job.pasts, sequence, job.past)
        if past < 0 or number < 0 or number >= entry(job.lengths, sequence, length):
            continue
        position = past + number
        if given(angles):
            row = number if angles.from_zero else position
            if given(angles.ids):
                row = entry(angles.ids, b % angles.ids.shape[0] * length + s, 0)
            _find_angles(angles, work, sequence, row)
        _move(job, job.first, work, b, s, sequence, position)
        if given(job.second):
            _move(job, job.second, work, b, s, sequence, position)
        if given(job.third):
            _move(job, job.third, work, b, s, sequence, position)

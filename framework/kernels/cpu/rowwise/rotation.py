"""Adds a bias to each token's heads, turns them, and stores them. The indices have been checked."""

from framework.kernels.cpu.attention.addressing import entry
from framework.kernels.cpu.host.records import FLOAT8, Array, Ints, Reals, Vec
from framework.kernels.cpu.rowwise.rotation_records import (
    AnglesJob,
    PartJob,
    RotationJob,
    RotationWork,
    RoundingJob,
)
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.elementary import cos_and_sin
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import (
    fetch_int32s,
    fetch_kind,
    gather,
    load,
    locate,
    put,
    store,
)
from framework.kernels.cpu.simd.quantise import put_cached
from framework.kernels.cpu.simd.rows import open_row, read_row, row_of, write
from framework.kernels.cpu.simd.structs import given, viewer
from framework.kernels.cpu.simd.vectors import (
    absolute,
    copysign,
    floor,
    fma,
    maximum,
    minimum,
    real,
    where,
)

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


@native
def _read_integers(target: Reals, address: int, stride: int, size: int) -> None:
    for at in range(0, size, build.LANES):
        store(target + at, fetch_int32s(address + at * stride, stride, size - at))


@native
def _combine(row: Reals, size: int, values: Array, kind: int, start: int, adds: bool) -> None:
    """Add a row of `values` to a head, or multiply by it. One column stands for all."""
    last = values.ndim - 1
    stride = values.strides[last] if values.shape[last] > 1 else 0
    for at in range(0, size, build.LANES):
        x, y = load(row + at), fetch_kind(kind, start + at * stride, stride, size - at)
        store(row + at, x + y if adds else x * y)


@inline
def _stage(part: PartJob, row: Reals, b: int, s: int, head: int) -> None:
    source, size = part.source, part.source.shape[3]
    if part.reads_integers:
        _read_integers(row, locate(source, b, s, head), source.strides[3], size)
    else:
        read_row(row, locate(source, b, s, head), source.strides[3], size)
    if given(part.scale):
        _combine(row, size, part.scale, part.scale_kind, row_of(part.scale, head), False)
    if given(part.bias):
        _combine(row, size, part.bias, part.bias_kind, row_of(part.bias, head), True)


@inline
def _put_bytes(rounding: RoundingJob, address: int, x: Vec, count: int) -> None:
    x = minimum(rounding.high, maximum(rounding.low, x))
    if rounding.ties_away and rounding.kind != FLOAT8:
        x = where(absolute(x) - floor(absolute(x)) == 0.5, x + copysign(0.5, x), x)
    put_cached(rounding.kind, address, x, count)


@native
def _finish(part: PartJob, row: Reals, address: int, sequence: int, head: int) -> None:
    size = part.source.shape[3]
    if given(part.gain):
        _combine(row, size, part.gain, part.gain_kind, locate(part.gain, sequence, head, 0), False)
    for at in range(0, size, build.LANES):
        x = load(row + at) * part.factor
        if given(part.rounding):
            _put_bytes(part.rounding, address + at, x, size - at)
        else:
            put(address + at * build.STORED_BYTES, x, size - at)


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
    for head in range(part.source.shape[2]):
        _stage(part, heads + head * pitch, b, s, head)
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
            if part.is_finished:
                store(work.staged + at, x)
            else:
                write(row, at, x)
        if part.is_finished:
            _finish(part, work.staged, row[0], sequence, head)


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

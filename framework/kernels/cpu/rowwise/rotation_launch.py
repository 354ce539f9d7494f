"""A `Rotation` on the CPU."""

from typing import Any

import numpy as np

from framework.base.dtypes import ACCUMULATOR, INT64
from framework.base.numbers import ceil_div, round_up
from framework.base.view import View
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.host.records import KINDS, cache_kind, size_of
from framework.kernels.cpu.rowwise.records import MOST_LANES
from framework.kernels.cpu.rowwise.rotation_records import (
    AnglesJob,
    PartJob,
    RotationJob,
    RotationWork,
    RoundingJob,
)
from framework.kernels.lowering.rotation import Angles, Part, Rotation, Rounding
from framework.kernels.math import rotation as array_code
from framework.kernels.program import Builder

_ELEMENT_COST = 20  # operations that take as long as moving one element
_TASK_ELEMENTS = 16384


def _indices(program: Builder, view: Any) -> View | None:
    return program.dense(view, INT64) if isinstance(view, View) else None


def _angles_job(program: Builder, angles: Angles) -> AnglesJob:
    def by_channel(values: np.ndarray) -> Any:
        return program.record(np.pad(values, (0, -len(values) % MOST_LANES)).tolist())

    sign, partner, column, frequency = angles.channels(np)
    columns = by_channel(column)
    return AnglesJob(
        width=angles.width,
        distance=angles.distance,
        cos=angles.cos,
        sin=angles.sin,
        table_kind=_kind(angles.cos),
        ids=_indices(program, angles.ids),
        from_zero=angles.from_zero,
        signs=by_channel(sign),
        cos_columns=columns,
        sin_columns=by_channel(column[partner]) if angles.transposed else columns,
        frequencies=None if angles.base is None else by_channel(frequency),
        sine_sign=-1.0 if angles.transposed else 1.0,
    )


def _kind(view: View | None) -> int:
    return 0 if view is None else KINDS[view.dtype]


def _part_job(part: Part, has_angles: bool, rounding: Rounding | None) -> PartJob:
    to_bytes: Any = None
    if rounding is not None and part.target.itemsize == 1:
        to_bytes = RoundingJob(*rounding, kind=cache_kind(part.target.dtype))
    return PartJob(
        source=part.source,
        target=part.target,
        scale=part.scale,
        bias=part.bias,
        gain=part.gain,
        scale_kind=_kind(part.scale),
        bias_kind=_kind(part.bias),
        gain_kind=_kind(part.gain),
        factor=part.factor,
        reads_integers=part.source.dtype.kind == "i",
        is_finished=to_bytes is not None or part.gain is not None or part.factor != 1,
        rounding=to_bytes,
        turns=part.turns and has_angles,
        is_cache=part.is_cache,
    )


def rotate(program: Builder, rotation: Rotation) -> None:
    if not (parts := rotation.busy_parts):
        return
    if any(part.target.strides[3] != part.target.itemsize for part in parts):
        array_code.rotate(program, rotation)  # `put` needs dense rows
        return
    angles, rows, source = rotation.angles, rotation.rows, parts[0].source
    turning = _angles_job(program, angles) if angles is not None and angles.width else None
    tokens, elements = source.shape[0] * source.shape[1], sum(part.source.size for part in parts)
    heads, size = (max(part.source.shape[axis] for part in parts) for axis in (2, 3))
    job = RotationJob(
        angles=turning,  # type: ignore[arg-type]
        pasts=_indices(program, rotation.past),
        past=0 if isinstance(rotation.past, View) else rotation.past,  # type: ignore[arg-type]
        lengths=_indices(program, rows and rows.lengths),
        starts=_indices(program, rows and rows.starts),
        block_table=_indices(program, rotation.block_table),
        first_slot=rotation.first_slot,
        band=ceil_div(_TASK_ELEMENTS * tokens, elements),
        row_bytes=round_up(size, MOST_LANES) * ACCUMULATOR[rotation.dtype].itemsize,
        **{
            name: _part_job(part, turning is not None, rotation.rounding)
            for name, part in zip(("first", "second", "third"), parts, strict=False)
        },
    )
    tasks, work = ceil_div(tokens, job.band), elements * _ELEMENT_COST
    scratch_bytes = size_of(RotationWork, job.row_bytes) + heads * job.row_bytes
    path = "rowwise.rotation:rotate"
    launch_kernel(program, path, Build(rotation.dtype), job, tasks, work, scratch_bytes)


def backward(program: Builder, rotation: Rotation, grads: Rotation) -> None:
    rotate(program, grads.pulled_back)

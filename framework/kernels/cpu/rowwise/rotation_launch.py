"""A `Rotation` on the CPU."""

from typing import Any

import numpy as np

from framework.base.dtypes import ACCUMULATOR, INT64
from framework.base.numbers import ceil_div, round_up
from framework.base.view import View
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.host.records import KINDS, size_of
from framework.kernels.cpu.rowwise.records import MOST_LANES
from framework.kernels.cpu.rowwise.rotation_records import (
    AnglesJob,
    PartJob,
    RotationJob,
    RotationWork,
)
from framework.kernels.lowering.rotation import Angles, Part, Rotation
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
        table_kind=0 if angles.cos is None else KINDS[angles.cos.dtype],
        ids=_indices(program, angles.ids),
        from_zero=angles.from_zero,
        signs=by_channel(sign),
        cos_columns=columns,
        sin_columns=by_channel(column[partner]) if angles.transposed else columns,
        frequencies=None if angles.base is None else by_channel(frequency),
        sine_sign=-1.0 if angles.transposed else 1.0,
    )


def _part_job(part: Part, has_angles: bool) -> PartJob:
    return PartJob(
        source=part.source,
        target=part.target,
        bias=part.bias,
        bias_kind=0 if part.bias is None else KINDS[part.bias.dtype],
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
        row_bytes=round_up(size, MOST_LANES) * ACCUMULATOR[source.dtype].itemsize,
        **{
            name: _part_job(part, turning is not None)
            for name, part in zip(("first", "second", "third"), parts, strict=False)
        },
    )
    tasks, work = ceil_div(tokens, job.band), elements * _ELEMENT_COST
    scratch_bytes = size_of(RotationWork, job.row_bytes) + heads * job.row_bytes
    path = "rowwise.rotation:rotate"
    launch_kernel(program, path, Build(source.dtype), job, tasks, work, scratch_bytes)

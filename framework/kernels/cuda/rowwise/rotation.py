"""A `Rotation` on the GPU."""

from collections.abc import Sequence
from typing import Annotated

from framework.base.dtypes import BYTE, is_float8
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cuda.host.arguments import (
    Floats,
    Floats2,
    Indices1,
    Indices2,
    Strided4,
    floats,
    indices,
    strided,
)
from framework.kernels.cuda.host.launch import launch_warps
from framework.kernels.cuda.host.runtime import typed_unit
from framework.kernels.cuda.host.structs import I64, Bool, Int, Real, Struct
from framework.kernels.lowering.rotation import TURN, TURN_REST, Angles, Part, Rotation, Rounding
from framework.kernels.program import Builder

_HEADS_PER_WARP = 4  # kHeadsPerWarp
Floats3 = Annotated[Floats | None, "Floats<3>"]
Double = Annotated[float, "double"]


class RotationRounding(Struct):
    low: Real
    high: Real
    offset: Int
    ties_away: Bool
    is_float8: Bool


class RotationPart(Struct):
    source: Strided4
    target: Strided4
    scale: Floats2
    bias: Floats2
    gain: Floats3
    factor: Real
    rounding: RotationRounding | None
    pages: I64  # the target's first two sizes
    slots: I64
    heads: Int
    size: Int
    turns: Bool
    is_cache: Bool
    reads_integers: Bool
    writes_bytes: Bool


class RotationAngles(Struct):
    cos: Floats3
    sin: Floats3
    ids: Indices2
    rows: I64
    base: Double
    turn: Double
    turn_rest: Double
    width: Int
    distance: Int
    by_pair: Bool  # whether the tables have a column for each pair, rather than for each channel
    from_zero: Bool
    transposed: Bool


class RotationParams(Struct):
    parts: Annotated[Sequence[RotationPart | None], "RotationPart[3]"]
    angles: RotationAngles | None
    pasts: Indices1
    past: I64  # for every sequence, if there is no such array
    lengths: Indices1
    starts: Indices1
    sequences: I64
    block_table: Indices2
    pages_per_sequence: I64
    first_slot: I64
    tokens: I64
    length: I64
    warps_per_token: Int


def _rounding(rounding: Rounding, target: View) -> RotationRounding:
    return RotationRounding(
        **rounding._asdict(), offset=128 * (target.dtype == BYTE), is_float8=is_float8(target.dtype)
    )


def _part(part: Part, rounding: Rounding | None) -> RotationPart:
    return RotationPart(
        source=strided(part.source),
        target=strided(part.target),
        scale=floats(part.scale),
        bias=floats(part.bias),
        gain=floats(part.gain),
        factor=part.factor,
        rounding=rounding and _rounding(rounding, part.target),
        pages=part.target.shape[0],
        slots=part.target.shape[1],
        heads=part.source.shape[2],
        size=part.source.shape[3],
        turns=part.turns,
        is_cache=part.is_cache,
        reads_integers=part.source.dtype.kind == "i",
        writes_bytes=part.target.itemsize == 1,
    )


def _angles(program: Builder, angles: Angles) -> RotationAngles:
    return RotationAngles(
        cos=floats(angles.cos),
        sin=floats(angles.sin),
        ids=indices(program, angles.ids),
        rows=0 if angles.cos is None else angles.cos.shape_words[1],
        base=angles.base or 0.0,
        turn=TURN,
        turn_rest=TURN_REST,
        width=angles.width,
        distance=angles.distance,
        by_pair=angles.cos is not None and angles.cos.shape[-1] != angles.width,
        from_zero=angles.from_zero,
        transposed=angles.transposed,
    )


def rotate(program: Builder, rotation: Rotation) -> None:
    if not (parts := rotation.busy_parts):
        return
    rows, past, table = rotation.rows, rotation.past, rotation.block_table
    batch, length = parts[0].source.shape[:2]
    warps = sum(ceil_div(part.source.shape[2], _HEADS_PER_WARP) for part in parts)
    arguments = RotationParams(
        parts=[*(_part(part, rotation.rounding) for part in parts), None, None][:3],
        angles=rotation.angles and _angles(program, rotation.angles),
        pasts=indices(program, past) if isinstance(past, View) else None,
        past=0 if isinstance(past, View) else past,
        lengths=indices(program, rows and rows.lengths),
        starts=indices(program, rows and rows.starts),
        sequences=batch if rows is None else rows.lengths.size,
        block_table=indices(program, table),
        pages_per_sequence=0 if table is None else table.shape[1],
        first_slot=rotation.first_slot,
        tokens=batch * length,
        length=length,
        warps_per_token=warps,
    )
    unit = typed_unit("rotation.cu", rotation.dtype)
    launch_warps(program, unit, "rotate_heads", batch * length * warps, arguments)


def backward(program: Builder, rotation: Rotation, grads: Rotation) -> None:
    rotate(program, grads.pulled_back)

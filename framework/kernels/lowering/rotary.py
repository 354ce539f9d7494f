"""`fused_rotary_position_embedding` as a `Rotation`. The same function lays out its gradients."""

import numpy as np

from framework.base.hooks import BadInputError
from framework.base.view import View
from framework.infermeta.checks import MAX_LENGTH
from framework.kernels.lowering.indices import check_range, on_host, refuse_outside
from framework.kernels.lowering.rotation import Angles, Part, Rotation
from framework.kernels.program import Builder


def _refuse_missing_rows(ids: np.ndarray | None, length: int, rows: int) -> None:
    if ids is not None:
        refuse_outside(ids, "position_ids", 0, rows - 1, "the rows of sin and cos")
    elif rows < length:
        raise BadInputError(f"sin and cos must have a row for each of {length} tokens, got {rows}")


def embedding(
    program: Builder,
    q: View,
    k: View | None,
    v: View | None,
    sin: View | None,
    cos: View | None,
    position_ids: View | None,
    use_neox_rotary_style: bool,
    time_major: bool,
    rotary_emb_base: float,
    *outputs: View | None,
) -> Rotation:
    parts = tuple(
        Part(source.swapaxes(0, time_major), target.swapaxes(0, time_major))
        for source, target in zip((q, k, v), outputs, strict=True)
        if source is not None and target is not None
    )
    width, length = (sin or q).shape[-1], parts[0].source.shape[1]
    angles = Angles(width, 1 if use_neox_rotary_style else width // 2, ids=position_ids)
    if sin is None or cos is None:
        check_range(program, "position_ids", position_ids, 0, 2 * MAX_LENGTH)
        return Rotation(parts, angles._replace(base=rotary_emb_base))
    cos, sin = (x[None] if x.ndim == 2 else x.squeeze(2) for x in (cos, sin))
    if on_host(position_ids):
        most = length - 1 if position_ids is None else position_ids.memory.ceiling
        if sin.growing or most is None or most >= sin.shape[1]:
            program.check(_refuse_missing_rows, position_ids, length, sin.shape_words[1])
    return Rotation(parts, angles._replace(cos=cos, sin=sin))

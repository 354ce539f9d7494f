"""Infermeta for `fused_rotary_position_embedding`."""

from framework.infermeta import checks
from framework.infermeta.heads import BSHD
from framework.infermeta.meta_tensor import MetaTensor, Size

_TABLES = "[positions, width]", "[1 or batch, positions, 1, width]"


def base(name: str, value: float) -> None:
    if not 0 < value < float("inf"):
        raise ValueError(f"{name} must be above 0 and finite, got {value}")


def multiple(what: str, size: Size, unit: int = 2) -> None:
    if size is not None and size % unit:
        raise ValueError(f"to be rotated, {what} must be a multiple of {unit}, got {size}")


def _tables(sin: MetaTensor, cos: MetaTensor, batch: Size, size: Size) -> None:
    checks.one_float_dtype(sin=sin, cos=cos)
    checks.rank("sin", sin, *_TABLES)
    checks.shape("cos", cos, sin.shape, "the shape of sin")
    if sin.ndim == 4 and not checks.broadcasts(sin.shape[::2], (batch, 1)):
        raise ValueError(f"sin must be {' or '.join(_TABLES)}, got shape {sin.shape}")
    multiple("the width of sin", width := sin.shape[-1])
    if width is not None and size is not None and width > size:
        raise ValueError(f"sin's width must be at most the head size, {size}; got {width}")


def embedding(
    q: MetaTensor,
    k: MetaTensor | None,
    v: MetaTensor | None,
    sin: MetaTensor | None,
    cos: MetaTensor | None,
    position_ids: MetaTensor | None,
    time_major: bool,
    rotary_emb_base: float,
) -> tuple[MetaTensor | None, ...]:
    given = {name: x for name, x in (("q", q), ("k", k), ("v", v)) if x is not None}
    for name, tensor in given.items():
        checks.rank(name, tensor, "[length, batch, heads, head size]" if time_major else BSHD)
    checks.one_float_dtype(**given)
    batch, length, size = (
        checks.agree(what, **{name: x.shape[axis] for name, x in given.items()})
        for what, axis in (("batch size", time_major), ("length", 1 - time_major), ("head size", 3))
    )
    if v is not None:
        value_heads = checks.agree("number of heads", k=(k or v).shape[2], v=v.shape[2])
        checks.head_groups(q.shape[2], value_heads)
    if sin is not None and cos is not None:
        _tables(sin, cos, batch, size)
    elif sin is not None or cos is not None:
        raise ValueError("give both sin and cos, or neither")
    else:
        multiple("the head size", size)
        base("rotary_emb_base", rotary_emb_base)
    checks.integers(position_ids=position_ids)
    if position_ids is not None:
        rows = 1 if position_ids.shape[:1] == (1,) else batch
        checks.shape("position_ids", position_ids, (rows, length), "[1 or batch, length]")
    return q, k, v

"""Checks that every rule set shares. An unknown size passes any check that would need it."""

from collections.abc import Sequence

from framework.base.dtypes import BOOL, INT64, DType, is_float
from framework.infermeta.meta_tensor import MetaTensor, Size

MAX_LENGTH = 2**30  # kernels count a sequence's rows in 32 bits


def rank(name: str, tensor: MetaTensor, *layouts: str) -> None:
    """`layouts` are the accepted forms, such as "[batch, length]"."""
    if all(tensor.ndim != layout.count(",") + 1 for layout in layouts):
        raise ValueError(f"{name} must be {' or '.join(layouts)}, got shape {tensor.shape}")


def agree(what: str, **sizes: Size) -> Size:
    """The one size that the named tensors have."""
    known = set(sizes.values()) - {None}
    if len(known) > 1:
        found = ", ".join(f"{name} has {size}" for name, size in sizes.items() if size is not None)
        raise ValueError(f"expected the same {what}, but {found}")
    return known.pop() if known else None


def shape(name: str, tensor: MetaTensor | None, expected: Sequence[Size], layout: str) -> None:
    if tensor is None:
        return
    pairs = zip(tensor.shape, expected, strict=False)
    if tensor.ndim != len(expected) or any(a != b and None not in (a, b) for a, b in pairs):
        sizes = str(tuple(expected)).replace("None", "any")
        raise ValueError(f"{name} must be {layout} = {sizes}, got shape {tensor.shape}")


def floats(**tensors: MetaTensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not is_float(tensor.dtype):
            raise TypeError(
                f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}"
            )


def one_float_dtype(**tensors: MetaTensor | None) -> DType:
    floats(**tensors)
    dtypes = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    if len(set(dtypes.values())) > 1:
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"expected one dtype, but {found}")
    return dtypes.popitem()[1]


def integers(**tensors: MetaTensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not (tensor.dtype.kind in "iu" and tensor.dtype.isnative):
            raise TypeError(f"{name} must hold integers, got {tensor.dtype}")


def length(name: str, size: Size) -> None:
    if size is not None and not 0 <= size <= MAX_LENGTH:
        raise ValueError(f"{name} must be from 0 to 2**30, got {size}")


def head_groups(heads: Size, key_heads: Size) -> None:
    if heads is not None and key_heads is not None and (heads % key_heads if key_heads else heads):
        raise ValueError(f"key's {key_heads} heads must divide query's {heads} heads")


def mask_dtype(name: str, mask: MetaTensor) -> None:
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise TypeError(
            f"{name} must be bool (True keeps) or float (added), got {mask.dtype}; "
            f"for a 0/1 mask, pass {name}.astype(bool)"
        )


def broadcasts(sizes: Sequence[Size], target: Sequence[Size]) -> bool:
    pairs = zip(reversed(sizes), reversed(target), strict=False)
    return len(sizes) <= len(target) and all(a in (1, b, None) or b is None for a, b in pairs)


def mask_shape(name: str, mask: MetaTensor, scores: Sequence[Size]) -> None:
    """`scores` is [batch, heads, query length, key length]."""
    if broadcasts(mask.shape, scores):
        return
    hint = ""
    if mask.ndim == 3 and broadcasts(mask.shape, (scores[0], *scores[2:])):
        hint = f"; for [batch, query length, key length], write {name}[:, None]"
    elif mask.ndim == 2 and broadcasts(mask.shape, (scores[0], scores[3])):
        hint = f"; for [batch, key length], write {name}[:, None, None]"
    raise ValueError(
        f"{name} must broadcast to [batch, heads, query length, key length] = {tuple(scores)}, "
        f"got shape {mask.shape}{hint}"
    )


def mask(name: str, tensor: MetaTensor | None, scores: Sequence[Size]) -> None:
    if tensor is not None:
        mask_dtype(name, tensor)
        mask_shape(name, tensor, scores)


def rate(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")


def finite(name: str, value: float | None) -> None:
    if value is not None and abs(value) == float("inf"):
        raise ValueError(f"{name} must be finite, got {value}")


def seed_offset(needed: bool) -> MetaTensor | None:
    """The `seed_offset` output, which exists only for a call that draws random numbers."""
    return MetaTensor((2,), INT64) if needed else None

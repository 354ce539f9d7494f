"""Infermeta for backward ops."""

from typing import Any

from framework.base.dtypes import is_eight_bit, is_float
from framework.infermeta.meta_tensor import MetaTensor


def like_inputs(*inputs: Any) -> tuple[Any, ...]:
    """Each float input has a gradient of its own shape and dtype, within a list too."""
    return tuple(
        like_inputs(*x) if type(x) is tuple else x if x is not None and is_float(x.dtype) else None
        for x in inputs
    )


def unless_quantised(*inputs: MetaTensor | None) -> tuple[MetaTensor | None, ...]:
    """The inputs begin with query, key and value."""
    for name, stored in zip(("key", "value"), inputs[1:], strict=False):
        if stored is not None and is_eight_bit(stored.dtype):
            raise ValueError(f"a call whose {name} is {stored.dtype} has no gradients; pass floats")
    return like_inputs(*inputs)


def unless_paged(
    block_table: MetaTensor | None, *inputs: MetaTensor | None
) -> tuple[MetaTensor | None, ...]:
    if block_table is not None:
        raise ValueError(
            "a call with block_table has no gradients; pass contiguous keys and values"
        )
    return unless_quantised(*inputs)

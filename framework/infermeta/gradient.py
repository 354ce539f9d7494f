"""Infermeta for backward ops."""

from typing import Any

from framework.base.dtypes import is_float
from framework.infermeta.meta_tensor import MetaTensor


def like_inputs(*inputs: Any) -> tuple[Any, ...]:
    """Each float input has a gradient of its own shape and dtype, within a list too."""
    return tuple(
        like_inputs(*x) if type(x) is tuple else x if x is not None and is_float(x.dtype) else None
        for x in inputs
    )


def unless_paged(
    block_table: MetaTensor | None, *inputs: MetaTensor | None
) -> tuple[MetaTensor | None, ...]:
    if block_table is not None:
        raise ValueError(
            "a call with block_table has no gradients; pass contiguous keys and values"
        )
    return like_inputs(*inputs)

"""A tensor's shape and dtype, without its data."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from framework.base.dtypes import DType, Tensor, as_dtype

Size = int | None


@dataclass(frozen=True, init=False, slots=True)
class MetaTensor:
    """`None` or -1 is an unknown size, and reads back as `None`."""

    shape: tuple[Size, ...]
    dtype: DType

    def __init__(self, shape: Iterable[Size], dtype: Any) -> None:
        sizes = tuple(
            [None if size is None or size == -1 else operator.index(size) for size in shape]
        )
        if min(filter(None, sizes), default=0) < 0:
            raise ValueError(f"MetaTensor: a size is 0 or more, or -1 or None; got shape {sizes}")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))

    @classmethod
    def of(cls, array: Tensor) -> "MetaTensor":
        return cls(array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

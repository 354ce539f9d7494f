"""A mask that stays compact on its way from a model's `forward` to its attention layers."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only


class Band(NamedTuple):
    """Query `i` sees keys `p - left <= j <= p + right`, where `p = i + offset`. None is open."""

    left: int | None = None
    right: int | None = None
    offset: int | None = None  # None puts the last query on the last key

    def keeps(self, queries: int, keys: int, device: torch.device) -> torch.Tensor:
        rows, columns = (torch.arange(size, device=device) for size in (queries, keys))
        distance = (
            columns - rows[:, None] - (keys - queries if self.offset is None else self.offset)
        )
        keep = torch.ones_like(distance, dtype=torch.bool)
        if self.left is not None:
            keep = keep & (distance >= -self.left)
        return keep if self.right is None else keep & (distance <= self.right)


def additive(keep: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A bool mask as eager attention writes it."""
    zero = torch.zeros((), dtype=dtype, device=keep.device)
    return torch.where(keep, zero, torch.finfo(dtype).min)


class LazyMask(torch.Tensor):
    """Eager attention's additive `[batch, 1, queries, keys]` mask, held as `keep` and a band.

    Some models slice or add to their mask, and some never call the attention interface. For them,
    any tensor operation builds the full mask, which then stands for this one.
    """

    keep: torch.Tensor  # bool, broadcasts to the mask's shape; rank 0 where it hides nothing
    band: Band
    built: torch.Tensor | None

    @staticmethod
    def __new__(
        cls: Any, keep: torch.Tensor, band: Band, shape: tuple[int, ...], dtype: torch.dtype
    ) -> "LazyMask":
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=keep.device)

    def __init__(
        self, keep: torch.Tensor, band: Band, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.keep, self.band, self.built = keep, band, None

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"LazyMask(shape={tuple(self.shape)}, {self.band})"

    def full(self) -> torch.Tensor:
        if self.built is None:
            queries, keys = self.shape[2:]
            keep = self.keep.expand(self.shape) & self.band.keeps(queries, keys, self.device)
            self.built = additive(keep, self.dtype).contiguous()
        return self.built

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Activation checkpointing and `torch.compile` detach their inputs.
        if func is torch.ops.aten.detach.default and args[0].built is None:
            return cls(args[0].keep, args[0].band, args[0].shape, args[0].dtype)
        args, kwargs = tree_map_only(cls, cls.full, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These two let the mask into a layer that is compiled on its own.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["keep"] if self.built is None else ["keep", "built"], (self.band, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> "LazyMask":
        mask = LazyMask(inner["keep"], context[0], shape, context[1])
        mask.built = inner.get("built")
        return mask

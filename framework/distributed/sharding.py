"""Which rows of a sequence each rank holds.

A shard is a front part followed by a back part. The sequence is the fronts in rank order, then the
backs in reverse rank order. In the `zigzag` layout the front is the first half, rounded up, so each
rank has early and late rows and about the same causal work. In `contiguous` it is the whole shard.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from framework.base.dtypes import Tensor
from framework.distributed.arrays import check_tensors, on_tensors
from framework.distributed.groups import membership
from framework.distributed.link import Link

LAYOUTS = ("zigzag", "contiguous")
TIMEOUT = 600.0


def front_length(length: int, layout: str) -> int:
    return (length + 1) // 2 if layout == "zigzag" else length


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")


def _parts(lengths: Sequence[int], layout: str) -> Iterator[tuple[int, int, int]]:
    """Each part in the sequence's order: its rank, its first row in that shard, and its length."""
    fronts = [front_length(length, layout) for length in lengths]
    yield from ((rank, 0, front) for rank, front in enumerate(fronts))
    for rank in reversed(range(len(lengths))):
        yield rank, fronts[rank], lengths[rank] - fronts[rank]


def _checked_axis(x: torch.Tensor, axis: int, layout: str) -> int:
    check_tensors(x=x)
    check_layout(layout)
    if not -x.ndim <= operator.index(axis) < x.ndim:
        raise ValueError(f"axis {axis} is not an axis of x, which has shape {tuple(x.shape)}")
    return operator.index(axis) % x.ndim


def shard_sequence(
    x: Tensor,
    *,
    axis: int = 1,
    layout: str = "zigzag",
    lengths: Sequence[int] | None = None,
    group: Any = None,
) -> Tensor:
    """This rank's rows of `x`, which every rank holds whole. Nothing is communicated.

    `lengths` gives each rank's number of rows; by default they differ by at most 1. Shard token
    ids, positions and labels alike, so that they stay in step.
    """
    rank, size = membership("shard_sequence", group)

    def shard(whole: torch.Tensor) -> torch.Tensor:
        try:
            along = _checked_axis(whole, axis, layout)
            total = whole.shape[along]
            even = [total // size + (each < total % size) for each in range(size)]
            counts = even if lengths is None else [operator.index(count) for count in lengths]
            if len(counts) != size or sum(counts) != total or min(counts) < 0:
                raise ValueError(f"lengths must be {size} counts that sum to {total}, got {counts}")
        except (ValueError, TypeError) as error:
            raise type(error)(f"shard_sequence: {error}") from None
        parts = list(_parts(counts, layout))
        pieces = whole.split([count for _, _, count in parts], along)
        own = [piece for piece, part in zip(pieces, parts, strict=True) if part[0] == rank]
        return torch.cat(own, along)

    return on_tensors(shard, x)


def gather_sequence(
    x: Tensor, *, axis: int = 1, layout: str = "zigzag", group: Any = None, timeout: float = TIMEOUT
) -> Tensor:
    """The whole sequence on every rank, from each rank's shard `x`.

    A gradient flows back to this rank's own rows only, which is right when every rank computes the
    same loss from the result.
    """

    def gather(shard: torch.Tensor) -> torch.Tensor:
        def describe() -> tuple[dict[str, Any], list[int]]:
            along = _checked_axis(shard, axis, layout)
            others = [size for index, size in enumerate(shard.shape) if index != along]
            settings = {"axis": along, "sizes of the other axes": others, "layout": layout}
            return settings | {"dtype": str(shard.dtype), "device": shard.device.type}, [
                *shard.shape
            ]

        link = Link("gather_sequence", group, timeout, shard)
        shapes = link.agree(describe)
        shards, parts = link.collect(shard, shapes), _parts([each[axis] for each in shapes], layout)
        return torch.cat([shards[rank].narrow(axis, *rows) for rank, *rows in parts], axis)

    return on_tensors(gather, x)

"""Runs a call on each slice of mapped tensors: as one call where the op allows, or else in turn."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from framework.base.registry import Op
from framework.interop.batching import fold_of
from framework.interop.torch import schema, shapes

Run = Callable[[list[Any]], Sequence[torch.Tensor]]
# `torch.moveaxis` has no rule for an outer `vmap`.
_XP = SimpleNamespace(moveaxis=torch.movedim, broadcast_to=torch.broadcast_to, sum=torch.sum)


def slices_first(values: Sequence[Any], axes: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The values with each mapped axis in front, and the positions of those that have one."""
    mapped = [position for position, axis in enumerate(axes) if isinstance(axis, int)]
    return [x.movedim(axes[p], 0) if p in mapped else x for p, x in enumerate(values)], mapped


def one_at_a_time(
    run: Run, values: Sequence[Any], mapped: Collection[int], size: int
) -> tuple[torch.Tensor, ...]:
    """With no slices, one of zeros gives the results' shapes."""
    slices = {p: values[p].unbind() or [values[p].new_zeros(values[p].shape[1:])] for p in mapped}
    results = [
        run([slices[p][number] if p in mapped else x for p, x in enumerate(values)])
        for number in range(size or 1)
    ]
    return tuple(torch.stack(each)[:size] for each in zip(*results, strict=True))


def over_slices(
    op: Op,
    run: Run,
    values: Sequence[Any],
    mapped: Collection[int],
    size: int,
    positions: Sequence[int],
) -> tuple[torch.Tensor, ...]:
    """`run`'s results, slices first. `values` are as in a custom op's schema, in the op's order.

    `positions` say what the results are: outputs, or the arguments that they are gradients of.
    """
    args = shapes.examples(schema.decode(op, values[: len(op.args)]))
    wrt = [position for position in positions if position < len(op.args)]
    fold = fold_of(op, args, mapped, shapes.examples([size])[0], shapes.example_meta, wrt)
    if fold is None:
        return one_at_a_time(run, values, mapped, size)
    results = zip(positions, run(fold.joined(_XP, size, values)), strict=True)
    return tuple(
        # An empty tensor stands in for an output that the call does not give.
        tensor.expand(size, 0) if tensor.shape == (0,) else fold.parted(_XP, size, p, tensor)
        for p, tensor in results
    )

"""`vmap` for any library: many slices of a call become one call with a longer batch.

An op's `batch_axes` say where its tensors have the batch. The others are shared by the whole batch.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from framework.base.dtypes import Tensor
from framework.base.registry import SEED_OUTPUT, Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.runtime.planning import infer


def _padded(shape: Sequence[Any], rank: int) -> list[Any]:
    return [*[1] * (rank - len(shape)), *shape]


class _Place(NamedTuple):
    axis: int  # from the end
    rank: int  # of one slice
    follows: bool = False  # its axis has size 1, and is first broadcast like the leading tensor's


class Fold(NamedTuple):
    """How to join a call's slices, and part its results. A mapped tensor has its slices first.

    `xp` is the library's namespace. `size`, the number of slices, may be a symbol.
    """

    op: Op
    places: dict[int, _Place]  # by position among the arguments and outputs
    mapped: Collection[int]

    def joined(self, xp: Any, size: Any, values: Sequence[Any]) -> list[Any]:
        """`values` are the arguments and, for backward, the outputs and then their gradients."""
        op, joined = self.op, list(values)
        lead = self.places[op.lead]
        batch = _padded(values[op.lead].shape[op.lead in self.mapped :], -lead.axis)[lead.axis]
        for position, tensor in enumerate(values):
            place = self.places.get(position - len(op.outputs) * (position >= len(op.names)))
            if place is None or tensor is None:
                continue
            is_mapped, axis = position in self.mapped, place.axis
            shape = _padded(tensor.shape[is_mapped:], -axis)
            tensor = tensor.reshape((size if is_mapped else 1, *shape))
            if place.follows:
                shape[axis] = batch
            tensor = xp.moveaxis(xp.broadcast_to(tensor, (size, *shape)), 0, axis - 1)
            shape[axis] = size * shape[axis]
            joined[position] = tensor.reshape(tuple(shape))
        return joined

    def parted(self, xp: Any, size: Any, position: int, tensor: Tensor) -> Tensor:
        """The output at a position, or the gradient of the argument there, slices first."""
        axis, rank, follows = self.places[position]
        shape, at = tuple(tensor.shape), tensor.ndim + axis
        tensor = tensor.reshape((*shape[:at], size, shape[at] // size, *shape[at + 1 :]))
        tensor = xp.moveaxis(tensor, at, 0)
        if follows:
            tensor = xp.sum(tensor, axis=axis, keepdims=True)
        return tensor.reshape((size, *tensor.shape[tensor.ndim - rank :]))


def fold_of(
    op: Op,
    values: Sequence[Any],
    mapped: Collection[int],
    size: int,
    meta: Callable[[Tensor], MetaTensor],
    wrt: Collection[int] = (),
) -> Fold | None:
    """None if the slices must run one at a time. Raises what a call on one slice would.

    `mapped` has positions in `values`, and `wrt` those of the arguments whose gradients are wanted.
    Each tensor, index arrays included, has a shape, and `meta` gives its `MetaTensor`.
    """
    args = list(values[: len(op.args)])
    given = [position for position in op.tensor_positions if args[position] is not None]
    for position in given:
        whole = meta(args[position])
        args[position] = MetaTensor(whole.shape[position in mapped :], whole.dtype)
    alone, axes = infer(op, args), {op.position[name]: axis for name, axis in op.batch_axes}
    varying = {position for position in (*mapped, *wrt) if position < len(op.args)}
    # Dropout's draws depend on the place in the batch, and each slice has its own state.
    if not axes or size < 2 or not varying <= set(axes) or alone.get(SEED_OUTPUT) is not None:
        return None

    places, batch = {}, _padded(args[op.lead].shape, -axes[op.lead])[axes[op.lead]]
    for position in axes.keys() & given:
        one, axis = args[position], axes[position]
        shape = _padded(one.shape, -axis)
        follows = shape[axis] == 1 != batch
        if position in varying or not follows:
            places[position] = _Place(axis, one.ndim, follows)
            shape[axis] = size * (batch if follows else shape[axis])
            args[position] = MetaTensor(shape, one.dtype)
    try:
        together = infer(op, args)
    except ValueError:  # a tensor that is not listed has the batch too, as a block table has
        return None
    for position, name in enumerate(op.names[len(op.args) :], len(op.args)):
        if (one := alone[name]) is None:
            continue
        whole = together[name]
        pairs = enumerate(
            zip(_padded(one.shape, whole.ndim), whole.shape, strict=True), -whole.ndim
        )
        grown = [
            (axis, after == size * before) for axis, (before, after) in pairs if after != before
        ]
        if len(grown) != 1 or not grown[0][1]:
            return None
        places[position] = _Place(grown[0][0], one.ndim)
    return Fold(op, places, mapped)

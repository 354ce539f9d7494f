"""What an autograd system keeps of a call, and how it gets gradients back."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.base.dtypes import Tensor
from framework.base.registry import Op
from framework.runtime.adapter import Adapter
from framework.runtime.autodiff import has_gradient, is_read_by_backward, keep_as_checked
from framework.runtime.selection import Policy

NO_SECOND_DERIVATIVE = "{}: there is no second derivative, so its gradients have no gradients"


def refuse_inplace(op: Op) -> None:
    """For a call that autograd would have to record."""
    if op.forward_positions.written:
        raise ValueError(
            f"{op.name}: the op writes in place and has no gradients, but an argument wants one; "
            "detach it, or call the op under no_grad()"
        )


def tensor_positions(adapter: Adapter, op: Op, args: Sequence[Any]) -> list[int]:
    kind = adapter.tensor_type
    return [p for p in op.tensor_positions if args[p] is not None and isinstance(args[p], kind)]


class _Roles(NamedTuple):
    """Which of a call's outputs, by index, autograd does what with."""

    returned: tuple[int, ...]
    constant: tuple[int, ...]  # returned, with no gradient
    saved: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _roles(op: Op, made: tuple[int, ...], returned: tuple[int, ...]) -> _Roles:
    returned, names = tuple(n for n in returned if n in made), op.names[len(op.args) :]
    return _Roles(
        returned,
        tuple(n for n in returned if op.backward is not None and not has_gradient(op, names[n])),
        tuple(n for n in made if is_read_by_backward(op, names[n])),
    )


class Tape:
    """A call with its tensors taken out, so that the host library alone decides their lifetime."""

    __slots__ = ("__weakref__", "_args", "_plan", "_roles", "adapter", "inputs", "op")

    def __init__(self, adapter: Adapter, op: Op, args: list[Any]) -> None:
        self.adapter, self.op, self._args = adapter, op, args
        self.inputs = tensor_positions(adapter, op, args)

    def forward(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Run the call. Gives its returned tensors, those with no gradient, and those to save."""
        op, args = self.op, self._args
        plan, outputs = self.adapter.forward(op, args, op.backward is not None)
        self._plan, self._roles = plan, (roles := _roles(op, plan.made, plan.returned))
        saved, self._args = [], (args := args.copy())
        for position in self.inputs:
            saved.append(args[position])
            args[position] = None
        # Lists and NumPy arrays have no version counter.
        keep_as_checked(op, plan, args, (list, np.ndarray))
        pick = outputs.__getitem__
        saved += map(pick, roles.saved)
        return [*map(pick, roles.returned)], [*map(pick, roles.constant)], saved

    def result(self, returned: Sequence[Tensor]) -> Any:
        """What the public function gives, from the tensors that `forward` returned."""
        outputs: list[Tensor | None] = [None] * len(self.op.outputs)
        for number, index in enumerate(self._roles.returned):
            outputs[index] = returned[number]
        return self.op.result(outputs, self._plan.returned)

    @property
    def policy(self) -> Policy:
        return self._plan.policy

    def known(self, saved: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Any]:
        """Backward's values: the arguments, the outputs, and the outputs' gradients."""
        op, roles, tensors = self.op, self._roles, iter(saved)
        values = self._args + [None] * (2 * len(op.outputs))
        for position in self.inputs:
            values[position] = next(tensors)
        for index in roles.saved:
            values[len(op.args) + index] = next(tensors)
        for number, index in enumerate(roles.returned):
            if index not in roles.constant:
                values[len(op.names) + index] = grads[number]
        return values

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """One gradient, or None, for each input tensor."""
        names = [*map(self.op.names.__getitem__, self.inputs)]
        values, wrt = self.known(saved, grads), tuple(itertools.compress(names, wanted))
        found = self.adapter.backward(self.op, values, self._plan.policy, wrt, True)
        return [*map(found.get, names)]

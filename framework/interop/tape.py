"""What an autograd system keeps of a call, and how it gets gradients back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.arguments import admit_tensor
from framework.autodiff import has_gradient, is_read_by_backward
from framework.dtypes import Tensor
from framework.interop.library import Library
from framework.planning import Plan
from framework.registry import Op

NO_SECOND_DERIVATIVE = "{}: there is no second derivative, so its gradients have no gradients"


def refuse_inplace(op: Op) -> None:
    """For a call that autograd would have to record."""
    if any(output.inplace for output in op.outputs):
        raise ValueError(
            f"{op.name}: the op writes in place and has no gradients, but an argument wants one; "
            "detach it, or call the op under no_grad()"
        )


def tensor_positions(library: Library, op: Op, args: Sequence[Any]) -> list[int]:
    return [p for p in op.tensor_positions if isinstance(args[p], library.tensor_type)]


class Tape:
    """A call with its tensors taken out, so that the host library alone decides their lifetime."""

    def __init__(self, library: Library, op: Op, args: Sequence[Any]) -> None:
        self.library, self.op = library, op
        self.inputs = tensor_positions(library, op, args)
        self._values = [*args, *[None] * len(op.outputs)]
        for position in self.inputs:
            self._values[position] = None

    def _with(self, positions: Sequence[int], tensors: Sequence[Tensor]) -> list[Any]:
        values = list(self._values)
        for position, tensor in zip(positions, tensors, strict=True):
            values[position] = tensor
        return values

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Run the call. Gives its returned tensors, those with no gradient, and those to save."""
        op, count = self.op, len(self.op.args)
        args = self._with(self.inputs, tensors)[:count]
        self.plan: Plan
        self.plan, outputs = self.library.forward(op, args, for_backward=op.backward is not None)
        # Lists and NumPy arrays have no version counter, so later edits must not reach them.
        for position, value in self.plan.attributes:
            self._values[position] = value
        for position in op.tensor_positions:
            if isinstance(value := self._values[position], list | np.ndarray):
                self._values[position] = admit_tensor(op.args[position], value).copy()

        self._returned = [index for index in self.plan.returned if outputs[index] is not None]
        kept = [
            index
            for index, output in enumerate(op.outputs)
            if outputs[index] is not None and is_read_by_backward(op, output.name)
        ]
        self._saved = [*self.inputs, *(count + index for index in kept)]
        constant = [
            outputs[index]
            for index in self._returned
            if op.backward is not None and not has_gradient(op, op.outputs[index].name)
        ]
        returned = [outputs[index] for index in self._returned]
        return returned, constant, [*tensors, *(outputs[index] for index in kept)]

    def result(self, returned: Sequence[Tensor]) -> Any:
        """What the public function gives, from the tensors that `forward` returned."""
        outputs: list[Tensor | None] = [None] * len(self.op.outputs)
        for index, tensor in zip(self._returned, returned, strict=True):
            outputs[index] = tensor
        return self.op.result(outputs, self.plan.returned)

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """One gradient, or None, for each input tensor."""
        op = self.op
        names = [op.args[position].name for position in self.inputs]
        by_output = {
            op.outputs[index].name: grad
            for index, grad in zip(self._returned, grads, strict=True)
            if has_gradient(op, op.outputs[index].name)
        }
        found = self.library.backward(
            op,
            self._with(self._saved, saved),
            self.plan.selection.backend,
            by_output,
            [name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted],
            skip_unused=True,
        )
        return [found.get(name) for name in names]

"""What the ops need from a tensor library, and the calls that are built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from framework.base.dtypes import Tensor
from framework.base.registry import FIXED_SEED_ARG, Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.kernels import tracing
from framework.kernels.tracing import Allocation
from framework.runtime import dispatch, replay
from framework.runtime.arguments import mixed_kinds, named
from framework.runtime.autodiff import pull
from framework.runtime.planning import Plan
from framework.runtime.selection import enabled

Result = TypeVar("Result")


class Library(ABC):
    """One kind of tensor. `args` is always one value for each of `op.args`."""

    kind: str  # as in "a PyTorch tensor"
    tensor_type: type
    replayable: replay.Arrays | None = None

    @abstractmethod
    def to_array(self, tensor: Tensor) -> Tensor:
        """A NumPy or CuPy array on the same memory. Raises TypeError if there can be none."""

    @abstractmethod
    def from_array(self, array: Tensor, like: Tensor) -> Tensor:
        """`array` as a tensor of the same kind as `like`, which is on the same device."""

    @abstractmethod
    def draw_seed(self, like: Tensor) -> Tensor:
        """The next `(seed, offset)`, as an array."""

    @abstractmethod
    def mark_written(self, tensor: Tensor) -> None:
        """Tell the library that a kernel is about to write into `tensor`."""

    @abstractmethod
    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    def run(self, like: Tensor, function: Callable[[], Result]) -> Result:
        """Call `function` on the stream or threads that the library would use for `like`."""
        return function()

    def meta(self, tensor: Tensor) -> MetaTensor:
        return MetaTensor.of(self.to_array(tensor))

    def call(self, op: Op, args: list[Any]) -> Any:
        """The public function's result, from its own arguments."""
        plan, outputs = self.forward(op, op.unpacked(args))
        return op.result(outputs, plan.returned)

    def converted(self, op: Op, args: Sequence[Any], convert: Callable[[Tensor], Any]) -> list[Any]:
        """`args` with `convert` applied to each tensor. Index arrays may also be NumPy's."""
        values = list(args)
        for position in op.tensor_positions:
            value = values[position]
            if isinstance(value, self.tensor_type):
                try:
                    values[position] = convert(value)
                except TypeError as error:
                    raise TypeError(f"{op.name}: {op.args[position].name} {error}") from None
            elif value is not None and hasattr(value, "__dlpack__"):
                arg = op.args[position]
                if not (arg.type == "IntArray" and isinstance(value, np.ndarray)):
                    raise named(op, mixed_kinds(arg.name, value, f"{op.data_type} is {self.kind}"))
        return values

    def forward(
        self,
        op: Op,
        args: list[Any],
        for_backward: bool = False,
        seed_offset: Tensor | None = None,
        repeatable: bool = False,
    ) -> tuple[Plan, list[Tensor]]:
        """Run `op` outside autograd, and give all of its outputs, with None for absent ones.

        Kernels leave an intermediate's padding rows unwritten. `repeatable` makes them zero.
        """
        if tracing.current.get() is not None:
            return tracing.under(
                None, self.forward, op, args, for_backward, seed_offset, repeatable
            )
        order = enabled.get()
        if self.replayable is not None and seed_offset is None and not repeatable:
            positions = op.forward_positions
            done = replay.attempt(
                self.replayable, dispatch.execute, args, positions, (op, order, for_backward)
            )
            if done is not None:
                for position in positions.written:
                    self.mark_written(args[position])
                return done
        like = args[op.lead]

        def launch() -> tuple[Plan, list[Tensor]]:
            values = self.converted(op, args, self.to_array)
            plan = dispatch.prepare(op, values, order, for_backward)
            seed = None if seed_offset is None else self.to_array(seed_offset)
            if plan.seed_position is not None and seed is None and not fixes_seed(op, args):
                seed = self.draw_seed(like)
            for position in op.forward_positions.written:
                self.mark_written(args[position])
            dispatch.run(
                op, _with_zeroed_intermediates(op, plan) if repeatable else plan, values, seed
            )
            outputs = values[len(args) :]
            for index, recipe in enumerate(plan.recipes):
                if type(recipe) is int:
                    outputs[index] = args[recipe]
                elif recipe is not None:
                    outputs[index] = self.from_array(outputs[index], like)
            return plan, outputs

        return self.run(like, launch)

    def backward(
        self,
        op: Op,
        values: list[Any],
        backend: str,
        wrt: tuple[str, ...] | None,
        skip_unused: bool = False,
    ) -> dict[str, Tensor]:
        """`autodiff.pull` on this library's tensors."""
        context = op, backend, wrt, skip_unused
        if tracing.current.get() is not None:
            return tracing.under(None, self.backward, op, values, *context[1:])
        if self.replayable is not None:
            done = replay.attempt(self.replayable, pull, values, op.backward_positions, context)
            if done is not None:
                return dict(zip(*done, strict=True))
        like, count = values[op.lead], len(op.args)

        def launch() -> dict[str, Tensor]:
            arrays = self.converted(op, values[:count], self.to_array)
            arrays += [x if x is None else self.to_array(x) for x in values[count : len(op.names)]]
            grads = zip(op.outputs, values[len(op.names) :], strict=True)
            arrays += [self._gradient(op, output.name, grad) for output, grad in grads]
            names, found = pull(arrays, *context)
            return {name: self.from_array(x, like) for name, x in zip(names, found, strict=True)}

        return self.run(like, launch)

    def _gradient(self, op: Op, name: str, grad: Any) -> Any:
        if isinstance(grad, self.tensor_type):
            return self.to_array(grad)
        if hasattr(grad, "__dlpack__"):
            raise named(op, mixed_kinds(f"the gradient of {name}", grad, f"{name} is {self.kind}"))
        return grad


def fixes_seed(op: Op, args: Sequence[Any]) -> bool:
    return FIXED_SEED_ARG in op.position and args[op.position[FIXED_SEED_ARG]] is not None


def _with_zeroed_intermediates(op: Op, plan: Plan) -> Plan:
    recipes = [
        recipe._replace(zeroed=True)
        if output.intermediate and isinstance(recipe, Allocation)
        else recipe
        for output, recipe in zip(op.outputs, plan.recipes, strict=True)
    ]
    return plan._replace(recipes=tuple(recipes))

"""What the ops need from a tensor library, and the calls that are built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from framework import dispatch
from framework.arguments import mixed_kinds, named
from framework.autodiff import backward_plan, gradient_names, gradients
from framework.dtypes import Tensor
from framework.infermeta.meta_tensor import MetaTensor
from framework.planning import Plan
from framework.registry import FIXED_SEED_ARG, Op
from framework.selection import enabled

Result = TypeVar("Result")


class Library(ABC):
    """One kind of tensor. `args` is always one value for each of `op.args`."""

    kind: str  # as in "a PyTorch tensor"
    tensor_type: type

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
        args: Sequence[Any],
        for_backward: bool = False,
        seed_offset: Tensor | None = None,
        repeatable: bool = False,
    ) -> tuple[Plan, list[Tensor]]:
        """Run `op` outside autograd, and give all of its outputs, with None for absent ones.

        Kernels leave an intermediate's padding rows unwritten. `repeatable` makes them zero.
        """
        like = args[op.position[op.data_type]]

        def launch() -> tuple[Plan, list[Tensor]]:
            values = self.converted(op, args, self.to_array)
            plan = dispatch.prepare(op, values, enabled.get(), for_backward)
            seed = None if seed_offset is None else self.to_array(seed_offset)
            if plan.seed_position is not None and seed is None and not fixes_seed(op, args):
                seed = self.draw_seed(like)
            for recipe in plan.recipes:
                if type(recipe) is int:
                    self.mark_written(args[recipe])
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
        values: Sequence[Any],
        backend: str,
        output_grads: Mapping[str, Tensor | None],
        wrt: Collection[str] | None,
        skip_unused: bool = False,
    ) -> dict[str, Tensor]:
        """The gradients in `wrt`. `values` are a forward call's arguments, then its outputs.

        With `skip_unused`, a tensor that the call did not use gets no entry rather than an error.
        """
        like, count = values[op.position[op.data_type]], len(op.args)

        def pull() -> dict[str, Tensor]:
            arrays = self.converted(op, values[:count], self.to_array)
            plan = dispatch.prepare(op, arrays, (backend,), True)
            for output, recipe in zip(values[count:], plan.recipes, strict=True):
                arrays.append(None if output is None or recipe is None else self.to_array(output))
            wanted = wrt
            if skip_unused and wrt is not None:
                unused = gradient_names(op) - backward_plan(op, plan).metas.keys()
                wanted = [name for name in wrt if name not in unused]
            grads = {name: self._gradient(op, name, grad) for name, grad in output_grads.items()}
            found = gradients(dispatch.Execution(op, plan, arrays), grads, wanted)
            return {name: self.from_array(grad, like) for name, grad in found.items()}

        return self.run(like, pull)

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
        (plan.device.xp.zeros, *recipe[1:])
        if output.intermediate and type(recipe) is tuple
        else recipe
        for output, recipe in zip(op.outputs, plan.recipes, strict=True)
    ]
    return plan._replace(recipes=tuple(recipes))

"""A call as a node of a graph: a pure function of its tensors, with all else fixed when traced."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

from framework.base.dtypes import Tensor
from framework.base.registry import FIXED_SEED_ARG, SEED_OUTPUT, Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.runtime.adapter import Adapter
from framework.runtime.autodiff import has_gradient
from framework.runtime.lists import list_of
from framework.runtime.planning import backward_of, gradient_metas, infer
from framework.runtime.selection import Policy, in_force


class Node(NamedTuple):
    """Forward or backward. A position is one among the call's values, as `Adapter` takes them."""

    op: Op
    policy: Policy
    attributes: tuple[Any, ...]  # for each argument, with None for a tensor
    inputs: tuple[int, ...]  # the positions of its operands; forward's seed follows the arguments
    results: tuple[int, ...]  # the positions of its outputs, or of the arguments that get gradients
    for_backward: bool = False  # forward gives its intermediates too
    is_backward: bool = False

    @classmethod
    def of(cls, op: Op, metas: dict[str, Any], for_backward: bool) -> Self:
        """The forward node of a call, from what `infer` gives for it."""
        args = [metas[arg.name] for arg in op.args]
        inputs = tuple(p for p, value in enumerate(args) if isinstance(value, MetaTensor))
        attributes = tuple(None if p in inputs else value for p, value in enumerate(args))
        return cls(op, in_force.get(), attributes, inputs, ()).making(metas, for_backward)

    def making(self, metas: dict[str, Any], for_backward: bool) -> Self:
        op, returned = self.op, self.returned
        results = tuple(
            len(op.args) + index
            for index, output in enumerate(op.outputs)
            if metas[output.name] is not None
            and (
                index in returned
                or output.name == SEED_OUTPUT
                or (for_backward and output.intermediate)
            )
        )
        return self._replace(results=results, for_backward=for_backward)

    @property
    def returned(self) -> tuple[int, ...]:
        return self.op.returned_positions(self.values([True] * len(self.inputs)))

    @property
    def draws_seed(self) -> bool:
        """Whether forward needs a random state that no argument gives."""
        seed, fixed = map(self.op.position.get, (SEED_OUTPUT, FIXED_SEED_ARG))
        return not self.is_backward and seed in self.results and fixed not in self.inputs

    def values(self, operands: Sequence[Any]) -> list[Any]:
        values = [*self.attributes, *[None] * (2 * len(self.op.outputs) * self.is_backward)]
        for position, operand in zip(self.inputs, operands, strict=True):
            values[position : position + 1] = [operand]
        return values

    def metas(self, operands: Sequence[MetaTensor]) -> dict[str, Any]:
        return infer(self.op, self.values(operands)[: len(self.op.args)])

    def result_metas(self, operands: Sequence[MetaTensor]) -> list[MetaTensor]:
        metas = self.metas(operands)
        metas = gradient_metas(self.op, metas) if self.is_backward else metas
        return [metas[self.op.names[position]] for position in self.results]

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """What the public function gives, from forward's results."""
        found, op = dict(zip(self.results, outputs, strict=True)), self.op
        return op.result([*map(found.get, range(len(op.args), len(op.names)))], self.returned)

    def gradients(self, metas: dict[str, Any], wanted: Collection[int]) -> tuple[int, ...]:
        """The results of backward for the `wanted` positions: all that its kernel writes."""
        op, offered = self.op, gradient_metas(self.op, metas)
        touched = {list_of(op.names[position]) for position in wanted}
        names = ((x.name.removesuffix("_grad"), x.optional) for x in backward_of(op).outputs)
        return tuple(
            op.position[name]
            for name, is_optional in names
            if name in offered and (list_of(name) in touched or not is_optional)
        )

    def backward(
        self,
        gradients: tuple[int, ...],
        operands: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: Sequence[Tensor | None],
    ) -> tuple[Self, list[Tensor]]:
        """The backward node and its operands, from forward's operands, results and their grads."""
        op, returned = self.op, self.returned
        given = {p: x for p, x in zip(self.inputs, operands, strict=True) if p < len(op.args)}
        for position, output, grad in zip(self.results, outputs, grads, strict=True):
            given[position] = output
            if position - len(op.args) in returned and has_gradient(op, op.names[position]):
                given[position + len(op.outputs)] = grad
        given = {position: x for position, x in given.items() if x is not None}
        node = self._replace(inputs=tuple(given), results=gradients, is_backward=True)
        return node, [*given.values()]

    def run(self, adapter: Adapter, operands: Sequence[Tensor]) -> list[Tensor]:
        op, values, count = self.op, self.values(operands), len(self.op.args)
        if self.is_backward:
            names = tuple(op.names[position] for position in self.results)
            return [*adapter.backward(op, values, self.policy, names).values()]
        token = in_force.set(self.policy)
        try:
            seed = values[count] if len(values) > count else None
            _, outputs = adapter.forward(op, values[:count], self.for_backward, seed, True)
        finally:
            in_force.reset(token)
        return [outputs[position - count] for position in self.results]

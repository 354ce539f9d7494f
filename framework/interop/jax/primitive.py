"""One JAX primitive that runs any node, with its rules for batching and for gradients."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.batching import fold_of
from framework.interop.jax import dropout
from framework.interop.jax.callback import call_back, result_types
from framework.interop.staged import Node
from framework.interop.tape import NO_SECOND_DERIVATIVE
from framework.runtime.planning import backward_of


@jax.tree_util.register_static
@dataclass(frozen=True, repr=False)
class _Step:
    node: Node
    # Its state comes from no key, so slices have had no way to get states of their own.
    is_unkeyed: bool = False
    gradients: tuple[int, ...] = ()  # the results of its backward

    def __repr__(self) -> str:
        return self.node.op.name + "_grad" * self.node.is_backward


def _lowered(*operands: Any, step: _Step) -> list[Any]:
    return call_back(*operands, node=step.node)


def _batched(operands: Sequence[Any], axes: Sequence[int | None], step: _Step) -> tuple[Any, Any]:
    node = step.node
    arrays = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    mapped = {number for number, axis in enumerate(axes) if axis is not None}
    size, values = arrays[min(mapped)].shape[0], node.values(arrays)
    positions, wrt = {node.inputs[n] for n in mapped}, node.results if node.is_backward else ()
    if fold := fold_of(node.op, values, positions, size, MetaTensor.of, wrt):
        joined = fold.joined(jnp, size, values)
        whole = _primitive.bind(*(joined[position] for position in node.inputs), step=step)
        results = [fold.parted(jnp, size, *pair) for pair in zip(node.results, whole, strict=True)]
        return results, [0] * len(results)
    if step.is_unkeyed and (seed := len(arrays) - 1) not in mapped:
        arrays[seed], mapped = dropout.for_slices(arrays[seed], size), {*mapped, seed}

    def one(slices: dict[int, Any]) -> list[Any]:
        return _primitive.bind(*(slices.get(n, x) for n, x in enumerate(arrays)), step=step)

    results = jax.lax.map(one, {number: arrays[number] for number in mapped})
    return results, [0] * len(results)


def _refuse_derivative(primals: Any, tangents: Any, step: _Step) -> NoReturn:
    backward_of(step.node.op)
    raise NotImplementedError(NO_SECOND_DERIVATIVE.format(step.node.op.name))


_primitive = Primitive("framework")
_primitive.multiple_results = True
_primitive.def_impl(jax.jit(_lowered, static_argnames="step"))
_primitive.def_abstract_eval(lambda *operands, step: result_types(step.node, operands))
mlir.register_lowering(_primitive, mlir.lower_fun(_lowered, multiple_results=True))
batching.primitive_batchers[_primitive] = _batched
ad.primitive_jvps[_primitive] = _refuse_derivative


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(step: _Step, *operands: Any) -> list[Any]:
    return _primitive.bind(*operands, step=step)


def _forward(step: _Step, *primals: Any) -> tuple[list[Any], Any]:
    node, operands = step.node, [primal.value for primal in primals]
    metas = node.metas([*map(MetaTensor.of, operands)])
    wanted = [p for p, x in zip(node.inputs, primals, strict=True) if x.perturbed]
    keeping = _Step(node.making(metas, True), step.is_unkeyed, node.gradients(metas, wanted))
    outputs = _primitive.bind(*operands, step=keeping)
    found = dict(zip(keeping.node.results, outputs, strict=True))
    return [found[position] for position in node.results], (keeping, operands, outputs)


def _backward(step: _Step, saved: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    keeping, operands, outputs = saved
    pairs = zip(step.node.results, grads, strict=True)
    given = {position: grad for position, grad in pairs if not isinstance(grad, SymbolicZero)}
    grads = [*map(given.get, keeping.node.results)]
    node, known = keeping.node.backward(keeping.gradients, operands, outputs, grads)
    found = dict(zip(node.results, _primitive.bind(*known, step=_Step(node)), strict=True))
    return tuple(map(found.get, step.node.inputs))


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
# So that the rules are traced once for each shape, also where the caller has no `jit`.
_traced_once = jax.jit(_differentiable, static_argnums=0)


def apply(node: Node, operands: list[Any]) -> list[Any]:
    """Add a forward node to whatever JAX is tracing."""
    if node.draws_seed:
        operands = [*operands, dropout.next_state(node.op.name)]
        node = node._replace(inputs=(*node.inputs, len(node.op.args)))
    step = _Step(node, node.draws_seed and dropout.source.get() is None)
    if node.op.backward is None:
        return _primitive.bind(*operands, step=step)
    return _traced_once(step, *operands)

"""Calls with JAX arrays. Concrete ones go to the kernels, and traced ones into the graph."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from framework.base.dtypes import Tensor
from framework.base.registry import HOST_TYPES, Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.dlpack import DLPackLibrary
from framework.interop.jax import dropout, primitive
from framework.interop.staged import Node
from framework.runtime.planning import infer


def _is_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_traced, value))
    return isinstance(value, jax.core.Tracer)


class JaxLibrary(DLPackLibrary):
    def __init__(self) -> None:
        super().__init__(jax.Array)
        self.kind = "a DLPack array from JAX"

    def to_array(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, jax.core.Tracer):
            raise TypeError("is being traced by JAX, so it has no data; use jax.vjp for gradients")
        return super().to_array(tensor)

    def meta(self, tensor: Tensor) -> MetaTensor:
        return MetaTensor.of(tensor)

    def _operand(self, op: Op, position: int, value: Any) -> Any:
        if op.args[position].type in HOST_TYPES and _is_traced(value):
            return jnp.asarray(value)
        array = self.admit(op, position, value, lambda x: x)
        if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
            narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            if not np.array_equal(narrow, array):
                raise ValueError(
                    f"{op.name}: {op.names[position]} has values that JAX would narrow to "
                    f"{narrow.dtype}; set jax_enable_x64"
                )
        return jnp.asarray(array)

    def call(self, op: Op, args: list[Any]) -> Any:
        args = op.unpacked(args)
        is_traced = any(_is_traced(args[position]) for position in op.tensor_positions)
        if not is_traced and (dropout.source.get() is None or op.forward_positions.written):
            return self.result(op, args)
        for position in op.tensor_positions:
            if args[position] is not None:
                args[position] = self._operand(op, position, args[position])
        node = Node.of(op, infer(op, self.converted(op, args, self.meta)), for_backward=False)
        return node.result(primitive.apply(node, [args[position] for position in node.inputs]))


JAX = JaxLibrary()

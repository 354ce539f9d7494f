"""Runs a node from inside a compiled JAX program, on that program's own buffers."""

import functools
import importlib
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from framework.base.addresses import data_pointer
from framework.base.devices import Device
from framework.base.dtypes import INT64, Tensor
from framework.base.registry import FIXED_SEED_ARG, SEED_OUTPUT, Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.staged import Node
from framework.kernels.cuda.host.context import OnDevice, on_stream
from framework.kernels.program import Allocation
from framework.runtime.adapter import Adapter, Maker

_HOST = 1  # DLPack's code


class _Stream(NamedTuple):
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class _IntoBuffers(Adapter, threading.local):
    """Takes a call's outputs, in their order, from `waiting`, so kernels write JAX's memory."""

    waiting: deque[Tensor]

    def owner(self, tensor: Tensor) -> Adapter:
        return self

    def mark_written(self, op: Op, position: int, tensor: Tensor) -> None:
        """JAX lends its operands as writable, but only the aliased ones may change."""
        if op.names[position] in op.may_write:
            raise ValueError(
                f"{op.name}: {op.names[position]} is read-only in JAX, so it cannot be filled"
            )

    def maker(self, device: Device, allocation: Allocation) -> Maker:
        allocate = super().maker(device, allocation)

        def make() -> tuple[Tensor, int]:
            # Scratch memory comes after the outputs. JAX may have narrowed an output to 32 bits.
            if not self.waiting or (array := self.waiting.popleft()).dtype != allocation.dtype:
                return allocate()
            if allocation.zeroed:
                array.fill(0)
            return array, self.address(array)

        return make

    @staticmethod
    def address(array: Tensor) -> int:
        return data_pointer(id(array) >> 3) if type(array) is np.ndarray else array.data.ptr


_BUFFERS = _IntoBuffers()


def _written(node: Node) -> dict[int, int]:
    """For each operand that the op writes in place, the number of its result."""
    op = node.op
    outputs = () if node.is_backward else (op.outputs[p - len(op.args)] for p in node.results)
    return {
        node.inputs.index(op.position[output.inplace]): number
        for number, output in enumerate(outputs)
        if output.inplace
    }


def _run(node: Node, written: dict[int, int], outputs: list[Tensor], inputs: list[Tensor]) -> None:
    for operand, result in written.items():
        inputs[operand] = outputs[result]
    if node.is_backward and (seed := node.op.position.get(SEED_OUTPUT)) in node.inputs:
        # The saved state may have been narrowed, but a fixed one is as it was given.
        fixed = node.op.position.get(FIXED_SEED_ARG)
        source = node.inputs.index(fixed if fixed in node.inputs else seed)
        inputs[node.inputs.index(seed)] = inputs[source].astype(INT64)
    _BUFFERS.waiting = deque(x for n, x in enumerate(outputs) if n not in written.values())
    for buffer, result in zip(outputs, node.run(_BUFFERS, inputs), strict=True):
        if result is not buffer:
            buffer[...] = result


def _on_buffers(
    node: Node, written: dict[int, int], context: Any, outputs: Any, *inputs: Any
) -> None:
    kind, ordinal = inputs[0].__dlpack_device__()
    if kind == _HOST:
        return _run(node, written, [*map(np.asarray, outputs)], [*map(np.asarray, inputs)])
    cupy = importlib.import_module("cupy")

    def run() -> None:
        _run(node, written, [*map(cupy.from_dlpack, outputs)], [*map(cupy.from_dlpack, inputs)])

    with OnDevice(cupy.cuda, ordinal):
        on_stream(cupy.cuda, cupy.cuda.Stream.from_external(_Stream(context.stream)), run)


def result_types(node: Node, operands: Sequence[Any]) -> list[Any]:
    metas = node.result_metas([*map(MetaTensor.of, operands)])
    return [jax.core.ShapedArray(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in metas]


def call_back(*operands: Any, node: Node) -> list[Any]:
    run = functools.partial(_on_buffers, node, written := _written(node))
    types = result_types(node, operands)
    return buffer_callback(run, types, input_output_aliases=written)(*operands)

"""oneDNN's fused attention, which it finds in a graph of plain operators. Uses its C interface."""

import ctypes
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from benchmarks.best.problem import Prepared, Problem, aligned
from benchmarks.best.roster import library_file

# From dnnl_graph_types.h and dnnl_common_types.h.
_DATA_TYPES = {"bfloat16": 2, "float32": 3}
_ADD, _MATMUL, _MULTIPLY, _SOFTMAX = 2, 39, 46, 64
_AXIS, _TRANSPOSE_B = 48, 102
_CPU, _IN_ORDER, _STRIDED, _FUSION = 1, 1, 2, 1
_LogicalTensor = c_int64 * 28


def _listed(items: list[Any]) -> tuple[c_size_t, Any]:
    """A count and an array of pointers."""
    pointers = [ctypes.cast(item, c_void_p) for item in items]
    return c_size_t(len(items)), (c_void_p * len(items))(*pointers)


class _Graph:
    def __init__(self) -> None:
        self._library, self._count = ctypes.CDLL(library_file("oneDNN")), 0
        self._handle = self._create("graph_graph", _CPU)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"dnnl_{name}")(*arguments):
            raise RuntimeError(f"dnnl_{name} failed with status {status}")

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        self._call(f"{kind}_create", byref(handle := c_void_p()), *arguments)
        return handle

    def _next_id(self) -> c_size_t:
        self._count += 1
        return c_size_t(self._count)

    def value(self, shape: tuple[int, ...], dtype: str) -> Any:
        layout = _DATA_TYPES[dtype], len(shape), (c_int64 * len(shape))(*shape), _STRIDED, 0
        value = _LogicalTensor()
        self._call("graph_logical_tensor_init_with_dims", value, self._next_id(), *layout)
        return value

    def apply(self, kind: int, inputs: list[Any], output: Any) -> Any:
        """`output`, as the result of an operator."""
        op = self._create("graph_op", self._next_id(), kind, b"")
        for value in inputs:
            self._call("graph_op_add_input", op, value)
        self._call("graph_op_add_output", op, output)
        return op

    def add(self, op: c_void_p, transposes_b: bool = False, axis: int | None = None) -> None:
        if transposes_b:
            self._call("graph_op_set_attr_bool", op, _TRANSPOSE_B, bytes([True]), c_size_t(1))
        if axis is not None:
            self._call("graph_op_set_attr_s64", op, _AXIS, byref(c_int64(axis)), c_size_t(0))
        self._call("graph_add_op", self._handle, op)

    def compiled(self, values: list[Any], arrays: list[np.ndarray]) -> Any:
        """A call of the whole graph, which must fuse into one kernel. The output comes last."""
        self._call("graph_graph_finalize", self._handle)
        self._call("graph_graph_filter", self._handle, _FUSION)
        self._call(
            "graph_graph_get_partitions", self._handle, c_size_t(1), byref(one := c_void_p())
        )
        engine = self._create("engine", _CPU, c_size_t(0))
        kernel = self._create("graph_compiled_partition", one)
        ends = *_listed(values[:-1]), *_listed(values[-1:])
        self._call("graph_partition_compile", one, kernel, *ends, engine)
        tensors = [
            self._create("graph_tensor", value, engine, c_void_p(array.ctypes.data))
            for value, array in zip(values, arrays, strict=True)
        ]
        stream = self._create("stream", engine, _IN_ORDER)
        operands = kernel, stream, *_listed(tensors[:-1]), *_listed(tensors[-1:])
        execute = self._library.dnnl_graph_compiled_partition_execute
        return lambda arrays=arrays: execute(*operands)  # the tensors hold only addresses


def attention(problem: Problem) -> Prepared:
    query, key, value = problem.heads_first(groups=False)
    steps = [(_MULTIPLY, aligned([problem.scale], np.float32))]
    if problem.causal:
        steps.append((_ADD, problem.bias()))
    out, graph = aligned(query), _Graph()
    arrays = [query, key, *(operand for _, operand in steps), value, out]
    values = [graph.value(array.shape, array.dtype.name) for array in arrays]

    shape = (*query.shape[:3], key.shape[2])
    scores = graph.value(shape, "float32")
    graph.add(graph.apply(_MATMUL, values[:2], scores), transposes_b=True)
    for (kind, _), operand in zip(steps, values[2:], strict=False):
        before, scores = scores, graph.value(shape, "float32")
        graph.add(graph.apply(kind, [before, operand], scores))
    weights = graph.value(shape, query.dtype.name)
    graph.add(graph.apply(_SOFTMAX, [scores], weights), axis=-1)
    graph.add(graph.apply(_MATMUL, [weights, values[-2]], values[-1]))
    return Prepared(graph.compiled(values, arrays), lambda _: problem.from_heads_first(out))

"""A call in a Paddle static graph: an op that runs Python, with another for its gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base.data_feeder import convert_dtype
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from framework.base.dtypes import BFLOAT16, Tensor
from framework.base.registry import Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.staged import Node
from framework.runtime.adapter import Adapter
from framework.runtime.autodiff import has_gradient
from framework.runtime.planning import infer

_numbers = itertools.count()  # Paddle registers each op for good, under its name


def _meta(value: Any) -> MetaTensor:
    name = convert_dtype(value.dtype)
    return MetaTensor(value.shape, BFLOAT16 if name == "uint16" else name)


def _add(adapter: Adapter, node: Node, operands: Sequence[Any]) -> list[Any]:
    """The node's results, which have no gradients."""
    layouts = [
        ([-1 if size is None else size for size in meta.shape], getattr(paddle, meta.dtype.name))
        for meta in node.result_metas([*map(_meta, operands)])
    ]
    names = [f"x{number}" for number in range(len(operands))]

    def taking_operands(function: Any) -> Any:
        """Paddle finds an op's tensors by the names of its parameters."""

        def unwrapped(*tensors: Any) -> Any:
            results = function(tensors)
            return tuple(results) if len(results) > 1 else results[0]

        return eval(f"lambda {', '.join(names)}: run({', '.join(names)})", {"run": unwrapped})

    added = paddle.static.register_op(
        taking_operands(lambda tensors: node.run(adapter, tensors)),
        name=f"framework_{node.op.name}_{next(_numbers)}",
        infer_meta=taking_operands(
            lambda _: [paddle.static.MetaTensor(shape=x, dtype=dtype) for x, dtype in layouts]
        ),
        input_names=names,
        output_names=[f"y{number}" for number in range(len(layouts))],
    )(*operands)
    for result in (results := paddle.utils.flatten(added)):
        result.stop_gradient = True
    return results


def _with_gradients(
    adapter: Adapter,
    node: Node,
    gradients: tuple[int, ...],
    operands: list[Any],
    outputs: list[Any],
) -> list[Any]:
    """Copies of a forward node's results, through which gradients reach its operands."""
    op, count, saved = node.op, len(operands), StaticPyLayerContext()

    def forward(*inputs: Any) -> list[Any]:
        saved.save_for_backward(*inputs)
        copies = [*map(paddle.assign, inputs[count:])]
        for position, copy in zip(node.results, copies, strict=True):
            copy.stop_gradient = not has_gradient(op, op.names[position])
        return copies

    def backward(*grads: Any) -> list[Any]:
        inputs = saved.saved_tensor()
        pulling, known = node.backward(gradients, inputs[:count], inputs[count:], grads)
        found = dict(zip(pulling.results, _add(adapter, pulling, known), strict=True))
        return [*map(found.get, node.inputs), *[None] * len(outputs)]

    # Paddle would merge inputs that are one value, and then expect one gradient for them.
    distinct = [
        paddle.assign(x) if any(map(x.is_same, operands[:n])) else x for n, x in enumerate(operands)
    ]
    return paddle.utils.flatten(
        paddle.static.nn.static_pylayer(forward, [*distinct, *outputs], backward)
    )


def _operand(adapter: Adapter, op: Op, position: int, value: Any) -> Tensor:
    if isinstance(value, paddle.pir.Value):
        return value
    return paddle.assign(adapter.admit(op, position, value, lambda x: x))


def call(adapter: Adapter, op: Op, args: list[Any]) -> Any:
    writes = any(args[position] is not None for position in op.forward_positions.written)
    if writes or paddle.get_device() != "cpu":
        raise TypeError(
            f"{op.name}: a Paddle static graph cannot hold a call that writes in place or is on a "
            "GPU; call it in dynamic mode, or give paddle.jit.to_static full_graph=False"
        )
    given = {
        position: _operand(adapter, op, position, args[position])
        for position in op.tensor_positions
        if args[position] is not None
    }
    metas = infer(op, [_meta(given[p]) if p in given else x for p, x in enumerate(args)])
    wanted = [position for position, value in given.items() if not value.stop_gradient]
    node = Node.of(op, metas, bool(wanted and op.backward and paddle.is_grad_enabled()))
    operands = [given[position] for position in node.inputs]
    outputs = _add(adapter, node, operands)
    if node.for_backward:
        outputs = _with_gradients(adapter, node, node.gradients(metas, wanted), operands, outputs)
    return node.result(outputs)

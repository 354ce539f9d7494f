"""The part of a call that `torch.compile` traces as Python. The rest is one node of its graph."""

import sys
from typing import Any

import numpy as np
import torch

from framework.base.registry import HOST_TYPES, OPS, Op, resolve
from framework.interop.torch import custom_ops
from framework.runtime.selection import SDPBackend, backend_name

_NUMBERS = (int, float, list, tuple)


@torch.compiler.assume_constant_result
def _located(path: str) -> tuple[str, str]:
    """The module and name of a function. This runs while tracing, so it may import."""
    function = resolve(path)
    return function.__module__, function.__name__


@torch.compiler.allow_in_graph
def _node(key: str, *args: Any) -> Any:
    # This runs on fake tensors, untraced, so it can register the custom op on first use.
    return custom_ops.custom_op(OPS[key]).call(args)


@torch.compiler.disable(reason="forward mode reads the values of tensors")
def _untraced(op: Op, args: list[Any]) -> Any:
    return custom_ops.custom_op(op).call(op.unpacked(args))


def _factors(given: Any) -> torch.Tensor:
    """In a product a number stays an input of the graph, where `full` would fix its value."""
    if isinstance(given, list | tuple):
        return torch.stack([_factors(number) for number in given])
    return torch.ones((), dtype=torch.float32, device="cpu") * given


def call(op: Op, args: list[Any]) -> Any:
    if torch.autograd.forward_ad._current_level >= 0:
        return _untraced(op, args)
    if op.unpack is not None:
        module, name = _located(op.unpack.func)
        position = op.position[op.unpack.arg]
        args[position], *parts = getattr(sys.modules[module], name)(args[position])
        args += parts
    # A graph would hold an `SDPBackend` as a bare integer.
    args = [backend_name(x) if isinstance(x, SDPBackend) else x for x in args]
    for position in op.tensor_positions:
        if isinstance(args[position], range):
            args[position] = list(args[position])
        elif op.args[position].type == "FloatArray" and type(args[position]) in _NUMBERS:
            args[position] = _factors(args[position])
        elif isinstance(args[position], np.ndarray):
            if op.args[position].type not in HOST_TYPES:
                raise TypeError(f"{op.name}: {op.args[position].name} must be a PyTorch tensor")
            args[position] = torch.as_tensor(args[position])
    return _node(f"{op.function.__module__}.{op.name}", *args)

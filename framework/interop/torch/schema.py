"""An op's arguments in the types that a PyTorch schema has."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from framework.base.registry import TENSOR_TYPES, Arg, Op
from framework.interop.torch.views import TORCH_DTYPES
from framework.runtime.arguments import admit_attribute, admit_tensor, naming

_TYPES = {
    "IntArray": "Tensor",
    "FloatArray": "Tensor",
    "Tensor[]": "bool",  # whether it is given; its tensors go in another list
    "int": "SymInt",
    "int[]": "SymInt[]",
    "Window": "SymInt[]",
}
_OPEN_SIDE = 2**62 + 1  # a list of integers has no None, and no argument can be this large


def parameters(op: Op, args: Iterable[Arg]) -> str:
    written = [output.inplace for output in op.outputs if output.inplace and not output.size]
    written += op.may_write
    return ", ".join(
        _TYPES.get(arg.type, arg.type)
        + (f"(a{written.index(arg.name)}!)" if arg.name in written else "")
        + f"{'?' * arg.optional} {arg.name}"
        for arg in args
    )


def is_symbolic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_symbolic, value))
    return isinstance(value, torch.SymInt)


def _index_tensor(arg: Arg, value: Any) -> torch.Tensor:
    if isinstance(value, torch.SymInt):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    if isinstance(value, list | tuple) and is_symbolic(value):
        return torch.stack([_index_tensor(arg, each) for each in value])
    array: np.ndarray = admit_tensor(arg, value)
    dtype = TORCH_DTYPES.get(array.dtype)
    return torch.tensor(array.tolist(), dtype=dtype, device="cpu").reshape(array.shape)


def _attribute(arg: Arg, value: Any) -> Any:
    if arg.type == "Window" and is_symbolic(value):
        value = value if isinstance(value, list | tuple) else (value, value)
    elif not (arg.type in ("int", "int[]") and is_symbolic(value)):
        value = admit_attribute(arg, bool(value) if isinstance(value, torch.SymBool) else value)
    if arg.type == "Window" and value is not None:
        return [_OPEN_SIDE if side is None else side for side in value]
    return value


def encode(op: Op, args: Sequence[Any]) -> list[Any]:
    """Symbolic integers stay symbolic."""
    values = []
    with naming(op):
        for arg, value in zip(op.args, args, strict=True):
            if arg.type not in TENSOR_TYPES:
                value = _attribute(arg, value)
            elif not isinstance(value, torch.Tensor) and not (value is None and arg.optional):
                if arg.type == "Tensor":
                    admit_tensor(arg, value)
                value = _index_tensor(arg, value)
            values.append(value)
    return values


def decode(op: Op, values: Sequence[Any]) -> list[Any]:
    def attribute(arg: Arg, value: Sequence[Any]) -> tuple[Any, ...]:
        is_window = arg.type == "Window"
        return tuple(None if is_window and type(x) is int and x == _OPEN_SIDE else x for x in value)

    return [
        attribute(arg, value) if isinstance(value, list | tuple) else value
        for arg, value in zip(op.args, values, strict=True)
    ]

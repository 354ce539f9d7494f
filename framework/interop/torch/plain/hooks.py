"""A hook's score expression on PyTorch tensors. `base.hooks` lists the names that it may use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.base.hooks import BoundHook
from framework.interop.torch.plain.memory import Memories

_AS_IN_TORCH = ("exp", "tanh", "sin", "cos", "floor", "absolute", "minimum", "maximum", "where")
_RENAMED = {
    "plus": "add",
    "minus": "sub",
    "times": "mul",
    "both": "logical_and",
    "either": "logical_or",
    "negate": "logical_not",
}


def _of_positives(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Elsewhere it has no slope, so that a branch which is not taken adds no NaN."""
    return lambda x: function(x.where(x > 0, 1)).where(x > 0, function(x.detach()))


def _dividing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x, y.where(y != 0, 1)).where(y != 0, 0)


def _at(tensor: Tensor, *indices: Tensor) -> Tensor:
    """Indices pick along the first axes, and broadcast."""
    place = indices[0].new_zeros(())
    for index, size in zip(indices, tensor.shape, strict=False):
        place = place * size + index.clamp(0, size - 1)
    rows = tensor.flatten(0, len(indices) - 1).index_select(0, place.reshape(-1))
    return rows.reshape((*place.shape, *rows.shape[1:]))


def hooked(
    memories: Memories, hook: BoundHook, score: Tensor, visible: Tensor, **positions: Tensor
) -> Tensor:
    real, program = score.dtype, hook.code.score
    assert program is not None

    def where_visible(x: Tensor) -> Tensor:
        """An expression's slope need not be finite at a hidden key."""
        return x.where(visible, x.detach()) if x.is_floating_point() else x

    def tensor(x: Any) -> Tensor:
        dtype = real if isinstance(x, float) else None
        return x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype, device=score.device)

    def on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: function(*map(tensor, args))

    functions = {
        **{name: getattr(torch, _RENAMED.get(name, name)) for name in (*_AS_IN_TORCH, *_RENAMED)},
        **{name: _of_positives(getattr(torch, name)) for name in ("log", "log2", "sqrt")},
        "floordiv": _dividing(torch.floor_divide),
        "mod": _dividing(torch.remainder),
        "real": lambda x: x.to(real),
        "trunc": lambda x: x.nan_to_num().clamp(-(2.0**62), 2.0**62).long(),
        "infinity": lambda: tensor(torch.inf),
        "at": lambda *args: where_visible(_at(*args)),
        "among": lambda *args: (_at(*args[:-1]) == args[-1][..., None]).any(-1),
    }
    names: dict[str, Any] = {name: on_tensors(function) for name, function in functions.items()}
    names |= {"true": True, "false": False, "extent": lambda x, axis: x.shape[axis]}
    names |= {f"real{number}": tensor(float(x)) for number, x in enumerate(hook.reals)}
    names |= {f"int{number}": tensor(int(x)) for number, x in enumerate(hook.ints)}
    for number, (spec, view) in enumerate(zip(hook.code.tensors, hook.tensors, strict=True)):
        names[f"tensor{number}"] = memories.read(view).to(real if spec.is_real else torch.int64)
    names |= positions | {"score": where_visible(score)}
    for name, expression in (*program.steps, ("score", program.results[0])):
        names[name] = eval(expression, names)  # codegen printed this from allow-listed nodes
    return tensor(names["score"])

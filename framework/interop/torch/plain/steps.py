"""The twins of `math`'s steps. Each takes the program's memories, and then that step's operands."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from framework.base.dtypes import ACCUMULATOR, is_float
from framework.base.view import View
from framework.interop.torch.plain import attention
from framework.interop.torch.plain.memory import Memories, views_in
from framework.interop.torch.views import TORCH_DTYPES
from framework.kernels import program
from framework.kernels.dropout import kept
from framework.kernels.lowering.rotation import Rotation
from framework.kernels.lowering.step import GELU, IDENTITY, RELU, Step
from framework.kernels.lowering.varlen import scales_by_row
from framework.kernels.math import attention as math_attention
from framework.kernels.math import block, merge, rotation, sparse, step

Twin = Callable[..., None]
_ACTIVATIONS: dict[int, Any] = {IDENTITY: lambda x: x, RELU: torch.relu, GELU: functional.gelu}


def _reals(memories: Memories, like: View, *views: View | None) -> list[Any]:
    real = TORCH_DTYPES[ACCUMULATOR[like.dtype]]
    return [view and memories.read(view).to(real) for view in views]


def _copy(memories: Memories, target: View, source: View | int) -> None:
    memories.write(target, memories.read(source))


def _derive(memories: Memories, function: Callable[..., Any], target: View, *args: Any) -> None:
    memories.write(target, *memories.on_host(lambda *arrays: [function(*arrays)], *args))


def _matmul(memories: Memories, a: View, b: View, out: View) -> None:
    memories.write(out, torch.matmul(*_reals(memories, out, a, b)))


def _step(memories: Memories, step: Step) -> None:
    """Only what has a backward: no gate, SiLU, RMSNorm or gain on the residual."""
    given = step.x, step.residual, *step.parameters
    x, residual, bias, scale, shift = _reals(memories, step.x, *given)
    x = _ACTIVATIONS[step.activation](x if bias is None else x + bias)
    if step.dropout is not None:
        grid = 1, 1, x.shape[0], x.shape[1]
        (is_kept,) = memories.on_host(lambda dropout: kept(np, dropout, grid)[0], step.dropout)
        x = x.where(is_kept, 0)
    x = x * step.gain if residual is None else x * step.gain + residual
    if step.norm is not None:
        x = x - x.mean(1, keepdim=True)
        x = x * (x.square().mean(1, keepdim=True) + step.norm.epsilon).rsqrt()
    x = x if scale is None else x * scale
    memories.write(step.out, x if shift is None else x + shift)


def _merge(memories: Memories, *views: View) -> None:
    *given, out, lse = views
    out_a, lse_a, out_b, lse_b = _reals(memories, lse, *given)
    top = torch.maximum(lse_a, lse_b).detach()
    a, b = ((x - top.where(top != -torch.inf, 0)).exp() for x in (lse_a, lse_b))
    total = (a + b).where(top != -torch.inf, 1)
    memories.write(out, out_a * (a / total).mT[..., None] + out_b * (b / total).mT[..., None])
    memories.write(lse, top + total.log())


def _rotate(memories: Memories, turning: Rotation) -> None:
    """Only what has a backward: whole tensors, with no bias or cache."""
    for part in turning.busy_parts:
        (x,) = _reals(memories, part.source, part.source)
        cos, sin, partner = memories.on_host(rotation.factors, turning)
        width = len(partner)
        turned = x[..., :width] * cos + x[..., partner] * sin
        memories.write(part.target, torch.cat([turned.to(x.dtype), x[..., width:]], -1))


_TWINS: dict[Any, Twin] = {
    math_attention.forward: attention.dense,
    sparse.forward: attention.patterned,
    merge.forward: _merge,
    rotation.forward: _rotate,
    step.forward: _step,
    block.matmul: _matmul,
    program.store: _copy,
}


def twin_of(function: Any, operands: tuple[Any, ...]) -> Any:
    """None if the step has none."""
    if function is program.store_result:  # what follows from indices and scales is a constant
        reads_floats = any(is_float(view.dtype) for view in views_in(operands[2:]))
        return _derive if not reads_floats or operands[0] is scales_by_row else None
    return _TWINS.get(function)

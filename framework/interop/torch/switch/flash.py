"""PyTorch's fused CPU attention, forward and backward. Either may be ours while the other is not.

Compiled graphs rely on the results' strides, so those are exactly PyTorch's.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from framework.base.dtypes import FLOAT32
from framework.base.registry import Arg, Function, Kernels, Op, Output, lookup
from framework.base.view import View
from framework.infermeta import checks
from framework.infermeta.heads import attention_heads
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop import switch
from framework.interop.torch.library import TORCH
from framework.interop.torch.switch import limits
from framework.kernels.lowering import attention
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder
from framework.runtime.selection import in_force, policy_of

_SDPA = lookup("scaled_dot_product_attention")


class IrregularError(Exception):
    """PyTorch's own kernel is to run the call, or to word the error."""


def check(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    mask: MetaTensor | None,
    causal: bool,
    scale: float | None,
    out: MetaTensor,
    lse: MetaTensor,
) -> tuple[MetaTensor, MetaTensor]:
    try:
        checks.mask("mask", mask, attention_heads(query, key, value).scores)
        checks.agree("head size", query=query.shape[3], value=value.shape[3])
        checks.finite("scale", scale)
    except (TypeError, ValueError) as error:
        raise IrregularError from error
    if mask is not None and (mask.ndim not in (2, 4) or mask.dtype not in (query.dtype, FLOAT32)):
        raise IrregularError
    return out, lse


def lower(
    program: Builder,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    causal: bool,
    scale: float | None,
    out: View,
    lse: View,
) -> Problem:
    out = out.swapaxes(1, 2)
    problem = attention.sdpa(program, query, key, value, mask, 0.0, causal, scale, out, None, None)
    problem.lse = lse
    return problem


# `attention` into tensors that PyTorch has laid out, which saves copying its results there.
_ARGS = (
    *(Arg(name, "Tensor") for name in ("query", "key", "value")),
    *(Arg("mask", "Tensor", True), Arg("causal", "bool"), Arg("scale", "float", True)),
    *(Arg(name, "Tensor") for name in ("new_out", "new_lse")),
)
_NAMES = tuple(arg.name for arg in _ARGS)
_INTO = Op(
    _SDPA.name,
    _ARGS,
    (Output("out", inplace="new_out"), Output("lse", inplace="new_lse")),
    Function(f"{__name__}:check", _NAMES),
    Kernels("attention", _NAMES[:-2], lower=f"{__name__}:lower", lower_builds=True),
    data_type="query",
    head_size=("query",),
    growing=(("key", 1), ("value", 1), ("mask", 3)),
)
_INTO.forward_positions = _INTO.forward_positions._replace(written=())  # new, so not marked


def _objection(
    query: Tensor, key: Tensor, value: Tensor, rate: float, gains: Callable[..., bool]
) -> str | None:
    if not query.ndim == key.ndim == value.ndim == 4 or rate:
        return limits.IRREGULAR
    if not gains(query, key):
        return limits.SMALL
    return None if query.dtype in limits.DTYPES else limits.dtype_reason(query.dtype)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | str:
    if reason := _objection(query, key, value, dropout_p, limits.forward_gains):
        return reason
    batch, heads, rows, _ = query.shape
    real = torch.float64 if query.dtype is torch.float64 else torch.float32
    out = torch.empty_like(query)
    lse = query.new_empty_strided((batch, heads, rows), (rows * heads, 1, heads), dtype=real)
    inputs = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    try:
        switch.take(TORCH.result, _INTO, [*inputs, attn_mask, is_causal, scale, out, lse])
    except IrregularError:
        return limits.IRREGULAR
    if attn_mask is not None:  # for a row that sees no key, PyTorch's backward expects 0
        lse.nan_to_num_(math.nan, math.inf, 0.0)
    return out, lse


def _gradients(args: list[object], saved: list[Tensor], out_grad: Tensor) -> dict[str, Tensor]:
    policy = policy_of(("mem_efficient",), in_force.get().precision)
    values = [*args, *saved, None, out_grad, None, None]
    return TORCH.backward(_SDPA, values, policy, ("query", "key", "value"))


def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...] | str:
    if reason := _objection(query, key, value, dropout_p, limits.backward_gains):
        return reason
    if (query.shape[0], key.shape[:2]) != (key.shape[0], value.shape[:2]):
        return limits.IRREGULAR
    *inputs, out, grad_out = (x.transpose(1, 2) for x in (query, key, value, out, grad_out))
    # Measured from the log-sum-exp, a row's weights have a total of 1.
    state = torch.constant_pad_nd(logsumexp.unsqueeze(3), (0, 1), 1.0).contiguous()
    args = _SDPA.bind(*inputs, attn_mask, is_causal=is_causal, scale=scale)
    found = switch.at_its_precision(_gradients, args, [out, state], grad_out)
    return tuple(grad.transpose(1, 2) for grad in found.values())

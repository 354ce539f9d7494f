"""The inference path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

It is one ATen op, with both projections, which never reaches PyTorch's attention function.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear

from framework.base.registry import lookup
from framework.interop import switch
from framework.interop.torch.library import TORCH
from framework.interop.torch.switch import limits

Tensor = torch.Tensor
_ATTENTION = lookup("attention")


def _objection(
    inputs: tuple[Tensor, ...], size: int, heads: int, weights: tuple[Tensor, ...]
) -> str | None:
    query, key, value = inputs
    if query.dtype not in limits.DTYPES:
        return limits.dtype_reason(query.dtype)
    shapes = [(3 * size, size), (3 * size,), (size, size), (size,)]
    is_regular = (
        query is key is value
        and heads > 0
        and size % heads == 0
        and [x.shape for x in weights] == shapes
        and all(x.dtype is query.dtype for x in weights)
    )
    return None if is_regular else limits.IRREGULAR


def _attend(qkv: Tensor, heads: int, **options: Any) -> Any:
    """Outside autograd, which is above this op."""
    parts = qkv.view(*qkv.shape[:-1], 3, heads, -1).unbind(-3)
    return switch.take(TORCH.result, _ATTENTION, _ATTENTION.bind(*parts, **options))


def _kept(mask: Tensor, mask_type: int | None, batch: int, heads: int, rows: int) -> Tensor | None:
    """In this op any value but 0 hides. None if the mask is not what its type says."""
    forms = {0: (rows, rows), 1: (batch, rows), 2: (batch, heads, rows, rows)}
    if mask_type not in forms or mask.shape != forms[mask_type]:
        return None
    kept = mask[tuple(slice(None if stride else 1) for stride in mask.stride())].logical_not()
    return kept[:, None, None] if mask_type == 1 else kept


def _module_kernel(attend: Callable[..., Tensor | str]) -> Callable[..., Any]:
    def kernel(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        embed_dim: int,
        num_head: int,
        qkv_weight: Tensor,
        qkv_bias: Tensor,
        proj_weight: Tensor,
        proj_bias: Tensor,
        mask: Tensor | None = None,
        need_weights: bool = True,
        average_attn_weights: bool = True,
        mask_type: int | None = None,
    ) -> tuple[Tensor, None] | str:
        if need_weights:
            return "need_weights is True"
        if query.ndim != 3 or query.size(2) != embed_dim:
            return limits.IRREGULAR
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        out = attend((query, key, value), embed_dim, num_head, weights, mask, mask_type)
        return out if isinstance(out, str) else (out, None)

    return kernel


@_module_kernel
def dense(
    inputs: tuple[Tensor, ...],
    size: int,
    heads: int,
    weights: tuple[Tensor, ...],
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor | str:
    batch, rows, _ = (x := inputs[0]).shape
    if batch * rows * rows * size < limits.LEAST_MODULE_WORK:
        return limits.SMALL
    if reason := _objection(inputs, size, heads, weights):
        return reason
    if mask is None:
        out = _attend(linear(x, *weights[:2]), heads)
    elif (kept := _kept(mask, mask_type, batch, heads, rows)) is None:
        return limits.IRREGULAR
    else:
        out, lse = _attend(linear(x, *weights[:2]), heads, mask=kept, return_lse=True)
        if (is_blind := lse.isneginf()).any():  # in this op, a row that sees no key is NaN
            out.masked_fill_(is_blind.transpose(1, 2).unsqueeze(3), math.nan)
    return linear(out.flatten(2), *weights[2:])


@_module_kernel
def nested(
    inputs: tuple[Tensor, ...],
    size: int,
    heads: int,
    weights: tuple[Tensor, ...],
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor | str:
    """`nn.TransformerEncoder` turns a padded batch into this."""
    if mask is not None or not (x := inputs[0]).is_nested or not x.is_contiguous():
        return limits.IRREGULAR
    shapes = x._nested_tensor_size()
    lengths = shapes[:, 0].tolist()
    if sum(n * n for n in lengths) * size < limits.LEAST_MODULE_WORK:
        return limits.SMALL
    if reason := _objection(inputs, size, heads, weights):
        return reason
    bounds = [0, *itertools.accumulate(lengths)]
    tokens = x.values()[: bounds[-1] * size].view(-1, size)
    out = _attend(linear(tokens, *weights[:2]), heads, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    layout = shapes, x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(linear(out.flatten(1), *weights[2:]).flatten(), *layout)

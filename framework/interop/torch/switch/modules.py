"""The inference path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

It is one ATen op, with both projections, which never reaches PyTorch's attention function.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from framework.base.registry import lookup
from framework.interop import switch
from framework.interop.torch.library import TORCH
from framework.interop.torch.switch import limits

_ATTENTION = lookup("attention")


class _Call(NamedTuple):
    inputs: tuple[Tensor, ...]  # query, key and value; or one tensor, if it is all three
    size: int
    heads: int
    weights: tuple[Tensor, ...]  # the weight and the bias before attention, and those after it
    mask: Tensor | None
    mask_type: int | None

    def objection(self, work: int) -> str | None:
        if work < limits.LEAST_MODULE_WORK:
            return limits.SMALL
        if not torch.backends.cuda.flash_sdp_enabled():  # the CPU's flag too
            return limits.TURNED_OFF
        if (dtype := self.inputs[0].dtype) not in limits.DTYPES:
            return limits.dtype_reason(dtype)
        size, heads = self.size, self.heads
        shapes = [(3 * size, size), (3 * size,), (size, size), (size,)]
        is_regular = (
            heads > 0
            and size % heads == 0
            and [x.shape for x in self.weights] == shapes
            and all(x.dtype is dtype for x in (*self.inputs, *self.weights))
        )
        return None if is_regular else limits.IRREGULAR

    def attend(self, rows: Sequence[Tensor], **options: Any) -> Any:
        """`rows` stand for the inputs. Autograd is above this op, so there is none here."""
        weight, bias = self.weights[:2]
        if len(rows) == 1:
            parts = linear(rows[0], weight, bias).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        else:
            projected = map(linear, rows, weight.chunk(3), bias.chunk(3))
            parts = [x.unflatten(-1, (self.heads, -1)) for x in projected]
        return switch.take(TORCH.result, _ATTENTION, _ATTENTION.bind(*parts, **options))

    def project(self, out: Tensor) -> Tensor:
        return linear(out.flatten(-2), *self.weights[2:])


def _kernel(run: Callable[[_Call], Tensor | str]) -> Callable[..., tuple[Tensor, None] | str]:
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
        # The modules pass one tensor three times, but autocast converts each apart.
        inputs = (query,) if query is key is value else (query, key, value)
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        out = run(_Call(inputs, embed_dim, num_head, weights, mask, mask_type))
        return out if isinstance(out, str) else (out, None)

    return kernel


@_kernel
def dense(call: _Call) -> Tensor | str:
    batch, rows, size = shape = call.inputs[0].shape
    if reason := call.objection(batch * rows * rows * size):
        return reason
    if any(x.shape != shape for x in call.inputs[1:]):
        return limits.IRREGULAR
    if (mask := call.mask) is None:
        return call.project(call.attend(call.inputs))
    forms = [(0, (rows, rows)), (1, (batch, rows)), (2, (batch, call.heads, rows, rows))]
    if (call.mask_type, mask.shape) not in forms:
        return limits.IRREGULAR
    # In this op any value but 0 hides, and a row that sees no key is NaN.
    kept = mask[tuple(slice(None if stride else 1) for stride in mask.stride())].logical_not()
    kept = kept[:, None, None] if call.mask_type == 1 else kept
    out, lse = call.attend(call.inputs, mask=kept, return_lse=True)
    if (is_blind := lse.isneginf()).any():
        out.masked_fill_(is_blind.mT.unsqueeze(3), math.nan)
    return call.project(out)


@_kernel
def nested(call: _Call) -> Tensor | str:
    """`nn.TransformerEncoder` turns a padded batch into this."""
    query, *others = call.inputs
    if call.mask is not None or not all(x.is_nested and x.is_contiguous() for x in call.inputs):
        return limits.IRREGULAR
    shapes = query._nested_tensor_size()
    lengths = shapes[:, 0].tolist()
    if reason := call.objection(sum(n * n for n in lengths) * call.size):
        return reason
    if not all(x._nested_tensor_size().equal(shapes) for x in others):
        return limits.IRREGULAR
    bounds = [0, *itertools.accumulate(lengths)]
    tokens = [x.values()[: bounds[-1] * call.size].view(-1, call.size) for x in call.inputs]
    out = call.project(call.attend(tokens, cu_seqlens_q=bounds, cu_seqlens_k=bounds))
    layout = shapes, query._nested_tensor_strides(), query._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(out.flatten(), *layout)

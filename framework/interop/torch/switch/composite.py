"""What PyTorch's fused kernel does not take, and it would run as matrix products.

That is dropout, a mask that wants a gradient, other ranks, broadcasting, and a value's own size.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from framework.infermeta.checks import broadcasts
from framework.interop import switch
from framework.interop.torch.adapter import PLAIN_TYPES
from framework.interop.torch.switch import limits
from framework.ops import scaled_dot_product_attention

Shape = tuple[int, ...]


class _Weights(Tensor):
    """The op's second result. PyTorch's attention drops it, so it is computed only if used."""

    compute: Callable[[], Tensor]
    built: Tensor | None = None

    def full(self) -> Tensor:
        if self.built is None:
            self.built = self.compute()
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.full, (args, kwargs or {}))
        return func(*args, **kwargs)


def _objection(tensors: list[Tensor]) -> str | None:
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or forward_ad._current_level >= 0
        or any(type(x) not in PLAIN_TYPES for x in tensors)
    ):
        return "matrix products that are compiled, transformed or on a tensor subclass"
    if not all(x.is_cpu and x.layout is torch.strided and not x.is_nested for x in tensors):
        return "not dense tensors on the CPU"
    if not torch.backends.cuda.flash_sdp_enabled():  # the CPU's flag too
        return limits.TURNED_OFF
    query, key, value, *mask = tensors
    if min(query.ndim, key.ndim, value.ndim) < 2 or torch.is_autocast_enabled("cpu"):
        return limits.IRREGULAR
    if query.numel() * key.shape[-2] < limits.LEAST_COMPOSITE_WORK:
        return limits.SMALL
    if query.dtype not in limits.DTYPES:
        return limits.dtype_reason(query.dtype)
    is_regular = (
        query.dtype == key.dtype == value.dtype
        and (key.shape[-1], key.shape[-2]) == (query.shape[-1], value.shape[-2])
        and key.numel() * value.numel()
        and all(x.dtype in (query.dtype, torch.float32) for x in mask)
    )
    return None if is_regular else limits.IRREGULAR


def _leading_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Shape, Shape] | None:
    """Those of the query and of the key once they are broadcast, or None if they cannot be."""
    shapes, key_heads = [x.shape[:-2] for x in (query, key, value)], None
    if enable_gqa:
        if not all(shapes) or shapes[1][-1] != shapes[2][-1] or shapes[0][-1] % shapes[1][-1]:
            return None
        key_heads = shapes[1][-1]
        shapes[1:] = ((*shape[:-1], 1) for shape in shapes[1:])
    try:
        of_scores, of_keys = np.broadcast_shapes(*shapes[:2]), np.broadcast_shapes(*shapes[1:])
        of_out = np.broadcast_shapes(of_scores, of_keys)
    except ValueError:
        return None
    if mask is not None and not broadcasts(mask.shape, (*of_scores, query.size(-2), key.size(-2))):
        return None
    return of_out, (*of_out[:-1], key_heads or (of_keys or (1,))[-1])


def _length_first(tensor: Tensor, leading: Shape) -> Tensor:
    rows = tensor.shape[-2:]
    return tensor.expand(*leading, *rows).reshape(-1, (leading or (1,))[-1], *rows).transpose(1, 2)


def _contiguous(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()


def _attend(tensors: list[Tensor], axes: tuple[Shape, Shape], **options: Any) -> Tensor:
    """Autograd saves copies, so that later edits in place stay as harmless as in PyTorch."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        tensors = [x.clone() for x in tensors]
        for x in tensors[0], tensors[2]:  # PyTorch's gradients of these two may be viewed flat
            if x.requires_grad:
                x.register_hook(_contiguous)
    (query, key, value, *masks), (leading, of_keys) = tensors, axes
    for mask in masks:
        if len(leading) > 2 and mask.ndim > 3:
            mask = mask.expand(*leading[:-1], -1, -1, -1).flatten(0, -4)
        options["attn_mask"] = mask
    inputs = map(_length_first, (query, key, value), (leading, of_keys, of_keys))
    out = scaled_dot_product_attention(*inputs, **options).transpose(1, 2)
    result = out.new_empty((*leading, *out.shape[2:]))
    return result.copy_(out.view(result.shape))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor] | str:
    masks = [] if attn_mask is None else [attn_mask]
    if reason := _objection([query, key, value, *masks]):
        return reason
    axes = _leading_axes(query, key, value, attn_mask, enable_gqa)
    is_regular = 0 <= dropout_p <= 1 and math.isfinite(scale or 0) and dropout_mask is None
    if axes is None or not is_regular or (is_causal and masks):
        return limits.IRREGULAR
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    random_state = torch.get_rng_state()

    def compute_weights() -> Tensor:
        identity = torch.eye(key.shape[-2], dtype=key.dtype, device=key.device)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            return _attend([query, key, identity, *masks], axes, **options)

    weights = query.new_empty(0).as_subclass(_Weights)
    weights.compute = compute_weights
    return switch.take(_attend, [query, key, value, *masks], axes, **options), weights

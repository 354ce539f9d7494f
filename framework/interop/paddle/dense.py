"""The attention that Paddle can run on a CPU too. It is taken where our result means the same."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.nn.layer.transformer import _convert_attention_mask

from framework import ops
from framework.base.dtypes import Tensor
from framework.interop.switch import take

STATIC = "it is in a static graph"
ON_GPU = "Paddle has a kernel for this device, and ours has not been measured against it"
_UNUSUAL = "its arguments broadcast, are empty, or are refused by Paddle"
_WEIGHTS = "it returns the attention weights"
_HALVES = (paddle.float16, paddle.bfloat16)
_FLOATS = (paddle.float32, paddle.float64, *_HALVES)


class Leave(Exception):
    """The call stays with Paddle, for the reason that is given. Nothing of it has run yet."""


def require_dynamic(tensor: Any) -> None:
    if not paddle.in_dynamic_mode():
        raise Leave(STATIC)
    if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense() or tensor.is_dist():
        raise Leave("a tensor is distributed, or is not a dense Paddle tensor")


def _require_plain(*tensors: Any) -> None:
    for tensor in tensors:
        require_dynamic(tensor)
        if not tensor.place.is_cpu_place():
            raise Leave(ON_GPU)
    if paddle.framework.core._is_eager_prim_enabled() and paddle.is_grad_enabled():
        raise Leave("Paddle's primitive mode gives it second derivatives")


def _fits(qkv: Sequence[Tensor], mask: Tensor | None, dropout: Any) -> bool:
    """Whether our op takes this query, key and value, of rank 3 or 4."""
    (query, key, value), shapes = qkv, [(*x.shape,) for x in qkv]
    if {*map(len, shapes)} not in ({3}, {4}) or any(0 in shape for shape in shapes):
        return False
    (*batch, rows, heads, size), (*key_batch, keys, key_heads, key_size) = shapes[:2]
    scores, spans = (*(batch or [1]), heads, rows, keys), () if mask is None else (*mask.shape,)
    return (
        (batch, size, shapes[2][:-1]) == (key_batch, key_size, shapes[1][:-1])
        and heads % key_heads == 0
        and (dtype := query.dtype) in _FLOATS
        and key.dtype == dtype == value.dtype
        and (mask is None or mask.dtype in (paddle.bool, dtype, paddle.float32, *_HALVES))
        and len(spans) <= 4
        and all(given in (1, full) for given, full in zip(spans[::-1], scores[::-1], strict=False))
        and isinstance(dropout, int | float)
        and 0 <= dropout < 1
    )


def _editable(out: Tensor) -> Tensor:
    """Our backward reads the result and Paddle's does not, so its callers may write into it."""
    return out if out.stop_gradient else out.clone()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    training: bool,
    backend: str | None,
    scale: float | None,
    enable_gqa: bool,
    name: str | None,
) -> Tensor:
    mask = None if is_causal else attn_mask  # Paddle drops it, and also a scale of 0
    _require_plain(query, key, value, *(() if mask is None else (mask,)))
    if (
        not _fits((query, key, value), mask, dropout_p)
        or not (enable_gqa or query.shape[-2] == key.shape[-2])
        or not (isinstance(scale, int | float | None) and math.isfinite(scale or 0))
    ):
        raise Leave(_UNUSUAL)
    options = dropout_p, bool(is_causal), bool(training), None, scale or None
    return _editable(take(ops.scaled_dot_product_attention, query, key, value, mask, *options))


def _flash(op: Any, given: tuple[Tensor, ...], parts: Any, *options: Any, **named: Any) -> Any:
    """`parts` gives query, key and value, from the op's own tensors."""
    _require_plain(*given)
    dropout, causal, return_softmax = options
    if given[0].dtype not in _HALVES:  # which Paddle cannot run
        if return_softmax:
            raise Leave(_WEIGHTS)
        if named.get("softmax_scale") is not None or named["rng_name"]:
            raise Leave("Paddle ignores softmax_scale and rng_name on a CPU")
        if given[0].ndim != 4 + (len(given) == 1) or not _fits(parts(*given), None, dropout):
            raise Leave(_UNUSUAL)
    named |= {"training": bool(named["training"]), "name": None}
    out, weights = take(op, *given, dropout, bool(causal), bool(return_softmax), **named)
    return _editable(out), weights


def flash_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
    return _flash(ops.flash_attention, (query, key, value), lambda *x: x, *rest, **named)


def flash_attn_qkvpacked(qkv: Tensor, *rest: Any, **named: Any) -> Any:
    def parts(qkv: Tensor) -> tuple[Tensor, ...]:
        """A head of queries, if there is one, stands for all three."""
        return (qkv.detach()[:, :, 0] if qkv.shape[2] > 2 else paddle.empty([0]),) * 3

    return _flash(ops.flash_attn_qkvpacked, (qkv,), parts, *rest, **named)


def multi_head_attention(
    layer: Any, query: Tensor, key: Any, value: Any, attn_mask: Tensor | None, cache: Any
) -> Any:
    """`MultiHeadAttention.forward`. The function that it calls is taken or left in its turn."""
    _require_plain(query)
    if layer.need_weights:
        raise Leave(_WEIGHTS)
    key, value = (query if x is None else x for x in (key, value))
    query, key, value, *cache = layer._prepare_qkv(query, key, value, cache)
    out = paddle.nn.functional.scaled_dot_product_attention(
        *(x.transpose([0, 2, 1, 3]) for x in (query, key, value)),
        _convert_attention_mask(attn_mask, query.dtype),
        layer.dropout or 0.0,
        training=layer.training,
        scale=layer.head_dim**-0.5,
    )
    out = layer.out_proj(out.reshape([0, 0, out.shape[2] * out.shape[3]]))
    return (out, *cache) if cache else out

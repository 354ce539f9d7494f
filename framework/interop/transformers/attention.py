"""One call of a transformers attention layer, as `framework.attention`."""

from typing import Any

import torch

from framework.interop.transformers.lazy_mask import Band, LazyMask
from framework.interop.transformers.paged import attend
from framework.interop.transformers.weights import attend_with_weights
from framework.ops import attention

_REFUSED = {
    "head_mask": "the weights are never built",
    "block_indices": "a selection of key blocks is not supported",
    "cache": "this release's continuous batching is not supported",
}


def _refuse(name: str, reason: str) -> None:
    raise ValueError(
        f'attn_implementation="framework" cannot take {name}, as {reason}; '
        'use attn_implementation="eager"'
    )


def _band_from_flags(
    module: torch.nn.Module, queries: int, is_causal: bool | None, window: int | None
) -> Band:
    """What a layer means by no mask. As in `sdpa`, one query is the newest; more start at 0."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    reach = None if window is None else window - 1
    if not is_causal and reach is None:
        return Band()
    return Band(reach, 0 if is_causal else reach, None if queries == 1 else 0)


def _both(first: torch.Tensor | None, second: torch.Tensor) -> torch.Tensor:
    """Two masks, each bool or additive, as one."""
    if first is None:
        return second
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else _both(second, first)
    return first.where(second, -torch.inf) if second.dtype == torch.bool else first + second


def _same_sequence(query: torch.Tensor, key: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """The mask for sequences that are packed into one row."""
    if query.shape[0] != 1 or query.shape[2] != key.shape[2]:
        _refuse("cu_seq_lens_q", "it needs a batch of 1 with as many keys as queries")
    rows = torch.arange(query.shape[2], device=query.device)
    of_query, of_key = (
        torch.bucketize(rows, options[name].to(rows.device), right=True)
        for name in ("cu_seq_lens_q", "cu_seq_lens_k")
    )
    return of_query[:, None] == of_key


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | torch.Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes `[batch, heads, length, head size]`, and gives `[batch, length, heads, head size]`.

    As in eager attention, a mask says it all: `is_causal` and `sliding_window` apply without one.
    `s_aux` has one sink for each head, and `sinks` one for each query, `[batch, heads, length, 1]`.
    """
    for name, reason in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
            _refuse(name, reason)

    if isinstance(scaling, torch.Tensor):  # it may be learned
        query, scaling = (query * scaling).to(query.dtype), 1.0
    if "write_index" in options:
        if not (attention_mask is position_bias is sinks is None):
            _refuse("a mask, a bias or a sink for each query", "continuous batching packs the keys")
        if options.get("output_attentions"):
            _refuse("output_attentions", "continuous batching never builds the weights")
        named = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
        return attend(query, key, value, sliding_window, options, **named), None

    mask, band = attention_mask, Band()
    if mask is None:
        if options.get("indices") is not None:
            _refuse("indices", "the keys that they select must also be given as a mask")
        band = _band_from_flags(module, query.shape[2], is_causal, sliding_window)
    elif isinstance(mask, LazyMask):
        if mask.built is None and mask.shape[2:] == (query.shape[2], key.shape[2]):
            band, mask = mask.band, mask.keep if mask.keep.ndim else None
        else:
            mask = mask.full()
    if options.get("cu_seq_lens_q") is not None:
        mask = _both(mask, _same_sequence(query, key, options))
    if position_bias is not None:
        mask = _both(mask, position_bias)
    if query.shape[0] != key.shape[0]:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    if options.get("output_attentions"):
        mask = _both(mask, band.keeps(query.shape[2], key.shape[2], query.device))
        logits = [] if s_aux is None else [s_aux[:, None, None]]
        logits += [] if sinks is None else [sinks]
        return attend_with_weights(query, key, value, mask, scaling, softcap, logits, dropout)

    result = attention(
        *(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)),
        mask=mask,
        causal=band.right == 0,
        scale=scaling,
        window=None if band.left is None and not band.right else (band.left, band.right),
        softcap=softcap,
        sinks=s_aux,
        q_offset=band.offset,
        dropout_p=dropout,
        return_lse=sinks is not None,
    )
    if sinks is None:
        return result, None
    out, lse = result
    share = torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)
    return (out * share).to(out.dtype), None

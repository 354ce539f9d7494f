"""Attention with its weights in memory, for `output_attentions`."""

import torch
from torch import Tensor


def attend_with_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: list[Tensor],
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The output follows from the weights that are returned, so that they have gradients.

    Inputs are heads first. Each of `sinks` broadcasts to `[batch, heads, queries, 1]`.
    """
    real = torch.promote_types(query.dtype, torch.float32)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    scores = (query.to(real) @ key.to(real).mT).to(real) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    logits = torch.cat([scores, *(sink.expand(*scores.shape[:3], 1) for sink in sinks)], 3)
    is_blind = logits.isneginf().all(3, keepdim=True)  # such a row is zero
    weights = logits.masked_fill(is_blind, 0).softmax(3).masked_fill(is_blind, 0)
    weights = torch.nn.functional.dropout(weights[..., : key.shape[2]].to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights

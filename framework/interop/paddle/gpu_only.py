"""Paddle's functions that have no CPU kernel, where their arguments differ from our ops'."""

from typing import Any

import paddle
from paddle.incubate.nn import attn_bias as theirs

from framework import attn_bias as ours
from framework import ops
from framework.base.dtypes import Tensor


def _bias(bias: Any) -> Any:
    if isinstance(bias, theirs.LowerTriangularMaskWithTensorBias):
        return ours.LowerTriangularMaskWithTensorBias(bias._bias)
    if isinstance(bias, theirs.LowerTriangularMask):
        return ours.LowerTriangularMask()
    if not isinstance(bias, theirs.AttentionBias):
        return bias
    starts = (ours.SeqLenInfo(info.seqstart_py) for info in (bias.q_seqinfo, bias.k_seqinfo))
    if isinstance(bias, theirs.BlockDiagonalMask):
        blocks = ours.BlockDiagonalMask(next(starts), next(starts))
        return blocks.make_causal() if isinstance(bias, theirs.BlockDiagonalCausalMask) else blocks
    return ours.BlockDiagonalCausalWithOffsetPaddedKeysMask(
        next(starts), next(starts), bias.k_seqinfo.seqlen_py, bias.causal_diagonal
    )


def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, p: float, scale: Any, training: bool
) -> Any:
    scale = None if scale is None or scale < 0 else scale  # Paddle's way to ask for the default
    return ops.memory_efficient_attention(query, key, value, _bias(bias), p, scale, training)


def fused_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scaling_factor: float | None,
    training: bool,
    name: str | None,
) -> Any:
    options = dropout_p, is_causal, training, None, scaling_factor
    return ops.scaled_dot_product_attention(query, key, value, attn_mask, *options)


def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, columns: Tensor, *rest: Any
) -> Any:
    """To Paddle any value but 0 keeps a key, and to our op a negative one is a mistake."""
    masks = (None if mask is None else mask.astype("bool") for mask in rest[:2])
    return ops.sparse_attention(query, key, value, offsets, columns, *masks)


def csr_attention(query: Tensor, key: Tensor, value: Tensor, sparse_mask: Any, *rest: Any) -> Any:
    """`paddle.sparse.nn.functional.attention`."""
    if not (isinstance(sparse_mask, paddle.Tensor) and sparse_mask.is_sparse_csr()):
        raise TypeError("attention: sparse_mask must be a CSR tensor; use its to_sparse_csr()")
    if query.ndim != 4 or key.ndim != 4:
        raise ValueError("attention: query and key must be [batch, heads, length, head size]")
    batch, heads, rows, _ = query.shape
    if list(sparse_mask.shape) != (expected := [batch * heads, rows, key.shape[2]]):
        raise ValueError(
            f"attention: sparse_mask must have shape {expected}, which is [batch * heads, length, "
            f"length]; got {list(sparse_mask.shape)}"
        )
    offsets = sparse_mask.crows().reshape([batch, heads, rows + 1])
    if len(counts := set(offsets[..., -1].flatten().tolist())) > 1:
        raise ValueError(
            f"attention: each matrix of sparse_mask must have as many entries as the others, but "
            f"they have from {min(counts)} to {max(counts)}"
        )
    columns = sparse_mask.cols().reshape([batch, heads, max(counts, default=0)])
    return sparse_attention(query, key, value, offsets, columns, *rest)

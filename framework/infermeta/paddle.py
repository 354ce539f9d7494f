"""Infermeta for Paddle's dense, packed and variable-length attention ops."""

from typing import Any

from framework.infermeta import checks
from framework.infermeta.heads import BHSD, BSHD, SHD, Heads, attention_heads
from framework.infermeta.meta_tensor import MetaTensor, Size

Outputs = tuple[MetaTensor | None, ...]


def dropout_state(
    name: str,
    rate: float,
    training: bool,
    fixed_seed_offset: MetaTensor | None = None,
    rng_name: str = "",
) -> MetaTensor | None:
    checks.rate(name, rate)
    checks.integers(fixed_seed_offset=fixed_seed_offset)
    checks.shape("fixed_seed_offset", fixed_seed_offset, (2,), "(seed, offset)")
    if rng_name:
        raise ValueError(
            f"rng_name must be empty, got {rng_name!r}: there are no named generators; "
            "use framework.seed or fixed_seed_offset"
        )
    return checks.seed_offset(training and rate > 0)


def _without_batch(tensor: MetaTensor) -> MetaTensor:
    return MetaTensor(tensor.shape[1:], tensor.dtype)


def _batched_or_not(
    query: MetaTensor, key: MetaTensor, value: MetaTensor
) -> tuple[Heads, MetaTensor]:
    checks.rank("query", query, BSHD, SHD)
    heads = attention_heads(query, key, value, SHD if query.ndim == 3 else BSHD)
    return heads, _without_batch(heads.out) if query.ndim == 3 else heads.out


def sdpa(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    attn_mask: MetaTensor | None,
    dropout_p: float,
    training: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Outputs:
    heads, out = _batched_or_not(query, key, value)
    if not enable_gqa:
        checks.agree(
            "number of heads, as enable_gqa is False", query=heads.heads, key=heads.key_heads
        )
    checks.mask("attn_mask", attn_mask, heads.scores)
    checks.finite("scale", scale)
    return out, heads.state, dropout_state("dropout_p", dropout_p, training)


def flash(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    dropout: float,
    return_softmax: bool,
    fixed_seed_offset: MetaTensor | None,
    rng_name: str,
    training: bool,
    softmax_scale: float | None = None,
) -> Outputs:
    heads, out = _batched_or_not(query, key, value)
    checks.finite("softmax_scale", softmax_scale)
    weights = MetaTensor(heads.scores[4 - query.ndim :], heads.dtype) if return_softmax else None
    seed = dropout_state("dropout", dropout, training, fixed_seed_offset, rng_name)
    return out, weights, heads.state, seed


def _split_qkv(qkv: MetaTensor, leading: str) -> tuple[MetaTensor, MetaTensor, MetaTensor]:
    checks.rank("qkv", qkv, f"[{leading}, group size + 2, key heads, head size]")
    checks.floats(qkv=qkv)
    *rows, slots, key_heads, size = qkv.shape
    if slots is not None and slots < 3:
        raise ValueError(f"qkv needs 3 or more slots (queries, key, value), got shape {qkv.shape}")
    heads = None if slots is None or key_heads is None else (slots - 2) * key_heads
    key = MetaTensor((*rows, key_heads, size), qkv.dtype)
    return MetaTensor((*rows, heads, size), qkv.dtype), key, key


def qkvpacked(qkv: MetaTensor, *options: Any) -> Outputs:
    return flash(*_split_qkv(qkv, "batch, length"), *options)


def _sequence_count(**bounds: MetaTensor) -> Size:
    checks.integers(**bounds)
    for name, tensor in bounds.items():
        checks.rank(name, tensor, "[sequences + 1]")
        if tensor.shape == (0,):
            raise ValueError(f"{name} must be [sequences + 1], starting at 0; got an empty array")
    count = checks.agree("size", **{name: tensor.shape[0] for name, tensor in bounds.items()})
    return None if count is None else count - 1


def unpadded(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    cu_seqlens_q: MetaTensor,
    cu_seqlens_k: MetaTensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float,
    return_softmax: bool,
    fixed_seed_offset: MetaTensor | None,
    rng_name: str,
    training: bool,
) -> Outputs:
    heads = attention_heads(query, key, value, SHD)
    count = _sequence_count(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    checks.length("max_seqlen_q", max_seqlen_q)
    checks.length("max_seqlen_k", max_seqlen_k)
    checks.finite("scale", scale)
    weights = MetaTensor((count, heads.heads, max_seqlen_q, max_seqlen_k), heads.dtype)
    seed = dropout_state("dropout", dropout, training, fixed_seed_offset, rng_name)
    return _without_batch(heads.out), weights if return_softmax else None, heads.state, seed


def varlen_qkvpacked(qkv: MetaTensor, *options: Any) -> Outputs:
    return unpadded(*_split_qkv(qkv, "tokens"), *options)


def memory_efficient(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    attn_bias: MetaTensor | None,
    p: float,
    scale: float | None,
    training: bool,
    q_bounds: MetaTensor | None,
    k_bounds: MetaTensor | None,
    k_lengths: MetaTensor | None,
    causal_diagonal: MetaTensor | None,
) -> Outputs:
    heads = attention_heads(query, key, value)
    checks.mask("attn_bias", attn_bias, heads.scores)
    checks.finite("scale", scale)
    if q_bounds is not None and k_bounds is not None:
        if heads.batch not in (1, None):
            raise ValueError(f"a block-diagonal attn_bias needs batch size 1, got {heads.batch}")
        count = _sequence_count(q_seqinfo=q_bounds, k_seqinfo=k_bounds)
        checks.integers(kv_seqlen=k_lengths, causal_diagonal=causal_diagonal)
        checks.shape("kv_seqlen", k_lengths, (count,), "[blocks]")
        checks.shape("causal_diagonal", causal_diagonal, (count,), "[blocks]")
    return heads.out, heads.state, dropout_state("p", p, training)


def variable_length(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    seq_lens: MetaTensor,
    kv_seq_lens: MetaTensor,
    mask: MetaTensor | None,
    scale: float | None,
    pre_cache_length: int,
) -> Outputs:
    heads = attention_heads(query, key, value, BHSD)
    checks.integers(seq_lens=seq_lens, kv_seq_lens=kv_seq_lens)
    for name, lengths in (("seq_lens", seq_lens), ("kv_seq_lens", kv_seq_lens)):
        checks.shape(
            name, lengths, (heads.batch, 1)[: max(lengths.ndim, 1)], "[batch] or [batch, 1]"
        )
    checks.finite("scale", scale)
    checks.length("pre_cache_length", pre_cache_length)
    if mask is not None:
        checks.rank("mask", mask, "[batch, 1 or heads, query length, key length]")
        corner = (
            size if size is None or needed is None else min(size, needed)
            for size, needed in zip(mask.shape[2:], heads.scores[2:], strict=True)
        )
        checks.mask("mask", MetaTensor((*mask.shape[:2], *corner), mask.dtype), heads.scores)
    return MetaTensor((*heads.scores[:3], heads.value_size), heads.dtype), heads.state

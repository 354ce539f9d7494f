"""Each attention op as a `Problem`.

A lowering only takes views of float tensors, so the same function lays out their gradients.
"""

from typing import Any

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import INT64, Tensor
from framework.base.hooks import NO_GRADIENT, Variant
from framework.infermeta.attention import FLASHMASK_BLOCK
from framework.infermeta.checks import MAX_LENGTH
from framework.kernels import tracing
from framework.kernels.dropout import Dropout
from framework.kernels.lowering.indices import check_pages, check_range, packed_rows, padded_rows
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.overlap import may_overlap

_OPEN = 4 * MAX_LENGTH  # a window side this wide hides nothing


def _rank4(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.ndim == 4 else tensor[(None,) * (4 - tensor.ndim)]


def _sides(window: tuple[int | None, ...] | None, causal: bool) -> tuple[int | None, int | None]:
    if window is None:
        return None, 0 if causal else None
    left, right = (None if side is None or side >= _OPEN else side for side in window)
    return left, 0 if causal else right


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
    out: Tensor,
    state: Tensor | None,
    seed_offset: Tensor | None,
) -> Problem:
    if query.ndim == 3:
        query, key, value, out = query[None], key[None], value[None], out[None]
    if scale is None:
        scale = (query.shape[3] or 1) ** -0.5
    problem = Problem(query, key, value, out, scale, state, 0 if causal else None)
    if mask is not None:
        problem.mask = _rank4(mask)
    if seed_offset is not None and rate:
        problem.dropout = Dropout(rate, seed_offset)
    return problem


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rate: float,
    causal: bool,
    scale: float | None,
    out: Tensor,
    weights: Tensor | None,
    state: Tensor | None,
    seed_offset: Tensor | None,
) -> Problem:
    problem = sdpa(query, key, value, None, rate, causal, scale, out, state, seed_offset)
    problem.weights = _rank4(weights)
    return problem


def _split_qkv(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    *rows, slots, key_heads, size = qkv.shape
    query = qkv[..., :-2, :, :].reshape(*rows, (slots - 2) * key_heads, size)
    return query, qkv[..., -2, :, :], qkv[..., -1, :, :]


def qkvpacked(qkv: Tensor, rate: float, causal: bool, *outputs: Tensor) -> Problem:
    return flash(*_split_qkv(qkv), rate, causal, None, *outputs)


def unpadded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    rate: float,
    causal: bool,
    *outputs: Tensor,
    padded: bool = False,
) -> Problem:
    problem = flash(query, key, value, rate, causal, scale, *outputs)
    problem.queries = packed_rows(
        "cu_seqlens_q", cu_seqlens_q, query.shape[0], max_seqlen_q, padded
    )
    problem.keys = packed_rows("cu_seqlens_k", cu_seqlens_k, key.shape[0], max_seqlen_k, padded)
    return problem


def varlen_qkvpacked(qkv: Tensor, padded: bool, *rest: Any) -> Problem:
    return unpadded(*_split_qkv(qkv), *rest, padded=padded)


def memory_efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
    q_bounds: Tensor | None,
    k_bounds: Tensor | None,
    k_lengths: Tensor | None,
    causal_diagonal: Tensor | None,
    *outputs: Tensor,
) -> Problem:
    problem = sdpa(query, key, value, bias, rate, causal, scale, *outputs)
    if q_bounds is not None:
        problem.queries = packed_rows("attn_bias.q_seqinfo", q_bounds, query.shape[1], MAX_LENGTH)
        problem.keys = packed_rows("attn_bias.k_seqinfo", k_bounds, key.shape[1], MAX_LENGTH)
        if k_lengths is not None:
            check_range("attn_bias's kv_seqlen", k_lengths, 0, problem.keys.longest, "kv_padding")
            problem.keys = problem.keys._replace(lengths=k_lengths)
        if causal_diagonal is not None:
            problem.offset = _offset("attn_bias's causal_diagonal", causal_diagonal)
    return problem


def variable_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_lens: Tensor,
    kv_seq_lens: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    pre_cache_length: int,
    out: Tensor,
    state: Tensor | None,
) -> Problem:
    query, key, value, out = (x.transpose(0, 2, 1, 3) for x in (query, key, value, out))
    query_length, key_length = query.shape[1], key.shape[1]
    corner = None if mask is None else mask[:, :, : query_length or 1, : key_length or 1]
    problem = sdpa(query, key, value, corner, 0.0, causal, scale, out, state, None)
    problem.queries = padded_rows("seq_lens", seq_lens.reshape(-1), query_length)
    lengths = kv_seq_lens.reshape(-1)
    room = key_length - pre_cache_length
    check_range("kv_seq_lens", lengths, 0, room, "the keys stored, less pre_cache_length")
    if pre_cache_length:
        lengths = lengths.astype(INT64)
        lengths = device_of(lengths).xp.where(lengths < 0, lengths, lengths + pre_cache_length)
    problem.keys, problem.offset = Rows(lengths, key_length), pre_cache_length
    return problem


def _offset(name: str, offset: Tensor | None) -> int | Tensor | None:
    check_range(name, offset, -2 * MAX_LENGTH, 2 * MAX_LENGTH)
    return int(offset) if isinstance(offset, np.ndarray) and offset.ndim == 0 else offset


def _optional(args: dict[str, Any], name: str) -> Tensor | None:
    return None if args.get(name) is NO_GRADIENT else args.get(name)


def _with_hook(args: dict[str, Any], scale: float | None, rate: float | None) -> Problem:
    mask = _optional(args, "mask")
    return sdpa(
        *(args["query"], args["key"], args["value"], mask, rate or 0.0, False, scale),
        *(args["out"], args["softmax_state"], args["seed_offset"]),
    )


def _first_keys(problem: Problem, lengths: Tensor) -> int | Tensor | None:
    """Where each sequence's first query's window begins. None if only the GPU knows."""
    if problem.left is None:
        return 0
    start = lengths if problem.offset is None else problem.offset
    if not isinstance(start, int | np.ndarray):
        return None
    before = problem.query.shape[1] if problem.offset is None else 0
    return np.asarray(start, INT64) - before - problem.left


def variant(hooks: Variant, args: dict[str, Any]) -> Problem:
    """`attention`, and ops that take some of its arguments along with their own."""
    problem = _with_hook(args, args.get("scale"), args.get("dropout_p"))
    problem.left, problem.right = _sides(args.get("window"), args.get("causal", False))
    problem.sinks, problem.lse = _optional(args, "sinks"), args.get("lse")
    problem.offset = _offset("q_offset", args.get("q_offset"))
    if getattr(problem.offset, "ndim", 1) == 0:
        xp = device_of(problem.offset).xp
        problem.offset = xp.broadcast_to(problem.offset, problem.query.shape[:1])
    problem.hook = hooks.bind(**args)
    if (lengths := args.get("kv_lens")) is not None:
        table = problem.block_table = args.get("block_table")
        pages = 1 if table is None else table.shape[1]
        problem.keys = padded_rows("kv_lens", lengths, pages * problem.key.shape[1])
        if table is not None and (firsts := _first_keys(problem, lengths)) is not None:
            check_pages(table, lengths, problem.key, firsts)
    return problem


def _hidden_ranges(indices: Tensor, causal: bool, query: Tensor) -> Tensor:
    """FlashMask's four layouts as `[start, end, start, end]` along a new first axis."""
    xp, count = device_of(indices).xp, indices.shape[3]
    if xp is not np:
        tracing.refuse()
    ranges = xp.zeros((4, *indices.shape[:3]), INT64)
    if count == 4 or (causal and count == 2):
        ranges[:count] = indices.transpose(3, 0, 1, 2)
    else:
        ranges[0], ranges[1] = indices[..., 0], query.shape[1]
        if count == 2:
            ranges[3] = indices[..., 1]
    return ranges


def flashmask(hooks: Variant, args: dict[str, Any]) -> Problem:
    problem = _with_hook(args, args["softmax_scale"], args["dropout"] if args["training"] else 0)
    problem.left, problem.right = _sides(args["window_size"], args["causal"])
    problem.lse = args["lse"]
    heads, indices, blocks = (
        problem.query.shape[2],
        args["startend_row_indices"],
        args["block_mask"],
    )
    problem.hook = hooks.bind(
        ranges=None if indices is None else _hidden_ranges(indices, args["causal"], problem.query),
        group=1 if indices is None else heads // (indices.shape[1] or 1),
        block_mask=blocks,
        block_group=1 if blocks is None else heads // (blocks.shape[1] or 1),
        block=FLASHMASK_BLOCK,
    )
    return problem


def write_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    new_lens: Tensor | None,
    *outputs: Tensor,
) -> tuple[Tensor, ...]:
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        if type(cache) is np.ndarray and not cache.flags.writeable:
            raise ValueError(f"{name} is read-only, but the op writes into it")
    padded_rows("kv_lens", kv_lens, block_table.shape[1] * key_cache.shape[1])
    check_range("new_lens", new_lens, 0, key.shape[1], "key's length")
    counts = key.shape[1] if new_lens is None else new_lens
    if isinstance(kv_lens, np.ndarray) and isinstance(counts, int | np.ndarray):
        check_pages(block_table, kv_lens, key_cache, kv_lens.astype(INT64) - counts)
    key, value = (
        x.copy() if any(may_overlap(x, cache) for cache in (key_cache, value_cache)) else x
        for x in (key, value)
    )
    return key_cache, value_cache, key, value, block_table, kv_lens, new_lens

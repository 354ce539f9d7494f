"""Each attention op as a `Problem`.

A lowering only takes views of float tensors, so the same function lays out their gradients.
"""

from typing import Any

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import INT64, Tensor
from framework.base.hooks import NO_GRADIENT, Variant
from framework.base.view import Slot, View
from framework.infermeta.attention import FLASHMASK_BLOCK
from framework.infermeta.checks import MAX_LENGTH
from framework.kernels.dropout import Dropout
from framework.kernels.lowering import indices
from framework.kernels.lowering.indices import check_range, on_host, packed_rows, padded_rows
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.lowering.storage import row_scales
from framework.kernels.program import Builder

_OPEN = 4 * MAX_LENGTH  # a window side this wide hides nothing


def _rank4(tensor: View | None) -> View | None:
    return tensor if tensor is None or tensor.ndim == 4 else tensor[(None,) * (4 - tensor.ndim)]


def window_sides(
    window: tuple[int | None, ...] | None, causal: bool
) -> tuple[int | None, int | None]:
    if window is None:
        return None, 0 if causal else None
    left, right = (None if side is None or side >= _OPEN else side for side in window)
    return left, 0 if causal else right


def sdpa(
    program: Builder,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    rate: float,
    causal: bool,
    scale: float | None,
    out: View,
    state: View | None,
    seed_offset: View | None,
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
    program: Builder,
    query: View,
    key: View,
    value: View,
    rate: float,
    causal: bool,
    scale: float | None,
    out: View,
    weights: View | None,
    state: View | None,
    seed_offset: View | None,
) -> Problem:
    problem = sdpa(program, query, key, value, None, rate, causal, scale, out, state, seed_offset)
    problem.weights = _rank4(weights)
    return problem


def _split_qkv(program: Builder, qkv: View) -> tuple[View, View, View]:
    *rows, slots, key_heads, size = qkv.shape
    query = program.reshape(qkv[..., :-2, :, :], *rows, (slots - 2) * key_heads, size)
    return query, qkv[..., -2, :, :], qkv[..., -1, :, :]


def qkvpacked(program: Builder, qkv: View, rate: float, causal: bool, *outputs: View) -> Problem:
    return flash(program, *_split_qkv(program, qkv), rate, causal, None, *outputs)


def unpadded(
    program: Builder,
    query: View,
    key: View,
    value: View,
    cu_seqlens_q: View,
    cu_seqlens_k: View,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    rate: float,
    causal: bool,
    *outputs: View,
    padded: bool = False,
) -> Problem:
    problem = flash(program, query, key, value, rate, causal, scale, *outputs)
    problem.queries = packed_rows(
        program, "cu_seqlens_q", cu_seqlens_q, query.shape[0], max_seqlen_q, padded
    )
    problem.keys = packed_rows(
        program, "cu_seqlens_k", cu_seqlens_k, key.shape[0], max_seqlen_k, padded
    )
    return problem


def varlen_qkvpacked(program: Builder, qkv: View, padded: bool, *rest: Any) -> Problem:
    return unpadded(program, *_split_qkv(program, qkv), *rest, padded=padded)


def _refuse_past_padding(lengths: np.ndarray, bounds: np.ndarray) -> None:
    padding = int(indices.steps_of(bounds).max(initial=0))
    indices.refuse_outside(lengths, "attn_bias's kv_seqlen", 0, padding, "kv_padding")


def memory_efficient(
    program: Builder,
    query: View,
    key: View,
    value: View,
    bias: View | None,
    rate: float,
    causal: bool,
    scale: float | None,
    q_bounds: View | None,
    k_bounds: View | None,
    k_lengths: View | None,
    causal_diagonal: View | None,
    *outputs: View,
) -> Problem:
    problem = sdpa(program, query, key, value, bias, rate, causal, scale, *outputs)
    if q_bounds is not None and k_bounds is not None:
        problem.queries = packed_rows(
            program, "attn_bias.q_seqinfo", q_bounds, query.shape[1], MAX_LENGTH
        )
        problem.keys = packed_rows(
            program, "attn_bias.k_seqinfo", k_bounds, key.shape[1], MAX_LENGTH
        )
        if k_lengths is not None:
            if on_host(k_lengths, k_bounds):
                program.check(_refuse_past_padding, k_lengths, k_bounds)
            problem.keys = problem.keys._replace(lengths=k_lengths)
        if causal_diagonal is not None:
            problem.offset = _offset(program, "attn_bias's causal_diagonal", causal_diagonal)
    return problem


def lengthened(lengths: Tensor, more: int) -> Tensor:
    """A negative length stays one, for the kernel to find."""
    lengths = lengths.astype(INT64)
    return device_of(lengths).xp.where(lengths < 0, lengths, lengths + more)


def variable_length(
    program: Builder,
    query: View,
    key: View,
    value: View,
    seq_lens: View,
    kv_seq_lens: View,
    mask: View | None,
    scale: float | None,
    causal: bool,
    pre_cache_length: int,
    out: View,
    state: View | None,
) -> Problem:
    query, key, value, out = (x.transpose(0, 2, 1, 3) for x in (query, key, value, out))
    query_length, key_length = query.shape[1], key.shape[1]
    corner = None if mask is None else mask[:, :, : query_length or 1, : key_length or 1]
    problem = sdpa(program, query, key, value, corner, 0.0, causal, scale, out, state, None)
    problem.queries = padded_rows(
        program, "seq_lens", seq_lens.reshape(seq_lens.size), query_length
    )
    lengths = kv_seq_lens.reshape(kv_seq_lens.size)
    room = key_length - pre_cache_length
    check_range(program, "kv_seq_lens", lengths, 0, room, "the keys stored, less pre_cache_length")
    if pre_cache_length:
        lengths = program.derive(lengths.shape, INT64, lengthened, lengths, pre_cache_length)
    problem.keys, problem.offset = Rows(lengths, key_length), pre_cache_length
    return problem


def _offset(program: Builder, name: str, offset: View | None) -> Slot | View | None:
    check_range(program, name, offset, -2 * MAX_LENGTH, 2 * MAX_LENGTH)
    if offset is None or offset.ndim:
        return offset
    return program.number(offset) if on_host(offset) else offset[None]


def _optional(args: dict[str, Any], name: str) -> View | None:
    return None if args.get(name) is NO_GRADIENT else args.get(name)


def _with_hook(
    program: Builder, args: dict[str, Any], scale: float | None, rate: float | None
) -> Problem:
    mask = _optional(args, "mask")
    return sdpa(
        program,
        *(args["query"], args["key"], args["value"], mask, rate or 0.0, False, scale),
        *(args["out"], args["softmax_state"], args["seed_offset"]),
    )


def _refuse_read_pages(
    table: np.ndarray,
    lengths: np.ndarray,
    offset: np.ndarray | None,
    bounds: np.ndarray | None,
    queries: int,
    left: int | None,
    *pool: int,
) -> None:
    """Pages wholly behind the window of a sequence's first query are not read."""
    if not indices.has_only_pages(table, pool[0]):
        counts = queries if bounds is None else indices.steps_of(bounds)
        start = lengths.astype(INT64) - counts if offset is None else offset.astype(INT64)
        firsts = 0 if left is None else np.where(counts, start - left, lengths.astype(INT64))
        indices.refuse_bad_pages(table, lengths, pool, firsts)


def _with_batch_axes(args: dict[str, Any]) -> dict[str, Any]:
    """Packed tensors as a batch of one."""
    packed: tuple[str, ...] = (
        ("query", "out", "lse") if args.get("cu_seqlens_q") is not None else ()
    )
    packed += ("key", "value") if args.get("cu_seqlens_k") is not None else ()
    return args | {name: args[name][None] for name in packed if args.get(name) is not None}


def _span(problem: Problem, axis: int, stored: int) -> tuple[int, str]:
    """The most rows that a sequence may have along an axis of the scores, and why."""
    if problem.mask is None or problem.mask.shape[axis] == 1:
        return stored, indices.STORED
    if (size := problem.mask.shape[axis]) < stored:
        return size, f"the mask's {'rows' if axis == 2 else 'columns'}"
    problem.mask_had_rows |= axis == 2 and problem.mask.strides[2] != 0
    problem.mask = problem.mask[(slice(None),) * axis + (slice(stored or 1),)]
    return stored, indices.STORED


def _packed(program: Builder, problem: Problem, name: str, bounds: View, axis: int) -> Rows:
    total = (problem.query if axis == 2 else problem.key).shape[1]
    longest, meaning = _span(problem, axis, min(total, bounds.memory.steepest or total))
    return packed_rows(program, name, bounds, total, longest, meaning=meaning)


def _add_sequences(program: Builder, problem: Problem, args: dict[str, Any]) -> None:
    if (bounds := args.get("cu_seqlens_q")) is not None:
        problem.queries = _packed(program, problem, "cu_seqlens_q", bounds, 2)
    lengths, table = args.get("kv_lens"), args.get("block_table")
    if args.get("cu_seqlens_k") is not None:
        problem.keys = _packed(program, problem, "cu_seqlens_k", args["cu_seqlens_k"], 3)
    elif lengths is not None and table is None:
        problem.keys = padded_rows(program, "kv_lens", lengths, problem.key.shape[1])
    elif lengths is not None and table is not None:
        span = _span(problem, 3, table.shape[1] * problem.key.shape[1])
        problem.keys, problem.block_table = padded_rows(program, "kv_lens", lengths, *span), table
        starts = (None, None) if problem.left is None else (args.get("q_offset"), bounds)
        if on_host(table, lengths, *starts):
            sizes = problem.query.shape[1], problem.left, *problem.key.shape[:2]
            program.check(_refuse_read_pages, table, lengths, *starts, *sizes)


def variant(program: Builder, hooks: Variant, args: dict[str, Any]) -> Problem:
    """`attention`, and ops that take some of its arguments along with their own."""
    hook, args = hooks.bind(**args), hooks.borrowed(args)
    batched = _with_batch_axes(args)
    problem = _with_hook(program, batched, args.get("scale"), args.get("dropout_p"))
    problem.left, problem.right = window_sides(args.get("window"), args.get("causal", False))
    problem.sinks, problem.lse = _optional(args, "sinks"), batched.get("lse")
    problem.key_scale = row_scales(program, args.get("k_scale"), problem.key)
    problem.value_scale = row_scales(program, args.get("v_scale"), problem.value)
    problem.offset = _offset(program, "q_offset", args.get("q_offset"))
    _add_sequences(program, problem, args)
    if isinstance(problem.offset, View) and problem.offset.shape != problem.sizes[:1]:
        program.copy(each := program.empty(problem.sizes[:1], INT64), problem.offset)
        problem.offset = each
    problem.hook = hook
    return problem


def _hidden_ranges(bounds: Tensor, causal: bool, queries: int) -> Tensor:
    """FlashMask's four layouts as `[start, end, start, end]` along a new first axis."""
    xp, count = device_of(bounds).xp, bounds.shape[3]
    ranges = xp.zeros((4, *bounds.shape[:3]), INT64)
    if count == 4 or (causal and count == 2):
        ranges[:count] = bounds.transpose(3, 0, 1, 2)
    else:
        ranges[0], ranges[1] = bounds[..., 0], queries
        if count == 2:
            ranges[3] = bounds[..., 1]
    return ranges


def flashmask(program: Builder, hooks: Variant, args: dict[str, Any]) -> Problem:
    problem = _with_hook(
        program, args, args["softmax_scale"], args["dropout"] if args["training"] else 0
    )
    problem.left, problem.right = window_sides(args["window_size"], args["causal"])
    problem.lse = args["lse"]
    heads, bounds, blocks = (
        problem.query.shape[2],
        args["startend_row_indices"],
        args["block_mask"],
    )
    ranges = None
    if bounds is not None:
        given = bounds, args["causal"], problem.query.shape[1]
        ranges = program.derive((4, *bounds.shape[:3]), INT64, _hidden_ranges, *given)
    problem.hook = hooks.bind(
        ranges=ranges,
        group=1 if bounds is None else heads // (bounds.shape[1] or 1),
        block_mask=blocks,
        block_group=1 if blocks is None else heads // (blocks.shape[1] or 1),
        block=FLASHMASK_BLOCK,
    )
    return problem

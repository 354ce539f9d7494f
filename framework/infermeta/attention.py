"""Infermeta for the ops that have score hooks, and for merging and paging."""

from typing import Any

from framework.base.dtypes import ACCUMULATOR, BOOL
from framework.base.hooks import HookTensor, Variant
from framework.base.numbers import ceil_div
from framework.infermeta import checks
from framework.infermeta.heads import BSHD, PACKED, POOL, Heads, attention_heads
from framework.infermeta.meta_tensor import MetaTensor, Size
from framework.infermeta.paddle import dropout_state
from framework.infermeta.serving import rows_of, served_heads, storage, table_capacity

Named = dict[str, MetaTensor | None]
FLASHMASK_BLOCK = 128


def _window(name: str, window: tuple[int | None, int | None] | None) -> None:
    if window is not None and any(side is not None and side < 0 for side in window):
        raise ValueError(f"{name}'s sides must be 0 or more, or None for open; got {window}")


def _hook_tensor(spec: HookTensor, tensor: MetaTensor, extents: dict[str, Size]) -> None:
    """Where an index is a bare variable, shapes already show whether its axis is too short."""
    name = spec.name
    if tensor.dtype != BOOL:
        (checks.floats if spec.is_real else checks.integers)(**{name: tensor})
    if tensor.ndim != len(spec.axes):
        raise ValueError(f"{name} must have rank {len(spec.axes)}, got shape {tensor.shape}")
    for axis, (size, variables) in enumerate(zip(tensor.shape, spec.axes, strict=True)):
        for variable in variables:
            needed = extents[variable]
            if size is None or needed is None:
                continue
            if not (size in (1, needed) if variable in "bh" else size >= needed):
                expected = f"{needed} or {'1' if variable in 'bh' else 'more'}"
                raise ValueError(
                    f"{name} is indexed by {variable} on axis {axis}, so that size must be "
                    f"{expected}; got shape {tensor.shape}"
                )


def _outputs(heads: Heads, seed_offset: MetaTensor | None) -> Named:
    return {
        "out": heads.out,
        "lse": heads.lse,
        "softmax_state": heads.state,
        "seed_offset": seed_offset,
    }


def _packed(outputs: Named) -> Named:
    """Those outputs for a batch of one, whose axis only the internal state keeps."""
    public = {name: x for name in ("out", "lse") if (x := outputs[name])}
    return outputs | {name: MetaTensor(x.shape[1:], x.dtype) for name, x in public.items()}


def variant(hooks: Variant, /, **args: Any) -> Named:
    """`attention`, and ops that take some of its arguments along with their own."""
    borrowed = hooks.borrowed(args)
    heads, kv_lens, q_offset = served_heads(borrowed), args.get("kv_lens"), args.get("q_offset")
    packs_queries, packs_keys, is_paged = (
        borrowed.get(name) is not None for name in ("cu_seqlens_q", "cu_seqlens_k", "block_table")
    )
    checks.integers(kv_lens=kv_lens, q_offset=q_offset)
    checks.shape("kv_lens", kv_lens, (heads.batch,), "[batch]")
    if q_offset is not None and q_offset.ndim:
        checks.shape("q_offset", q_offset, (heads.batch,), "an integer or [batch]")
    # A mask need only span the longest sequence, which the lowering checks.
    rows = None if packs_queries else heads.query_length
    columns = None if packs_keys or is_paged else heads.key_length
    checks.mask("mask", args.get("mask"), (heads.batch, heads.heads, rows, columns))
    checks.floats(sinks=args.get("sinks"))
    checks.shape("sinks", args.get("sinks"), (heads.heads,), "[heads]")
    checks.finite("scale", args.get("scale"))
    _window("window", args.get("window"))

    hook = hooks.select(args)
    key_length = heads.key_length if kv_lens is None and not packs_keys else None
    extents = {"b": heads.batch, "h": heads.heads, "j": key_length}
    extents["r"] = heads.scores[2] if args["query"].ndim == 4 else None
    extents["i"] = key_length if q_offset is None else None
    for spec in hook.tensors if hook else ():
        _hook_tensor(spec, args[spec.name], extents)
        if 0 in args[spec.name].shape and all(heads.scores):
            raise ValueError(f"{spec.name} is empty, with shape {args[spec.name].shape}")
    seed = dropout_state("dropout_p", args.get("dropout_p") or 0.0, True)
    return (
        _packed(_outputs(heads._replace(batch=1), seed)) if packs_queries else _outputs(heads, seed)
    )


def attention(hooks: Variant, /, **args: Any) -> Named:
    if args["softcap"] is not None and not 0 < args["softcap"] < float("inf"):
        raise ValueError(f"softcap must be above 0 and finite, or None; got {args['softcap']}")
    checks.floats(alibi_slopes=args["alibi_slopes"])
    return variant(hooks, **args)


def flashmask(hooks: Variant, /, **args: Any) -> Named:
    heads = attention_heads(args["query"], args["key"], args["value"])
    indices, block_mask = args["startend_row_indices"], args["block_mask"]
    checks.finite("softmax_scale", args["softmax_scale"])
    _window("window_size", args["window_size"])
    if indices is not None:
        name, counts = "startend_row_indices", (1, 2) if args["causal"] else (2, 4)
        if args["window_size"] is not None:
            raise ValueError(f"give window_size or {name}, not both")
        checks.integers(startend_row_indices=indices)
        checks.shape(name, indices, (None, None, heads.key_length, None), "[batch, heads, keys, n]")
        _per_head(name, indices, heads)
        if indices.shape[3] not in (*counts, None):
            raise ValueError(
                f"with causal={args['causal']}, {name}'s last size must be {counts[0]} or "
                f"{counts[1]}, got shape {indices.shape}"
            )
    if block_mask is not None:
        if block_mask.dtype != BOOL:
            checks.integers(block_mask=block_mask)
        blocks = (None if n is None else ceil_div(n, FLASHMASK_BLOCK) for n in heads.scores[2:])
        checks.shape(
            "block_mask", block_mask, (None, None, *blocks), "[batch, heads, blocks, blocks]"
        )
        _per_head("block_mask", block_mask, heads)
    options = (args[name] for name in ("dropout", "training", "fixed_seed_offset", "rng_name"))
    seed = dropout_state("dropout", *options)
    return _outputs(heads, seed or checks.seed_offset(args["return_seed_offset"]))


def _per_head(name: str, tensor: MetaTensor, heads: Heads) -> None:
    batch, count = tensor.shape[:2]
    fits = any(checks.broadcasts((count,), (size,)) for size in (heads.heads, heads.key_heads))
    if not (fits and checks.broadcasts((batch,), (heads.batch,))):
        raise ValueError(
            f"{name} must have batch size 1 or {heads.batch}, and 1, {heads.key_heads} or "
            f"{heads.heads} heads; got shape {tensor.shape}"
        )


def merge(
    out_a: MetaTensor, lse_a: MetaTensor, out_b: MetaTensor, lse_b: MetaTensor
) -> tuple[MetaTensor, MetaTensor]:
    checks.rank("out_a", out_a, BSHD, PACKED)
    checks.shape("out_b", out_b, out_a.shape, "shaped like out_a")
    dtype = checks.one_float_dtype(out_a=out_a, out_b=out_b)
    shape = [b if a is None else a for a, b in zip(out_a.shape, out_b.shape, strict=True)]
    *batch, length, heads, _ = shape
    lse = MetaTensor((*batch, heads, length), ACCUMULATOR[dtype])
    checks.floats(lse_a=lse_a, lse_b=lse_b)
    for name, given in (("lse_a", lse_a), ("lse_b", lse_b)):
        checks.shape(
            name, given, lse.shape, "[batch, heads, length]" if batch else "[heads, tokens]"
        )
    return MetaTensor(shape, dtype), lse


def write_cache(
    key_cache: MetaTensor,
    value_cache: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    block_table: MetaTensor,
    kv_lens: MetaTensor,
    new_lens: MetaTensor | None,
    cu_seqlens_q: MetaTensor | None = None,
    k_scale: MetaTensor | None = None,
    v_scale: MetaTensor | None = None,
) -> tuple[MetaTensor, MetaTensor]:
    dtype = checks.one_float_dtype(key=key, value=value)
    checks.rank("key_cache", key_cache, POOL)
    checks.shape("value_cache", value_cache, (*key_cache.shape[:3], None), POOL)
    storage("key_cache", key_cache, "k_scale", k_scale, key=dtype)
    storage("value_cache", value_cache, "v_scale", v_scale, value=dtype)
    batch = rows_of("key", key, "cu_seqlens_q", cu_seqlens_q)[0]
    layout, rows = BSHD if cu_seqlens_q is None else PACKED, key.shape[:-2]
    checks.shape("key", key, (*rows, *key_cache.shape[2:]), layout)
    checks.shape("value", value, (*rows, *value_cache.shape[2:]), layout)
    table_capacity(block_table, kv_lens, batch, key_cache)
    if cu_seqlens_q is not None and new_lens is not None:
        raise ValueError("cu_seqlens_q gives the numbers of new tokens; leave out new_lens")
    checks.integers(kv_lens=kv_lens, new_lens=new_lens)
    checks.shape("kv_lens", kv_lens, (batch,), "[batch]")
    checks.shape("new_lens", new_lens, (batch,), "[batch]")
    return key_cache, value_cache

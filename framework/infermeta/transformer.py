"""Infermeta for a whole model: its stack of layers, and its head."""

import math
from typing import Any

from framework.base.dtypes import DType
from framework.infermeta import checks, decoding, fused
from framework.infermeta.meta_tensor import MetaTensor, Size

PerLayer = tuple[MetaTensor | None, ...] | None

ACTIVATIONS, GATED = ("gelu", "relu", "geglu", "swiglu"), ("geglu", "swiglu")
NORMS = ("layernorm", "rmsnorm")


def linear(
    x: MetaTensor, weight: MetaTensor, bias: MetaTensor | None, transpose_weight: bool
) -> MetaTensor:
    dtype, features = checks.one_float_dtype(x=x, weight=weight), fused.features_of(x)
    if transpose_weight:
        checks.shape("weight", weight, (None, features), "[outputs, features]")
    else:
        checks.shape("weight", weight, (features, None), "[features, outputs]")
    outputs = weight.shape[0 if transpose_weight else 1]
    checks.length("weight's number of outputs", outputs)
    checks.floats(bias=bias)
    checks.shape("bias", bias, (outputs,), "[outputs]")
    return MetaTensor((*x.shape[:-1], outputs), dtype)


def _times(*sizes: Size) -> Size:
    return None if None in sizes else math.prod(sizes)  # type: ignore[arg-type]


def _is_short(size: Size, least: Size) -> bool:
    return size is not None and least is not None and size < least


def _each(
    layout: str, expected: tuple[Size, ...], dtype: DType | None = None, **lists: PerLayer
) -> None:
    """Every member has this shape, and is of `dtype` or else of any float dtype."""
    for name, members in lists.items():
        # A model's layers are mostly alike, and one of a kind is enough to check.
        for member, layer in {x: n for n, x in reversed([*enumerate(members or ())])}.items():
            label = f"{name}[{layer}]"
            checks.floats(**{label: member})
            checks.shape(label, member, expected, layout)
            if member is not None and dtype is not None and member.dtype != dtype:
                raise TypeError(f"expected one dtype, but x is {dtype}, {label} is {member.dtype}")


def _count_layers(layers: int, **lists: PerLayer) -> None:
    if not layers:
        raise ValueError("qkv_weights must have at least one tensor")
    for name, members in lists.items():
        may_be_empty = not name.endswith("weights")
        if members is not None and len(members) != layers and (members or not may_be_empty):
            raise ValueError(
                f"{name} must have a tensor for each of {layers} layers, got {len(members)}"
            )
        if name in ("cache_kvs", "pre_caches") and members and None in members:
            raise ValueError(f"{name}[{members.index(None)}] is None; give every layer one")


def _heads(
    weights: Any, biases: PerLayer, x: MetaTensor, features_last: bool, groups: int
) -> tuple[Size, Size, Size]:
    """The heads, the key heads and their size."""
    axes = "heads + 2 * gqa_group_size, head size" if groups > 0 else "3, heads, head size"
    layout = f"[{axes}, features]" if features_last else f"[features, {axes}]"
    checks.rank("qkv_weights[0]", weights[0], layout)
    heads, size = (weights[0].shape[:-1] if features_last else weights[0].shape[1:])[-2:]
    shape, features = (heads, size) if groups > 0 else (3, heads, size), x.shape[2]
    expected = (*shape, features) if features_last else (features, *shape)
    _each(layout, expected, x.dtype, qkv_weights=weights)
    for layer, bias in enumerate(biases or ()):
        is_flat = bias is not None and bias.ndim == 1
        checks.floats(**{(name := f"qkv_biases[{layer}]"): bias})
        checks.shape(name, bias, (_times(*shape),) if is_flat else shape, f"[{axes}]")
    if groups <= 0 or heads is None:
        return heads, heads if groups <= 0 else groups, size
    if heads < 2 * groups or heads % groups:
        raise ValueError(
            f"gqa_group_size is the number of key heads, so qkv_weights must have a multiple of "
            f"{groups} query heads and {2 * groups} more; got {heads} in all"
        )
    return heads - 2 * groups, groups, size


def _stored(name: str, caches: Any, x: MetaTensor, key_heads: Size, size: Size) -> Size:
    """The slots of each of `caches`."""
    layout = "[2, batch, key heads, length, head size]"
    checks.rank(f"{name}[0]", caches[0], layout)
    _, batch, _, slots, _ = caches[0].shape
    batch = x.shape[0] if _is_short(batch, x.shape[0]) else batch
    _each(layout, (2, batch, key_heads, slots, size), x.dtype, **{name: caches})
    checks.length(f"the length of {name}", slots)
    return slots


def _rotation(tables: MetaTensor | None, spans: int, x: MetaTensor, size: Size) -> None:
    if spans < 0 or (tables is None) != (spans == 0):
        raise ValueError(
            "rotary_emb_dims must be 0 without rotary_embs, and above 0 with them; "
            f"got {spans} {'without' if tables is None else 'with'} them"
        )
    if tables is None:
        return
    if size is not None and size % (2 * spans):
        raise ValueError(f"2 * rotary_emb_dims = {2 * spans} must divide the head size, {size}")
    layout = "[2, batch or 1, 1, at least length, head size or half of it]"
    checks.floats(rotary_embs=tables)
    checks.rank("rotary_embs", tables, layout)
    _, batch, _, rows, width = tables.shape
    expected = (
        2,
        1 if batch == 1 else x.shape[0],
        1,
        x.shape[1] if _is_short(rows, x.shape[1]) else rows,
        width if _times(2, width) == size else size,
    )
    checks.shape("rotary_embs", tables, expected, layout)


def attn_mask_shape(mask: MetaTensor, scores: tuple[Size, ...]) -> None:
    """One of rank 4 may have more rows and columns than there are scores."""
    if mask.dtype.kind not in "iu":
        checks.mask_dtype("attn_mask", mask)
    if mask.ndim == 4:
        sizes = zip(mask.shape[2:], scores[2:], strict=True)
        corner = [used if _is_short(used, size) else size for size, used in sizes]
        mask = MetaTensor((*mask.shape[:2], *corner), mask.dtype)
    checks.mask_shape("attn_mask", mask, scores)


def _one_step(time_step: MetaTensor, length: Size, has_caches: bool) -> None:
    if _times(*time_step.shape) not in (1, None):
        raise ValueError(f"time_step must be one integer, got shape {time_step.shape}")
    if not has_caches:
        raise ValueError("time_step needs cache_kvs, which hold the earlier tokens")
    if length not in (1, None):
        raise ValueError(f"with time_step, x must have one token in each sequence, got {length}")


def multi_transformer(
    x: MetaTensor,
    ln_scales: PerLayer,
    ln_biases: PerLayer,
    qkv_weights: tuple[MetaTensor, ...],
    qkv_biases: PerLayer,
    linear_weights: tuple[MetaTensor, ...],
    linear_biases: PerLayer,
    ffn_ln_scales: PerLayer,
    ffn_ln_biases: PerLayer,
    ffn1_weights: tuple[MetaTensor, ...],
    ffn1_biases: PerLayer,
    ffn2_weights: tuple[MetaTensor, ...],
    ffn2_biases: PerLayer,
    pre_layer_norm: bool,
    epsilon: float,
    residual_alpha: float,
    cache_kvs: PerLayer,
    beam_offset: MetaTensor | None,
    pre_caches: PerLayer,
    seq_lens: MetaTensor | None,
    rotary_embs: MetaTensor | None,
    time_step: MetaTensor | None,
    attn_mask: MetaTensor | None,
    dropout_rate: float,
    rotary_emb_dims: int,
    activation: str,
    training: bool,
    mode: str,
    trans_qkvw: bool,
    ring_id: int,
    norm_type: str,
    use_neox_rotary_style: bool,
    gqa_group_size: int,
) -> tuple[Any, ...]:
    checks.rank("x", x, "[batch, length, features]")
    dtype, (batch, length, _), features = checks.one_float_dtype(x=x), x.shape, fused.features_of(x)
    fused.one_of("activation", activation, ACTIVATIONS)
    fused.one_of("norm_type", norm_type, NORMS)
    fused.epsilons(epsilon=epsilon)
    checks.finite("residual_alpha", residual_alpha)
    per_feature = {"ln_scales": ln_scales, "ln_biases": ln_biases, "linear_biases": linear_biases}
    per_feature |= {"ffn_ln_scales": ffn_ln_scales, "ffn_ln_biases": ffn_ln_biases}
    per_feature["ffn2_biases"] = ffn2_biases
    _count_layers(
        len(qkv_weights),
        **per_feature,
        qkv_biases=qkv_biases,
        ffn1_biases=ffn1_biases,
        linear_weights=linear_weights,
        ffn1_weights=ffn1_weights,
        ffn2_weights=ffn2_weights,
        cache_kvs=cache_kvs,
        pre_caches=pre_caches,
    )
    _each("[features]", (features,), None, **per_feature)

    heads, key_heads, size = _heads(qkv_weights, qkv_biases, x, trans_qkvw, gqa_group_size)
    expected = _times(heads, size), features
    _each("[heads * head size, features]", expected, dtype, linear_weights=linear_weights)
    checks.rank("ffn2_weights[0]", ffn2_weights[0], "[hidden, features]")
    hidden, axis = ffn2_weights[0].shape[0], "2 * hidden" if activation in GATED else "hidden"
    columns = _times(2 if activation in GATED else 1, hidden)
    checks.length("ffn1_weights' last size", columns)
    _each("[hidden, features]", (hidden, features), dtype, ffn2_weights=ffn2_weights)
    _each(f"[features, {axis}]", (features, columns), dtype, ffn1_weights=ffn1_weights)
    _each(f"[{axis}]", (columns,), ffn1_biases=ffn1_biases)

    prefix = _stored("pre_caches", pre_caches, x, key_heads, size) if pre_caches else 0
    slots = _stored("cache_kvs", cache_kvs, x, key_heads, size) if cache_kvs else None
    keys = None if prefix is None or length is None or time_step is not None else prefix + length
    checks.length("the key length", keys)
    if _is_short(slots, keys):
        raise ValueError(f"cache_kvs must have room for {keys} tokens, got a length of {slots}")
    checks.integers(seq_lens=seq_lens, time_step=time_step)
    if seq_lens is not None:
        checks.shape("seq_lens", seq_lens, (batch, 1)[: 2 if seq_lens.ndim == 2 else 1], "[batch]")
    if time_step is not None:
        _one_step(time_step, length, bool(cache_kvs))
    if beam_offset is not None and time_step is not None:  # a prompt has no history to follow
        decoding.beams("beam_offset", beam_offset, batch, slots)
    _rotation(rotary_embs, rotary_emb_dims, x, size)
    if attn_mask is not None:
        attn_mask_shape(attn_mask, (batch, heads, length, keys))
    seed = fused.dropouts(training, mode, dropout_rate=dropout_rate)
    return x, cache_kvs, MetaTensor((batch, length, heads, size), dtype), seed

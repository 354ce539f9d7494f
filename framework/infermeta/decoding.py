"""Infermeta for Paddle's ops that take a packed projection and keep a cache."""

import math
from typing import NamedTuple

import numpy as np

from framework.base.dtypes import BYTE, INT8, INT64, DType, as_dtype, is_float
from framework.infermeta import checks, rotary
from framework.infermeta.meta_tensor import MetaTensor, Size

Optional = MetaTensor | None
INT32: DType = np.dtype(np.int32)
_COMPUTE_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_FLOAT8_MOST = 448
_PROJECTION = "(heads + 2 * key heads) * head size"


class _Widths(NamedTuple):
    heads: Size
    context: Size  # heads * head size


def _widths(name: str, packed: MetaTensor, key_heads: Size, size: Size) -> _Widths:
    checks.rank(name, packed, f"[tokens, {_PROJECTION}]")
    width = packed.shape[1]
    if width is None or key_heads is None or size is None:
        return _Widths(None, None)
    context = width - 2 * key_heads * size
    if context < 0 or (context % size if size else context):
        raise ValueError(
            f"{name} must be [tokens, {_PROJECTION}], and the cache has {key_heads} key heads of "
            f"size {size}; got shape {packed.shape}"
        )
    heads = context // size if size else None
    checks.head_groups(heads, key_heads)
    return _Widths(heads, context)


def _per_channel(count: Size, meaning: str, **tensors: Optional) -> None:
    """They may have any shape."""
    checks.floats(**tensors)
    for name, tensor in tensors.items():
        if tensor is None or count is None or None in tensor.shape:
            continue
        if math.prod(tensor.shape) != count:  # type: ignore[arg-type]
            raise ValueError(
                f"{name} must have {meaning} = {count} elements, got shape {tensor.shape}"
            )


def _at_least(name: str, tensor: Optional, batch: Size, axis: int = 0) -> None:
    """Servers allocate for their largest batch."""
    size = None if tensor is None else tensor.shape[axis]
    if size is not None and batch is not None and size < batch:
        raise ValueError(f"{name} must have room for {batch} sequences, but has it for {size}")


def _per_sequence(name: str, tensor: MetaTensor) -> Size:
    checks.integers(**{name: tensor})
    checks.shape(name, tensor, (None, 1)[: max(tensor.ndim, 1)], "[batch] or [batch, 1]")
    return tensor.shape[0]


def _mask(name: str, mask: Optional, batch: Size, heads: Size, rows: str) -> None:
    """The lowering checks that it spans the sequences."""
    if mask is None:
        return
    checks.mask_dtype(name, mask)
    checks.rank(name, mask, layout := f"[batch, 1 or heads, {rows}, keys]")
    if not checks.broadcasts(mask.shape[1:3], (heads, 1 if rows == "1" else None)):
        raise ValueError(f"{name} must be {layout}, with {heads} heads; got shape {mask.shape}")
    if mask.shape[0] != 1:
        _at_least(name, mask, batch)


def working_dtype(packed: DType, cache: DType, compute_dtype: str) -> DType:
    """What attention runs in."""
    if compute_dtype != "default":
        if compute_dtype not in _COMPUTE_DTYPES:
            raise ValueError(
                f"compute_dtype must be one of {('default', *_COMPUTE_DTYPES)}, "
                f"got {compute_dtype!r}"
            )
        return as_dtype(_COMPUTE_DTYPES[compute_dtype])
    if not is_float(packed) and not is_float(cache):
        raise ValueError("with an int32 input and an 8-bit cache, compute_dtype must be given")
    return packed if is_float(packed) else cache


def _input_dtype(
    name: str, packed: MetaTensor, scale: Optional, cache: MetaTensor, compute_dtype: str
) -> DType:
    if packed.dtype != INT32:
        checks.floats(**{f"{name}, unless it is int32,": packed})
    elif scale is None:
        raise ValueError(f"{name} is int32, so it needs qkv_out_scale")
    dtype = working_dtype(packed.dtype, cache.dtype, compute_dtype)
    for what, tensor in ((name, packed), ("the cache", cache)):
        if is_float(tensor.dtype) and tensor.dtype != dtype:
            source = name if compute_dtype == "default" else "compute_dtype"
            raise TypeError(
                f"expected one dtype, but {source} is {dtype}, {what} is {tensor.dtype}"
            )
    return dtype


def _rounding(round_type: int, high: float, low: float, stored: DType) -> None:
    if round_type not in (0, 1):
        raise ValueError(
            f"quant_round_type must be 0 (ties to even) or 1 (away from zero), got {round_type}"
        )
    least, most = (-128, 127) if stored.kind in "iu" else (-_FLOAT8_MOST, _FLOAT8_MOST)
    if not least <= low <= 0 < high <= most:
        raise ValueError(
            f"for {stored}, quant_min_bound must be from {least} to 0, and quant_max_bound above 0 "
            f"and up to {most}; got {low} and {high}"
        )


def _out_dtype(dtype: DType, out_scale: float, round_type: int, high: float, low: float) -> DType:
    checks.finite("out_scale", out_scale)
    if out_scale <= 0:
        return dtype
    stored = as_dtype("float8_e4m3fn") if high == _FLOAT8_MOST else INT8
    _rounding(round_type, high, low, stored)
    return stored


def _token_angles(tensor: Optional, dims: int, halves: bool, batch: Size, size: Size) -> None:
    checks.length("rotary_emb_dims", dims)
    if not dims:
        return
    if tensor is None:
        raise ValueError(f"rotary_emb_dims is {dims}, so rotary_tensor is needed")
    checks.floats(rotary_tensor=tensor)
    rotary.multiple("the head size", size, 2 * dims if halves else 2)
    expected = (2, 1 if tensor.shape[1:2] == (1,) else batch, *(1,) * (tensor.ndim - 3), size)
    checks.shape("rotary_tensor", tensor, expected, "[cos and sin, batch, ..., head size]")


def beams(name: str, offsets: MetaTensor, batch: Size, slots: Size) -> None:
    checks.integers(**{name: offsets})
    layout = "[batch / beams, beams, the cache's length]"
    checks.shape(name, offsets, (None, None, slots), layout)
    groups, width, _ = offsets.shape
    if groups is not None and width is not None:
        checks.agree("number of sequences", x=batch, **{name: groups * width})


def masked(
    x: MetaTensor,
    cache_kv: Optional,
    bias: Optional,
    src_mask: Optional,
    cum_offsets: Optional,
    sequence_lengths: Optional,
    rotary_tensor: Optional,
    beam_cache_offset: Optional,
    qkv_out_scale: Optional,
    out_shift: Optional,
    out_smooth: Optional,
    seq_len: int,
    rotary_emb_dims: int,
    use_neox_rotary_style: bool,
    compute_dtype: str,
    out_scale: float,
    quant_round_type: int,
    quant_max_bound: float,
    quant_min_bound: float,
) -> tuple[Optional, ...]:
    if cache_kv is None:
        raise ValueError("cache_kv is needed: the new key and value are written into it")
    if cum_offsets is not None:
        raise ValueError("cum_offsets must be None, as in Paddle: x has one row for each sequence")
    if sequence_lengths is None and src_mask is None:
        raise ValueError("give sequence_lengths or src_mask, to say how many tokens are cached")
    layout = "[2, batch, key heads, length, head size]"
    checks.shape("cache_kv", cache_kv, (2, None, None, None, None), layout)
    checks.floats(cache_kv=cache_kv)
    key_heads, slots, size = cache_kv.shape[2:]
    checks.length("cache_kv's length", slots)
    widths, batch = _widths("x", x, key_heads, size), x.shape[0]
    dtype = _input_dtype("x", x, qkv_out_scale, cache_kv, compute_dtype)
    _at_least("cache_kv", cache_kv, batch, axis=1)
    _per_channel(x.shape[1], _PROJECTION, bias=bias, qkv_out_scale=qkv_out_scale)
    _per_channel(widths.context, "heads * head size", out_shift=out_shift, out_smooth=out_smooth)
    _mask("src_mask", src_mask, batch, widths.heads, rows="1")
    if sequence_lengths is not None:
        _per_sequence("sequence_lengths", sequence_lengths)
        _at_least("sequence_lengths", sequence_lengths, batch)
    _token_angles(rotary_tensor, rotary_emb_dims, use_neox_rotary_style, batch, size)
    if beam_cache_offset is not None:
        beams("beam_cache_offset", beam_cache_offset, batch, slots)
        if beam_cache_offset.dtype != INT32:  # not every tensor library has the other integers
            beam_cache_offset = MetaTensor(beam_cache_offset.shape, INT64)
    dtype = _out_dtype(dtype, out_scale, quant_round_type, quant_max_bound, quant_min_bound)
    return MetaTensor((batch, widths.context), dtype), cache_kv, beam_cache_offset


def _block_caches(key_cache: MetaTensor, value_cache: MetaTensor, block_size: int) -> None:
    checks.rank("key_cache", key_cache, "[blocks, key heads, block size, head size]")
    checks.shape("value_cache", value_cache, key_cache.shape, "the shape of key_cache")
    if not key_cache.dtype == value_cache.dtype == BYTE:
        caches = {"key_cache, unless both are uint8,": key_cache, "value_cache": value_cache}
        checks.floats(**caches)
        checks.one_float_dtype(key_cache=key_cache, value_cache=value_cache)
    checks.agree("block size", block_size=block_size, key_cache=key_cache.shape[2])


def _cache_scales(cache: MetaTensor, batch: Size, is_dynamic: bool, **scales: Optional) -> None:
    for name, scale in scales.items():
        if scale is None and cache.dtype == BYTE:
            raise ValueError(f"the caches are uint8, so they need {name}")
        if scale is None:
            continue
        if cache.dtype != BYTE:
            raise TypeError(f"{name} is for uint8 caches, but these are {cache.dtype}")
        checks.floats(**{name: scale})
        if is_dynamic:
            layout = "[batch, key heads], with use_dynamic_cachekv_quant,"
            checks.shape(name, scale, (None, cache.shape[1]), layout)
            _at_least(name, scale, batch)
        else:
            checks.shape(name, scale, cache.shape[1:2], "[key heads]")


def _pre_caches(
    key: Optional, value: Optional, cache: MetaTensor, batch: Size, dtype: DType
) -> None:
    if key is None and value is None:
        return
    if key is None or value is None:
        raise ValueError("give both pre_key_cache and pre_value_cache, or neither")
    layout = "[batch, key heads, length, head size]"
    checks.shape("pre_key_cache", key, (None, cache.shape[1], None, cache.shape[3]), layout)
    checks.shape("pre_value_cache", value, key.shape, "the shape of pre_key_cache")
    _at_least("pre_key_cache", key, batch)
    checks.one_float_dtype(qkv=MetaTensor((), dtype), pre_key_cache=key, pre_value_cache=value)


def _angle_tables(tables: MetaTensor, batch: Size, size: Size) -> None:
    checks.floats(rope_emb=tables)
    rotary.multiple("the head size", size)
    layout = "[2, 1 or batch, positions, 1, head size or half of it]"
    width = size // 2 if size and tables.shape[-1:] != (size,) else size
    checks.shape("rope_emb", tables, (2, None, None, 1, width), layout)
    if tables.shape[1] != 1:
        _at_least("rope_emb", tables, batch, axis=1)


def block(
    qkv: MetaTensor,
    key_cache: MetaTensor,
    value_cache: MetaTensor,
    seq_lens_encoder: MetaTensor,
    seq_lens_decoder: MetaTensor,
    seq_lens_this_time: MetaTensor,
    padding_offsets: Optional,
    cum_offsets: Optional,
    cu_seqlens_q: MetaTensor,
    cu_seqlens_k: Optional,
    block_tables: MetaTensor,
    pre_key_cache: Optional,
    pre_value_cache: Optional,
    cache_k_quant_scales: Optional,
    cache_v_quant_scales: Optional,
    cache_k_dequant_scales: Optional,
    cache_v_dequant_scales: Optional,
    qkv_out_scale: Optional,
    qkv_bias: Optional,
    out_shift: Optional,
    out_smooth: Optional,
    max_enc_len_this_time: Optional,
    max_dec_len_this_time: Optional,
    rope_emb: Optional,
    mask: Optional,
    tgt_mask: Optional,
    max_seq_len: int,
    block_size: int,
    use_neox_style: bool,
    use_dynamic_cachekv_quant: bool,
    quant_round_type: int,
    quant_max_bound: float,
    quant_min_bound: float,
    out_scale: float,
    compute_dtype: str,
    rope_theta: float,
) -> tuple[MetaTensor, ...]:
    _block_caches(key_cache, value_cache, block_size)
    widths = _widths("qkv", qkv, key_cache.shape[1], size := key_cache.shape[3])
    checks.length("qkv's tokens", qkv.shape[0])
    dtype = _input_dtype("qkv", qkv, qkv_out_scale, key_cache, compute_dtype)

    batch = _per_sequence("seq_lens_this_time", seq_lens_this_time)
    for name, lengths in ("encoder", seq_lens_encoder), ("decoder", seq_lens_decoder):
        _per_sequence(f"seq_lens_{name}", lengths)
        _at_least(f"seq_lens_{name}", lengths, batch)
    if (bounds := _per_sequence("cu_seqlens_q", cu_seqlens_q)) is not None:
        _at_least("cu_seqlens_q", MetaTensor((max(bounds - 1, 0),), INT32), batch)
    checks.integers(
        padding_offsets=padding_offsets,
        cum_offsets=cum_offsets,
        cu_seqlens_k=cu_seqlens_k,
        block_tables=block_tables,
    )
    checks.rank("block_tables", block_tables, "[batch, blocks per sequence]")
    _at_least("block_tables", block_tables, batch)
    checks.length("the slots of a row of block_tables", (block_tables.shape[1] or 0) * block_size)
    for name, most in ("enc", max_enc_len_this_time), ("dec", max_dec_len_this_time):
        checks.integers(**{(name := f"max_{name}_len_this_time"): most})
        checks.shape(name, most, (1,) * (most is not None and most.ndim > 0), "one integer")

    _pre_caches(pre_key_cache, pre_value_cache, key_cache, batch, dtype)
    _cache_scales(
        *(key_cache, batch, use_dynamic_cachekv_quant),
        cache_k_quant_scales=cache_k_quant_scales,
        cache_v_quant_scales=cache_v_quant_scales,
        cache_k_dequant_scales=cache_k_dequant_scales,
        cache_v_dequant_scales=cache_v_dequant_scales,
    )
    _per_channel(qkv.shape[1], _PROJECTION, qkv_bias=qkv_bias, qkv_out_scale=qkv_out_scale)
    _per_channel(widths.context, "heads * head size", out_shift=out_shift, out_smooth=out_smooth)
    _mask("mask", mask, batch, widths.heads, rows="queries")
    _mask("tgt_mask", tgt_mask, batch, widths.heads, rows="1")
    if rope_emb is not None:
        _angle_tables(rope_emb, batch, size)
        rotary.base("rope_theta", rope_theta)
    rounding = quant_round_type, quant_max_bound, quant_min_bound
    if key_cache.dtype == BYTE:
        _rounding(*rounding, BYTE)
    out = MetaTensor((qkv.shape[0], widths.context), _out_dtype(dtype, out_scale, *rounding))
    return out, qkv, key_cache, value_cache


def longest_lengths(
    seq_lens_encoder: MetaTensor, seq_lens_decoder: MetaTensor, batch_size: MetaTensor
) -> tuple[MetaTensor, MetaTensor]:
    if not batch_size.ndim:
        raise ValueError("batch_size must be a tensor with a row for each sequence, not a number")
    for name, lengths in ("encoder", seq_lens_encoder), ("decoder", seq_lens_decoder):
        _per_sequence(f"seq_lens_{name}", lengths)
        _at_least(f"seq_lens_{name}", lengths, batch_size.shape[0])
    return MetaTensor((1,), INT32), MetaTensor((1,), INT32)

"""`fused_multi_transformer` as a stack of `Block`s, two for each layer."""

import math
from functools import partial
from typing import NamedTuple

from framework.base.devices import device_of
from framework.base.dtypes import INT64, Tensor
from framework.base.view import View
from framework.infermeta.fused import UPSCALE
from framework.infermeta.transformer import GATED
from framework.kernels.lowering.block import Activation, Block, Middle
from framework.kernels.lowering.fused import SECOND_STREAM, as_matrix, dropping, known_ring
from framework.kernels.lowering.layer_attention import LayerAttention, decode, prefill
from framework.kernels.lowering.rotation import Angles
from framework.kernels.lowering.step import GELU, IDENTITY, RELU, SILU, Norm, Step, Tools
from framework.kernels.program import Builder

PerLayer = tuple[View | None, ...] | None
_ACTIVATIONS = {"gelu": GELU, "relu": RELU, "geglu": GELU, "swiglu": SILU}
_DROPOUTS = 4  # in a layer: of the weights, of the activation, and at the end of each block


def _clear_padding(out: Tensor, lengths: Tensor) -> None:
    """Rows of a negative length, which only a GPU lets through, keep their NaN."""
    xp, lengths = device_of(out).xp, lengths[:, None, None]
    is_padding = (xp.arange(out.shape[1])[:, None] >= lengths) & (lengths >= 0)
    out[...] = xp.where(is_padding, xp.zeros((), out.dtype), out)


class Stack(NamedTuple):
    blocks: tuple[Block, ...]
    out: View  # [B, S, features], which the last block writes
    lengths: View | None  # [B]: the rows of `out` after these are set to zero

    def forward(self, tools: Tools, backend: str) -> None:
        # Outside a scope, what the first block derives from the indices serves the later ones too.
        self.blocks[0].forward(tools, backend)
        for block in self.blocks[1:]:
            with tools.program.scope():
                tools.repeat(block, partial(block.forward, tools, backend))
        if self.lengths is not None:
            tools.program.call(_clear_padding, self.out, self.lengths)


def _member(members: PerLayer, layer: int) -> View | None:
    return members[layer] if members else None


def _unrelated_seeds(seed_offset: Tensor, count: int) -> Tensor:
    xp = device_of(seed_offset).xp
    return seed_offset ^ (xp.arange(count)[:, None] * SECOND_STREAM * (xp.arange(2) == 0))


def _angles(tables: View | None, spans: int, in_halves: bool, size: int) -> Angles | None:
    if tables is None or not size:
        return None
    return Angles(size, size // (2 * spans) if in_halves else 1, tables[0, :, 0], tables[1, :, 0])


def multi_transformer(
    program: Builder,
    x: View,
    ln_scales: PerLayer,
    ln_biases: PerLayer,
    qkv_weights: tuple[View, ...],
    qkv_biases: PerLayer,
    linear_weights: tuple[View, ...],
    linear_biases: PerLayer,
    ffn_ln_scales: PerLayer,
    ffn_ln_biases: PerLayer,
    ffn1_weights: tuple[View, ...],
    ffn1_biases: PerLayer,
    ffn2_weights: tuple[View, ...],
    ffn2_biases: PerLayer,
    pre_layer_norm: bool,
    epsilon: float,
    residual_alpha: float,
    cache_kvs: PerLayer,
    beam_offset: View | None,
    pre_caches: PerLayer,
    seq_lens: View | None,
    rotary_embs: View | None,
    time_step: View | None,
    attn_mask: View | None,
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
    out: View,
    cache_kvs_out: PerLayer,
    context: View | None,
    seed_offset: View | None,
) -> Stack:
    (batch, length, features), ring_id = x.shape, known_ring(program, ring_id)
    *groups, size = qkv_weights[0].shape[:-1] if trans_qkvw else qkv_weights[0].shape[1:]
    all_heads, key_heads = math.prod(groups), gqa_group_size if gqa_group_size > 0 else groups[1]
    angles = _angles(rotary_embs, rotary_emb_dims, use_neox_rotary_style, size)
    seq_lens = None if seq_lens is None else seq_lens.reshape(batch)
    if attn_mask is not None and attn_mask.ndim < 4:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    heads, given = all_heads - 2 * key_heads, (seq_lens, angles, attn_mask)
    prefix = 0 if (first := _member(pre_caches, 0)) is None else first.shape[3]
    if time_step is None:
        positions = prefill(program, (batch, heads, length, prefix + length), *given)
        for source, target in zip(pre_caches or (), cache_kvs or (), strict=False):
            assert source is not None and target is not None
            program.keep_apart(source, target)
    else:
        assert cache_kvs and cache_kvs[0] is not None
        cache = cache_kvs[0][:, :batch]
        positions = decode(program, cache, time_step, *given, beam_offset, prefix)
        pre_caches = None  # they are in the caches by now
    # Attention does not write the rows of padding.
    make = program.empty if positions.queries is None else program.zeros
    context = make((batch, length, heads, size), x.dtype)
    count = _DROPOUTS * len(qkv_weights)
    seeds = seed_offset and program.derive((count, 2), INT64, _unrelated_seeds, seed_offset, count)
    dropouts = (dropping(dropout_rate, training, mode, seeds and seeds[n]) for n in range(count))

    def block(
        source: View,
        norm_parameters: tuple[View | None, View | None],
        weights: tuple[View, View],
        middle: Middle,
        bias: View | None,
        target: View,
        gain: float = 1.0,
    ) -> Block:
        norm = Norm(*norm_parameters, epsilon, centres=norm_type == "layernorm")
        before, after = (norm, None) if pre_layer_norm else (None, norm)
        closing = Step(None, target, bias, IDENTITY, *next(dropouts), source, after, residual_alpha)
        return Block(source, before, weights[0], None, middle, weights[1], gain, ring_id, closing)

    blocks, rows, result = [], as_matrix(program, x), as_matrix(program, out)
    between = program.empty(rows.shape, x.dtype)
    for layer, qkv in enumerate(qkv_weights):
        if trans_qkvw:
            qkv = program.reshape(qkv, all_heads * size, features).T
        else:
            qkv = program.reshape(qkv, features, all_heads * size)
        bias = _member(qkv_biases, layer)
        attention = LayerAttention(
            *(positions, context, key_heads, bias and program.reshape(bias, all_heads, size)),
            *(_member(cache_kvs, layer), _member(pre_caches, layer), next(dropouts)[0]),
        )
        norm = _member(ln_scales, layer), _member(ln_biases, layer)
        weights, bias = (qkv, linear_weights[layer]), _member(linear_biases, layer)
        # Attention always upscales what it keeps, which the other mode undoes.
        gain = 1.0 if mode == UPSCALE else 1 - dropout_rate
        blocks.append(block(rows, norm, weights, attention, bias, between, gain))

        step = Step(
            None, None, _member(ffn1_biases, layer), _ACTIVATIONS[activation], *next(dropouts)
        )
        norm = _member(ffn_ln_scales, layer), _member(ffn_ln_biases, layer)
        weights, bias = (ffn1_weights[layer], ffn2_weights[layer]), _member(ffn2_biases, layer)
        blocks.append(
            block(between, norm, weights, Activation(step, activation in GATED), bias, result)
        )
        rows = result
    counted = None if seq_lens is None else positions.queries or positions.keys
    return Stack(tuple(blocks), out, counted and counted.lengths)

"""Each fused op as a `Step` or a `Block`. The same functions lay out the gradients."""

import math

from framework.base.dtypes import Tensor
from framework.infermeta.fused import NO_RING, UPSCALE
from framework.kernels import collective
from framework.kernels.dropout import Dropout
from framework.kernels.lowering.block import Activation, Block
from framework.kernels.lowering.self_attention import SelfAttention
from framework.kernels.lowering.step import GELU, IDENTITY, RELU, Norm, Step
from framework.kernels.program import Builder

SECOND_STREAM = 0x5851F42D4C957F2D  # flips bits of the seed, so a block's two masks are unrelated


def as_matrix(program: Builder, tensor: Tensor | None, column_axes: int = 1) -> Tensor:
    if tensor is None:
        return None
    shape = tensor.shape
    return program.reshape(tensor, math.prod(shape[:-column_axes]), math.prod(shape[-column_axes:]))


def dropping(
    rate: float, training: bool, mode: str, seed_offset: Tensor | None, flip: int = 0
) -> tuple[Dropout | None, float]:
    """A step's `dropout` and `gain`."""
    if not training or not rate:
        return None, 1.0 if mode == UPSCALE else 1 - rate
    dropout = Dropout(rate, seed_offset, flip)
    return dropout, dropout.gain if mode == UPSCALE else 1.0


def known_ring(program: Builder, ring_id: int) -> int:
    if ring_id != NO_RING:
        program.check(collective.check_ring, ring_id)
    return ring_id


def bias_dropout_residual_layer_norm(
    program: Builder,
    x: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    ln_scale: Tensor | None,
    ln_bias: Tensor | None,
    rate: float,
    epsilon: float,
    training: bool,
    mode: str,
    out: Tensor,
    seed_offset: Tensor | None,
) -> Step:
    dropout, gain = dropping(rate, training, mode, seed_offset)
    norm = Norm(ln_scale, ln_bias, epsilon)
    return Step(
        as_matrix(program, x),
        as_matrix(program, out),
        bias,
        IDENTITY,
        dropout,
        gain,
        as_matrix(program, residual),
        norm,
    )


def feedforward(
    program: Builder,
    x: Tensor,
    linear1_weight: Tensor,
    linear2_weight: Tensor,
    linear1_bias: Tensor | None,
    linear2_bias: Tensor | None,
    ln1_scale: Tensor | None,
    ln1_bias: Tensor | None,
    ln2_scale: Tensor | None,
    ln2_bias: Tensor | None,
    dropout1_rate: float,
    dropout2_rate: float,
    activation: str,
    ln1_epsilon: float,
    ln2_epsilon: float,
    pre_layer_norm: bool,
    training: bool,
    mode: str,
    ring_id: int,
    add_residual: bool,
    out: Tensor,
    hidden: Tensor | None,
    projected: Tensor | None,
    seed_offset: Tensor | None,
) -> Block:
    rows = as_matrix(program, x)
    middle = Step(
        *(None, None, linear1_bias, RELU if activation == "relu" else GELU),
        *dropping(dropout1_rate, training, mode, seed_offset),
    )
    closing = Step(
        *(as_matrix(program, projected), as_matrix(program, out), linear2_bias, IDENTITY),
        *dropping(dropout2_rate, training, mode, seed_offset, SECOND_STREAM),
        residual=rows if add_residual else None,
        norm=None if pre_layer_norm else Norm(ln2_scale, ln2_bias, ln2_epsilon),
    )
    return Block(
        x=rows,
        pre_norm=Norm(ln1_scale, ln1_bias, ln1_epsilon) if pre_layer_norm else None,
        first_weight=linear1_weight,
        hidden=as_matrix(program, hidden),
        middle=Activation(middle),
        second_weight=linear2_weight,
        gain=1.0,
        ring_id=known_ring(program, ring_id),
        closing=closing,
    )


def multi_head_attention(
    program: Builder,
    x: Tensor,
    qkv_weight: Tensor | None,
    linear_weight: Tensor | None,
    pre_layer_norm: bool,
    pre_ln_scale: Tensor | None,
    pre_ln_bias: Tensor | None,
    ln_scale: Tensor | None,
    ln_bias: Tensor | None,
    pre_ln_epsilon: float,
    qkv_bias: Tensor | None,
    linear_bias: Tensor | None,
    cache_kv: Tensor | None,
    attn_mask: Tensor | None,
    dropout_rate: float,
    attn_dropout_rate: float,
    ln_epsilon: float,
    training: bool,
    mode: str,
    ring_id: int,
    add_residual: bool,
    num_heads: int,
    transpose_qkv_wb: bool,
    out: Tensor,
    cache_kv_out: Tensor | None,
    qkv: Tensor | None,
    context: Tensor | None,
    softmax_state: Tensor | None,
    projected: Tensor | None,
    seed_offset: Tensor | None,
) -> Block:
    rows, heads, size = as_matrix(program, x), 0, 0
    if qkv_weight is not None and transpose_qkv_wb:
        heads, size = num_heads, qkv_weight.shape[1] // (3 * num_heads)
    elif qkv_weight is not None:
        (heads, size), qkv_weight = qkv_weight.shape[1:3], as_matrix(program, qkv_weight).T
    middle = SelfAttention(
        sizes=(x.shape[0], x.shape[1], heads, size),
        bias=None if qkv_bias is None else program.reshape(qkv_bias, qkv_bias.size),
        cache=cache_kv,
        new_cache=cache_kv_out,
        mask=attn_mask,
        rate=attn_dropout_rate if training else 0.0,
        seed_offset=seed_offset,
        context=context,
        state=softmax_state,
    )
    closing = Step(
        *(as_matrix(program, projected), as_matrix(program, out), linear_bias, IDENTITY),
        *dropping(dropout_rate, training, mode, seed_offset, SECOND_STREAM),
        residual=rows if add_residual else None,
        norm=None if pre_layer_norm else Norm(ln_scale, ln_bias, ln_epsilon),
    )
    return Block(
        x=rows,
        pre_norm=Norm(pre_ln_scale, pre_ln_bias, pre_ln_epsilon) if pre_layer_norm else None,
        first_weight=qkv_weight,
        hidden=as_matrix(program, qkv, 3),
        middle=middle,
        second_weight=linear_weight,
        # Attention always upscales in training. The other mode is that times 1 - rate, in
        # training and in inference alike.
        gain=1.0 if mode == UPSCALE else 1 - attn_dropout_rate,
        ring_id=known_ring(program, ring_id),
        closing=closing,
    )

"""The calls that Paddle's documentation shows, with its arguments in its order."""

import numpy as np
import pytest

import framework as F
from framework.base.dtypes import FLOAT16, FLOAT32, FLOAT64
from framework.testing import TOLERANCE, assert_close


@pytest.fixture
def rand():
    F.seed(2023)
    rng = np.random.default_rng(2023)
    return lambda *shape, dtype=FLOAT32: rng.random(shape).astype(dtype)


def plain_attention(query, key, value, scale, mask=0.0):
    """Heads first, in float64."""
    query, key, value = (x.astype(FLOAT64) for x in (query, key, value))
    weights = np.exp(query @ key.swapaxes(2, 3) * scale + mask)
    return weights / weights.sum(axis=3, keepdims=True) @ value


def self_attention(q, scale):
    return plain_attention(*[q.swapaxes(1, 2)] * 3, scale).swapaxes(1, 2)


def assert_normalised(output, shape):
    assert (output.shape, output.dtype) == (shape, FLOAT32)
    np.testing.assert_allclose(output.mean(axis=-1), 0, atol=1e-5)
    np.testing.assert_allclose(output.std(axis=-1), 1, atol=1e-3)


def test_flash_attn_qkvpacked(rand):
    q = rand(1, 128, 2, 16)
    output, softmax = F.flash_attn_qkvpacked(np.stack([q, q, q], axis=2), 0.9, False, False)
    assert output.shape == q.shape and softmax is None
    assert output.mean() == pytest.approx(self_attention(q, 0.25).mean(), rel=0.05)


def test_flash_attn_unpadded_and_varlen_qkvpacked(rand):
    q = rand(2, 128, 8, 16, dtype=FLOAT16)
    cu, qq = np.arange(0, 384, 128, dtype="int32"), q.reshape(256, 8, 16)
    qkv = np.stack([qq, qq, qq], axis=2)  # on rank 3, this makes 8 slots of 3 heads
    unpadded, _ = F.flash_attn_unpadded(qq, qq, qq, cu, cu, 128, 128, 0.25, 0.0, False, False)
    assert_close(unpadded.reshape(q.shape), self_attention(q, 0.25), TOLERANCE[FLOAT16])
    packed, _ = F.flash_attn_varlen_qkvpacked(qkv, cu, cu, 128, 128, 0.25, 0.0, False, False)
    heads = q.swapaxes(1, 2)
    expected = plain_attention(heads[:, :6].repeat(3, axis=1), heads[:, 6:7], heads[:, 7:], 0.25)
    assert_close(packed, expected.swapaxes(1, 2).reshape(256, 18, 16), TOLERANCE[FLOAT16])


def test_variable_length_memory_efficient_attention():
    rng = np.random.default_rng(0)
    query, key, value = rng.standard_normal((3, 1, 8, 256, 32)).astype(FLOAT16)
    mask = rng.standard_normal((1, 1, 256, 256)).astype(FLOAT16)
    seq_lens, scale, pre_cache_length = np.array([256], "int32"), 32**-0.5, 0
    out = F.variable_length_memory_efficient_attention(
        query, key, value, seq_lens, seq_lens, mask, scale, pre_cache_length
    )
    assert_close(out, plain_attention(query, key, value, scale, mask), TOLERANCE[FLOAT16])


def test_memory_efficient_attention_with_paddles_argument_order(rand):
    # Its docstring has no example.
    q = rand(1, 128, 8, 16, dtype=FLOAT16)
    out = F.memory_efficient_attention(q, q, q, None, 0.0, 0.25, True)
    assert_close(out, self_attention(q, 0.25), TOLERANCE[FLOAT16])


def test_sparse_attention():
    x = np.array([[[[0, 1], [2, 3], [0, 1], [2, 3]]]], "float32")
    offset = np.array([[[0, 2, 4, 6, 8]]], "int32")
    columns = np.array([[[0, 1, 0, 1, 2, 3, 2, 3]]], "int32")
    padding, pairs = np.array([[1, 1, 1, 0]], "float32"), np.ones((4, 4), "float32")
    pairs[0, 1] = 0
    masked = F.sparse_attention(x, x, x, offset, columns, key_padding_mask=padding, attn_mask=pairs)
    first, second = [1.60885942, 2.60885954], [1.99830270, 2.99830270]
    np.testing.assert_allclose(masked, [[[[0, 1], second, [0, 1], [0, 1]]]], rtol=1e-6)
    output = F.sparse_attention(x, x, x, offset, columns)
    np.testing.assert_allclose(output, [[[first, second] * 2]], rtol=1e-6)


def test_fused_feedforward(rand):
    assert_normalised(F.fused_feedforward(rand(1, 8, 8), rand(8, 8), rand(8, 8)), (1, 8, 8))


def test_fused_bias_dropout_residual_layer_norm(rand):
    output = F.fused_bias_dropout_residual_layer_norm(rand(2, 4, 128), rand(2, 4, 128), rand(128))
    assert_normalised(output, (2, 4, 128))


def test_fused_multi_head_attention(rand):
    x, qkv_weight, linear_weight = rand(2, 4, 128), rand(3, 4, 32, 128), rand(128, 128)
    qkv_bias, linear_bias, attn_mask = rand(3, 4, 32), rand(128), rand(2, 4, 4, 4)
    output = F.fused_multi_head_attention(
        *(x, qkv_weight, linear_weight, False, None, None, None, None, 1e-5),
        *(qkv_bias, linear_bias, None, attn_mask),
    )
    assert_normalised(output, (2, 4, 128))


def test_attention_layer(rand):
    layer = F.nn.FusedMultiHeadAttention(128, 2)
    assert_normalised(layer(rand(2, 4, 128), None, None, attn_mask=rand(2, 2, 4, 4)), (2, 4, 128))


def test_feedforward_layer(rand):
    assert_normalised(F.nn.FusedFeedForward(8, 8)(rand(1, 8, 8)), (1, 8, 8))

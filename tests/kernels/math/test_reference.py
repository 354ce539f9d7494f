"""The math backend, which every other test trusts, against real PyTorch and Paddle."""

import numpy as np
import pytest

import framework
from framework import attn_bias
from framework import scaled_dot_product_attention as sdpa
from tests.support import assert_results_close, normal, qkv, reference

torch = pytest.importorskip("torch")
F64 = np.float64


def torch_results(function, grad, **arrays):
    leaves = {n: torch.tensor(x, requires_grad=x.dtype == F64) for n, x in arrays.items()}
    out = function(**leaves)
    out.backward(torch.tensor(grad))
    grads = {name: leaf.grad.numpy() for name, leaf in leaves.items() if leaf.requires_grad}
    return {"out": out.detach().numpy(), **grads}


MASKS = {
    "none": {},
    "bool": {"attn_mask": normal(2, 1, 11, 17) > -0.5},
    "float": {"attn_mask": normal(4, 11, 17, dtype=F64)},
    "padding": {"attn_mask": normal(2, 1, 1, 17, dtype=F64)},
}


@pytest.mark.parametrize(
    ("mask", "options"),
    [*((mask, {}) for mask in MASKS), ("none", {"is_causal": True}), ("bool", {"scale": -0.7})],
)
def test_sdpa_equals_pytorch(mask, options):
    def theirs(query, key, value, attn_mask=None):
        heads_first = (x.transpose(1, 2) for x in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return attend(*heads_first, attn_mask, enable_gqa=True, **options).transpose(1, 2)

    arrays, grad = qkv(2, 11, 17, 4, 2, 8, F64) | MASKS[mask], normal(2, 11, 4, 8, dtype=F64)
    assert_results_close(
        reference(sdpa, grad, **arrays, **options), torch_results(theirs, grad, **arrays)
    )


@pytest.mark.parametrize(("mask", "causal"), [*((mask, False) for mask in MASKS), ("none", True)])
def test_sdpa_equals_paddle(mask, causal):
    paddle = pytest.importorskip("paddle")
    arrays = qkv(2, 11, 17, 4, 2, 8, F64) | MASKS[mask]
    tensors = {name: paddle.to_tensor(array) for name, array in arrays.items()}
    theirs = paddle.nn.functional.scaled_dot_product_attention(**tensors, is_causal=causal)
    # Paddle holds the scale in float32.
    np.testing.assert_allclose(
        sdpa(**arrays, is_causal=causal, backend="math"), theirs.numpy(), atol=1e-6
    )


def test_attention_features_equal_a_pytorch_composition():
    lengths, offsets = np.array([17, 12]), np.array([6, 2])

    def theirs(query, key, value, mask, alibi_slopes, sinks):
        key, value = (x.repeat_interleave(2, dim=2) for x in (key, value))
        p = torch.arange(11)[:, None] + torch.tensor(offsets)[:, None, None, None]
        j = torch.arange(17)
        score = 2 * torch.tanh(torch.einsum("bihd,bjhd->bhij", query, key) * 0.3 / 2)
        score = score - alibi_slopes[:, None, None] * (p - j).abs() + mask
        seen = (p - 4 <= j) & (j <= p + 1) & (j < torch.tensor(lengths)[:, None, None, None])
        logits = torch.cat(
            [score.where(seen, -np.inf), sinks[:, None, None].expand(2, 4, 11, 1)], 3
        )
        return torch.einsum("bhij,bjhd->bihd", logits.softmax(3)[..., :-1], value)

    arrays = qkv(2, 11, 17, 4, 2, 8, F64) | {"mask": normal(11, 17, dtype=F64)}
    arrays |= {"alibi_slopes": normal(4, dtype=F64), "sinks": normal(4, dtype=F64, seed=1)}
    options = {
        "scale": 0.3,
        "softcap": 2.0,
        "window": (4, 1),
        "kv_lens": lengths,
        "q_offset": offsets,
    }
    grad = normal(2, 11, 4, 8, dtype=F64)
    ours = reference(framework.attention, grad, **arrays, **options)
    assert_results_close(ours, torch_results(theirs, grad, **arrays))


def test_lse_and_merge():
    query, key, value = qkv(2, 5, 40, 2, 2, 8, F64).values()
    whole = framework.attention(query, key, value, return_lse=True)
    scores = torch.tensor(np.einsum("bihd,bjhd->bhij", query, key) / 8**0.5)
    np.testing.assert_allclose(whole[1], scores.logsumexp(3).numpy(), atol=1e-12)
    for cut in (0, 13):
        a, b = (
            framework.attention(query, key[:, keys], value[:, keys], return_lse=True)
            for keys in (slice(cut), slice(cut, None))
        )
        for found, expected in zip(framework.merge_attention(*a, *b), whole, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-12)
    empty = framework.attention(query, key[:, :0], value[:, :0], return_lse=True)
    np.testing.assert_equal(framework.merge_attention(*empty, *empty), empty)


def test_paged_cache_equals_contiguous_keys():
    query, key, value = qkv(2, 3, 11, 4, 2, 8, F64).values()
    pools, table = np.full((2, 9, 4, 2, 8), np.nan), np.array([[7, 2, 5], [0, 8, -1]])
    framework.write_kv_cache(*pools, key, value, table, [11, 6])
    paged = framework.attention(query, *pools, block_table=table, kv_lens=[11, 6], causal=True)
    for b, first in enumerate((0, 5)):
        keys, seen = (
            (slice(b, b + 1), slice(first, None)),
            np.tri(3, 11 - first, 8 - first, dtype=bool),
        )
        np.testing.assert_allclose(
            paged[b], sdpa(query[b : b + 1], key[keys], value[keys], seen)[0], atol=1e-12
        )


def test_variable_length_equals_a_loop():
    q, k, v = (x.swapaxes(1, 2) for x in qkv(2, 9, 14, 4, 2, 8, F64).values())
    op = framework.variable_length_memory_efficient_attention
    out = op(q, k, v, [9, 4], [9, 4], causal=True, pre_cache_length=5)
    for b, n in enumerate((9, 4)):
        rows = (x[b, :, :size].swapaxes(0, 1) for x, size in ((q, n), (k, n + 5), (v, n + 5)))
        expected = sdpa(*rows, np.tri(n, n + 5, 5, dtype=bool), backend="math")
        np.testing.assert_allclose(out[b, :, :n].swapaxes(0, 1), expected, atol=1e-12)
        assert not out[b, :, n:].any()


def test_packed_qkv_uses_paddles_head_order():
    packed = normal(2, 6, 5, 2, 8, dtype=F64)
    expected = sdpa(packed[:, :, :3].reshape(2, 6, 6, 8), packed[:, :, 3], packed[:, :, 4])
    np.testing.assert_allclose(framework.flash_attn_qkvpacked(packed)[0], expected, atol=1e-12)


BIASES = {
    "triangle": lambda m, tensor: m.LowerTriangularMask(),
    "triangle with bias": lambda m, tensor: m.LowerTriangularMask().add_bias(
        tensor(normal(1, 2, 9, 12))
    ),
    "blocks": lambda m, tensor: m.BlockDiagonalMask.from_seqlens([2, 7], [8, 4]),
    "causal blocks": lambda m, tensor: m.BlockDiagonalMask.from_seqlens(
        [2, 7], [4, 8]
    ).make_causal(),
    "padded keys": lambda m, tensor: m.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [5, 4], 6, [6, 5], tensor(np.array([1, 0], np.int32))
    ),
}


@pytest.mark.parametrize("name", BIASES)
def test_bias_classes_equal_paddles_dense_masks(name, target):
    paddle = pytest.importorskip("paddle")
    from paddle.incubate.nn import attn_bias as theirs

    dense = BIASES[name](theirs, paddle.to_tensor).materialize([1, 2, 9, 12]).numpy()
    np.testing.assert_array_equal(
        BIASES[name](attn_bias, np.asarray).materialize([1, 2, 9, 12]), dense
    )
    inputs = qkv(1, 9, 12, 2, 2, 8)
    out, pullback = framework.vjp(
        framework.memory_efficient_attention,
        *map(target.to_device, inputs.values()),
        BIASES[name](attn_bias, target.to_device),
    )
    grads = pullback(target.to_device(inputs["query"]), list(inputs))
    found = {name: target.to_host(array) for name, array in ({"out": out} | grads).items()}
    assert_results_close(
        found, reference(sdpa, inputs["query"], list(inputs), **inputs, attn_mask=dense)
    )


def test_block_masks_join_and_split_tensors():
    tensors = [normal(2, 3, 2, 8), normal(1, 5, 2, 8)]
    mask, joined = attn_bias.BlockDiagonalMask.from_tensor_list(tensors)
    outs = mask.split(framework.memory_efficient_attention(joined, joined, joined, mask))
    for out, x in zip(outs, tensors, strict=True):
        np.testing.assert_allclose(out, sdpa(x, x, x), atol=1e-5)

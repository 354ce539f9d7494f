"""The fused blocks against PyTorch compositions, and their dropout, threads and rings."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework import fused_bias_dropout_residual_layer_norm as fused_norm
from framework import fused_feedforward, fused_multi_head_attention
from framework.base.dtypes import ACCUMULATOR, FLOAT32, FLOAT64, FLOATS
from framework.kernels import collective
from framework.testing import CPU, TOLERANCE, assert_close

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(params=["tuned", "math"])
def backend(request):
    with framework.sdpa_kernel(["flash", "mem_efficient"] if request.param == "tuned" else "math"):
        yield request.param


def run(target, op, arguments, grad=None, wrt=None):
    """Each output by number, and each gradient by name, on the host."""
    moved = {
        k: target.to_device(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()
    }
    result, pullback = (op(**moved), None) if grad is None else framework.vjp(op, **moved)
    found = dict(enumerate(result if isinstance(result, tuple) else [result]))
    found |= {} if pullback is None else pullback(target.to_device(grad), wrt)
    return {name: target.to_host(array) for name, array in found.items()}


def run_pytorch(composition, arguments, grad):
    leaves = {
        name: torch.tensor(array.astype(FLOAT64), requires_grad=True)
        for name, array in arguments.items()
        if isinstance(array, np.ndarray) and array.dtype in FLOATS
    }
    outputs = composition(**arguments | leaves)
    seed = torch.tensor(grad.astype(FLOAT64))
    grads = torch.autograd.grad(outputs[0], [*leaves.values()], seed, materialize_grads=True)
    found = dict(enumerate(outputs)) | dict(zip(leaves, grads, strict=True))
    return {name: tensor.detach().numpy() for name, tensor in found.items()}


def assert_matches(found, expected, dtype):
    for name, array in found.items():
        factor = 1 if isinstance(name, int) else 2
        assert_close(array, expected[name], TOLERANCE[dtype] * factor, str(name))


def torch_norm(x, scale, shift, epsilon):
    return F.layer_norm(x, x.shape[-1:], scale, shift, epsilon)


def at_inference(x, rate, mode):
    return x * (1 - rate) if mode == "downscale_in_infer" else x


def torch_fused_norm(x, residual, bias, ln_scale, ln_bias, dropout_rate, ln_epsilon, mode, **_):
    total = residual + at_inference(x + bias, dropout_rate, mode)
    return [torch_norm(total, ln_scale, ln_bias, ln_epsilon)]


def torch_feedforward(x, pre_layer_norm, add_residual, mode, activation, **a):
    h = torch_norm(x, a["ln1_scale"], a["ln1_bias"], a["ln1_epsilon"]) if pre_layer_norm else x
    h = getattr(F, activation)(h @ a["linear1_weight"] + a["linear1_bias"])
    h = at_inference(h, a["dropout1_rate"], mode) @ a["linear2_weight"] + a["linear2_bias"]
    y = at_inference(h, a["dropout2_rate"], mode) + x * add_residual
    return [y if pre_layer_norm else torch_norm(y, a["ln2_scale"], a["ln2_bias"], a["ln2_epsilon"])]


def torch_attention(x, pre_layer_norm, add_residual, mode, cache_kv, attn_mask, **a):
    (batch, length, features), weight, h = x.shape, a["qkv_weight"], x
    if pre_layer_norm:
        h = torch_norm(x, a["pre_ln_scale"], a["pre_ln_bias"], a["pre_ln_epsilon"])
    weight = weight.T if a["transpose_qkv_wb"] else weight.reshape(-1, features)
    qkv = F.linear(h, weight, a["qkv_bias"].flatten()).view(batch, length, 3, a["num_heads"], -1)
    qkv = qkv.permute(2, 0, 3, 1, 4)
    kv = qkv[1:] if cache_kv is None else torch.cat([cache_kv, qkv[1:]], 3)
    mask = torch.tensor(attn_mask != 0) if isinstance(attn_mask, np.ndarray) else attn_mask
    context = F.scaled_dot_product_attention(qkv[0], *kv, mask).transpose(1, 2).flatten(2)
    y = at_inference(context, a["attn_dropout_rate"], mode) @ a["linear_weight"] + a["linear_bias"]
    y = at_inference(y, a["dropout_rate"], mode) + x * add_residual
    y = y if pre_layer_norm else torch_norm(y, a["ln_scale"], a["ln_bias"], a["ln_epsilon"])
    return [y] if cache_kv is None else [y, kv]


class Draw:
    """Random inference arguments for each op."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), dtype

    def normal(self, *shape, fan_in=1):
        return (self.rng.standard_normal(shape) / fan_in**0.5).astype(self.dtype)

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def vectors(self, size, *names):
        dtype = self.choice(self.dtype, ACCUMULATOR[self.dtype])
        return {name: self.normal(size).astype(dtype) for name in names}

    def common(self, *shape):
        mode = self.choice("upscale_in_train", "downscale_in_infer")
        return {"x": self.normal(*shape), "training": False, "mode": mode}

    def block(self, *shape):
        flags = {name: self.choice(True, False) for name in ("pre_layer_norm", "add_residual")}
        return self.common(*shape) | flags

    def norm(self, batch, length, features):
        return {
            **self.common(batch, length, features),
            **self.vectors(features, "bias", "ln_scale", "ln_bias"),
            "residual": self.normal(batch, length, features),
            "dropout_rate": 0.3,
            "ln_epsilon": self.choice(1e-5, 0.1),
        }

    def feedforward(self, batch, length, features):
        hidden = 2 * features + self.choice(0, 1)
        # Near zero, a half type's rounding can switch a unit off, and its whole gradient with it.
        activation = self.choice("relu", "gelu") if self.dtype.itemsize > 2 else "gelu"
        return {
            **self.block(batch, length, features),
            **self.vectors(features, "ln1_scale", "ln1_bias", "ln2_scale", "ln2_bias"),
            **self.vectors(features, "linear2_bias"),
            **self.vectors(hidden, "linear1_bias"),
            "linear1_weight": self.normal(features, hidden, fan_in=features),
            "linear2_weight": self.normal(hidden, features, fan_in=hidden),
            "dropout1_rate": 0.2,
            "dropout2_rate": 0.4,
            "activation": activation,
            "ln1_epsilon": 1e-2,
            "ln2_epsilon": 1e-1,
        }

    def attention(self, batch, length, features, transposed=None):
        heads = math.gcd(features, 6)
        parts, cached = (3, heads, features // heads), self.choice(None, 0, 21)
        transposed = self.choice(True, False) if transposed is None else transposed
        shape = (features, 3 * features) if transposed else (*parts, features)
        mask = self.normal(batch, 1, length, length + (cached or 0))
        keep = (mask > 0) | np.eye(*mask.shape[2:], dtype=bool)
        return {
            **self.block(batch, length, features),
            **self.vectors(features, "pre_ln_scale", "pre_ln_bias", "ln_scale", "ln_bias"),
            **self.vectors(features, "linear_bias"),
            "qkv_weight": self.normal(*shape, fan_in=2 * features),
            "qkv_bias": self.normal(*((3 * features,) if transposed else parts), fan_in=4),
            "linear_weight": self.normal(features, features, fan_in=features),
            "cache_kv": None if cached is None else self.normal(2, batch, heads, cached, parts[2]),
            "attn_mask": self.choice(None, mask, keep, keep * -3),
            "num_heads": heads,
            "transpose_qkv_wb": transposed,
            "dropout_rate": 0.2,
            "attn_dropout_rate": 0.4,
            "pre_ln_epsilon": 1e-2,
            "ln_epsilon": 1e-1,
        }


OPS = {
    "norm": (fused_norm, torch_fused_norm),
    "feedforward": (fused_feedforward, torch_feedforward),
    "attention": (fused_multi_head_attention, torch_attention),
}


def check_against_pytorch(target, kind, seed, dtype, *shape):
    draw, (op, composition) = Draw(seed, dtype), OPS[kind]
    arguments, grad = getattr(draw, kind)(*shape), draw.normal(*shape)
    expected = run_pytorch(composition, arguments, grad)
    found = run(target, op, arguments, grad)
    assert set(found) == set(expected)
    assert_matches(found, expected, dtype)
    assert_matches(run(target, op, arguments), expected, dtype)


@pytest.mark.parametrize("kind", OPS)
@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(FLOATS),
    shape=st.tuples(st.integers(1, 2), st.integers(3, 9), st.integers(15, 50)),
)
def test_changing_odd_shapes_match_pytorch(target, backend, kind, seed, dtype, shape):
    check_against_pytorch(target, kind, seed, dtype, *shape)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("tokens", [2, 5, 40, 701])
@pytest.mark.parametrize("kind", OPS)
def test_sizes_that_use_several_threads_match_pytorch(kind, tokens, dtype):
    check_against_pytorch(CPU, kind, tokens, dtype, 1, tokens, 150 if tokens > 40 else 390)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_gelu_is_exact_far_into_both_tails(target, backend, dtype):
    points = np.concatenate([np.linspace(-9, 9, 181), [-1e30, -50, 50, 1e30]]).astype(dtype)
    one = np.ones((1, 1), dtype)
    arguments = {"x": one, "training": False, "activation": "gelu"}
    arguments |= {"pre_layer_norm": True, "add_residual": False}
    arguments |= {"linear1_weight": np.zeros((1, len(points)), dtype), "linear1_bias": points}
    arguments |= {"linear2_weight": np.ones((len(points), 1), dtype)}
    found = run(target, fused_feedforward, arguments, one)
    x = points.astype(FLOAT64)
    below = np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in x])
    slope = below + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    close = {"rtol": TOLERANCE[dtype], "atol": 4 * np.finfo(dtype).eps}
    np.testing.assert_allclose(found["linear2_weight"][:, 0], x * below, **close)
    np.testing.assert_allclose(found["linear1_bias"], slope, **close)


def test_norm_of_rows_far_from_zero(target, backend):
    x = (1000 + np.random.default_rng(0).integers(-8, 9, (3, 64)) / 4).astype(FLOAT32)
    out = run(target, fused_norm, {"x": x, "residual": x, "training": False})[0]
    expected = torch_norm(torch.tensor(2 * x.astype(FLOAT64)), None, None, 1e-5)
    assert_close(out, expected.numpy(), TOLERANCE[FLOAT32])


def all_ones_feedforward(target, rows=64, **options):
    """Each output element is 1 times its own two dropout factors."""
    eye = np.eye(128, dtype=FLOAT32)
    arguments = {"x": np.zeros((rows, 128), FLOAT32), "linear1_bias": np.ones(128, FLOAT32)}
    arguments |= {"linear1_weight": eye, "linear2_weight": eye, "pre_layer_norm": True}
    return run(target, fused_feedforward, arguments | options)[0]


@pytest.mark.parametrize(("mode", "kept"), [("upscale_in_train", 4), ("downscale_in_infer", 1)])
def test_the_two_dropouts_are_unrelated_and_scale_by_mode(target, backend, mode, kept):
    framework.seed(3)
    out, following = (all_ones_feedforward(target, mode=mode) for _ in range(2))
    assert set(np.unique(out)) == {0, kept}
    assert abs((out != 0).mean() - 0.25) < 0.02
    assert len(np.unique(out, axis=0)) == len(out)
    assert (following != out).any()
    framework.seed(3)
    np.testing.assert_array_equal(all_ones_feedforward(target, mode=mode), out)


def test_rate_of_one_drops_everything_only_in_training(target, backend):
    assert not all_ones_feedforward(target, 2, dropout1_rate=1.0).any()
    assert (all_ones_feedforward(target, 2, dropout1_rate=1.0, training=False) == 1).all()


@pytest.mark.parametrize(("mode", "kept"), [("upscale_in_train", 4), ("downscale_in_infer", 1)])
def test_attention_dropout_and_output_dropout_are_unrelated(mode, kept):
    # Uniform weights over one-hot values make the output the attention's own dropout mask.
    size = 96
    weight = np.zeros((3, 1, size, size), FLOAT32)
    weight[2, 0] = eye = np.eye(size, dtype=FLOAT32)
    framework.seed(0)
    out = fused_multi_head_attention(
        *(eye[None], weight, eye * size, True, np.full(size, (size - 1) ** 0.5 / size)),
        *(np.full(size, 1 / size), None, None, 0.0),
        mode=mode,
        add_residual=False,
    )
    is_kept = out > kept / 2
    np.testing.assert_allclose(out, is_kept * kept, atol=1e-4)
    assert abs(is_kept.mean() - 0.25) < 0.02


@pytest.mark.parametrize("kind", OPS)
def test_each_gradient_alone(target, kind):
    draw, op = Draw(4, FLOAT32), OPS[kind][0]
    arguments, grad = getattr(draw, kind)(1, 3, 8) | {"training": True}, draw.normal(1, 3, 8)
    if kind == "attention":
        arguments |= {"cache_kv": draw.normal(2, 1, 2, 2, 4), "attn_mask": draw.normal(3, 5)}
    framework.seed(0)
    together = run(target, op, arguments, grad)
    for name in (name for name in together if isinstance(name, str)):
        framework.seed(0)
        alone = run(target, op, arguments, grad, [name])
        assert_close(alone[name], together[name], TOLERANCE[FLOAT32], name)


def test_decoding_with_a_cache_equals_one_causal_call(target):
    arguments = Draw(0, FLOAT32).attention(2, 4, 16) | {"cache_kv": None, "attn_mask": None}
    whole = run(target, fused_multi_head_attention, arguments | {"attn_mask": np.tri(4, dtype=int)})
    cache = np.zeros((2, 2, 2, 0, 8), FLOAT32)
    for token in range(4):
        step = {"x": arguments["x"][:, token : token + 1], "cache_kv": cache}
        out, cache = run(target, fused_multi_head_attention, arguments | step).values()
        assert_close(out[:, 0], whole[0][:, token], TOLERANCE[FLOAT32])


def test_hidden_rows_and_padded_cache_slots_stay_finite(target, backend):
    draw = Draw(0, FLOAT32)
    arguments, grad = draw.attention(2, 3, 16), draw.normal(2, 3, 16)
    keep = np.arange(43) >= np.array([5, 43]).reshape(2, 1, 1, 1)
    arguments |= {"cache_kv": draw.normal(2, 2, 2, 40, 8), "attn_mask": keep}
    expected = run(target, fused_multi_head_attention, arguments, grad)
    arguments["cache_kv"][:, :, :, :5] = np.nan
    found = run(target, fused_multi_head_attention, arguments, grad)
    del found[1]
    assert all(np.isfinite(array).all() for array in found.values())
    assert_matches(found, expected, FLOAT32)


def test_thread_count_changes_no_mask(restore_threads):
    draw = Draw(0, FLOAT32)
    arguments, grad = draw.attention(2, 200, 96) | {"training": True}, draw.normal(2, 200, 96)
    results, inference = [], arguments | {"training": False}
    for threads in (1, 3):
        framework.set_num_threads(threads)
        framework.seed(0)
        results.append(run(CPU, fused_multi_head_attention, arguments, grad))
    with ThreadPoolExecutor(3) as callers:
        outs = [*callers.map(run, [CPU] * 6, [OPS["attention"][0]] * 6, [inference] * 6)]
    assert_matches(*results, FLOAT32)
    for out in outs:
        np.testing.assert_array_equal(out[0], outs[0][0])


@pytest.mark.parametrize(
    ("kind", "split_axes"),
    [
        ("feedforward", {"linear1_weight": 1, "linear1_bias": 0, "linear2_weight": 0}),
        ("attention", {"qkv_weight": 1, "qkv_bias": 1, "linear_weight": 0}),
    ],
)
@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_ranks_of_a_ring_add_up_to_the_whole_block(monkeypatch, kind, split_axes, pre_layer_norm):
    """Two threads stand in for the ranks, so that this is a test of where the sums are taken."""
    posted, barrier = {}, threading.Barrier(2, timeout=60)

    def all_reduce(array, ring_id):
        posted[threading.get_ident()] = array.copy()
        barrier.wait()
        array[...] = sum(posted.values())
        barrier.wait()

    monkeypatch.setattr(collective, "all_reduce", all_reduce)
    monkeypatch.setattr(collective, "check_ring", lambda ring_id: None)
    draw, op = Draw(0, FLOAT64), OPS[kind][0]
    if kind == "attention":
        arguments = draw.attention(2, 3, 8, False) | {"cache_kv": None, "attn_mask": None}
    else:
        arguments = draw.feedforward(2, 3, 8)
    arguments, grad = arguments | {"pre_layer_norm": pre_layer_norm}, draw.normal(2, 3, 8)
    whole = run(CPU, op, arguments, grad)

    def share(arrays, rank):
        parts = {n: np.array_split(arrays[n], 2, axis)[rank] for n, axis in split_axes.items()}
        return arrays | parts

    with ThreadPoolExecutor(2) as ranks:
        results = [
            ranks.submit(run, CPU, op, share(arguments, rank) | {"ring_id": 0}, grad)
            for rank in range(2)
        ]
    for rank, result in enumerate(results):
        assert_matches(result.result(), share(whole, rank), FLOAT64)

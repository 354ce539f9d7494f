"""Unchanged Paddle code under `accelerate`."""

import inspect
import pkgutil

import numpy as np
import pytest

import framework
from framework.testing import assert_close
from tests.interop.calls import converted, good_calls, is_random
from tests.support import normal, python

paddle = pytest.importorskip("paddle")

from paddle.incubate.nn import attn_bias  # noqa: E402
from paddle.incubate.nn.memory_efficient_attention import memory_efficient_attention  # noqa: E402
from paddle.nn.functional import scaled_dot_product_attention as sdpa  # noqa: E402
from paddle.nn.functional.flash_attention import (  # noqa: E402
    flash_attention,
    flash_attn_qkvpacked,
)

from framework.interop.paddle import switch as tables  # noqa: E402

nn, fused = paddle.nn, paddle.incubate.nn
GPU_ONLY = tables.HALF_TYPES_ON_GPU | tables.ON_GPU


def tensor(*shape, seed=0):
    return paddle.to_tensor(normal(*shape, seed=seed), stop_gradient=False)


def with_gradients(run, sources):
    outputs = [x for x in paddle.utils.flatten(run()) if x is not None]
    loss = (outputs[0] * paddle.to_tensor(normal(*outputs[0].shape, seed=9))).sum()
    return [x.numpy() for x in (*outputs, *paddle.grad(loss, list(sources)))]


def assert_all_close(found, expected):
    scale = max(map(np.linalg.norm, expected))  # the gradient of a key's bias is only rounding
    for x, truth in zip(found, expected, strict=True):
        assert x.shape == truth.shape
        assert np.linalg.norm(x - truth) <= 4e-5 * max(np.linalg.norm(truth), 0.01 * scale)


def same_under_switch(run, *sources):
    expected = with_gradients(run, sources)
    with framework.accelerate() as switch:
        assert_all_close(with_gradients(run, sources), expected)
    return switch


Q, K, V = tensor(2, 5, 4, 8), tensor(2, 7, 2, 8, seed=1), tensor(2, 7, 2, 8, seed=2)
BIAS, KEPT = tensor(4, 5, 7), paddle.to_tensor(np.tri(5, 7, 1, dtype=bool))
TAKEN = {
    "grouped heads": lambda: sdpa(Q, K, V, scale=0.2),
    "a bias": lambda: sdpa(Q, K, V, BIAS),
    "a bool mask": lambda: sdpa(query=Q, key=K, value=V, attn_mask=KEPT, name="x"),
    "causal drops the mask": lambda: sdpa(Q, K, V, BIAS, is_causal=True, backend="any"),
    "a scale of 0": lambda: sdpa(Q, K, V, None, 0.5, training=False, scale=0.0),
    "an edited result": lambda: sdpa(Q, K, V).scale_(2.0),
    "no batch": lambda: sdpa(Q[0], K[0], V[0], BIAS),
    "heads first": lambda: paddle.compat.nn.functional.scaled_dot_product_attention(Q, Q, Q),
    "flash": lambda: flash_attention(Q, Q * 2, Q, causal=True),
    "packed": lambda: flash_attn_qkvpacked(paddle.stack([Q, Q * 2, -Q], 2)),
}
LEFT = {
    "a batch that broadcasts": lambda: sdpa(Q, K[:1], V[:1]),
    "a mask that grows the batch": lambda: sdpa(Q[:1], K[:1], V[:1], tensor(2, 1, 5, 7)),
    "a negative rate": lambda: sdpa(Q, K, V, dropout_p=-1.0),
    "an infinite scale": lambda: sdpa(Q, K, V, scale=np.inf).isnan().astype("float32") + Q,
    "weights": lambda: flash_attention(Q, Q, Q, return_softmax=True),
    "an ignored scale": lambda: flash_attention(Q, Q, Q, softmax_scale=3.0),
}


@pytest.mark.parametrize("name", [*TAKEN, *LEFT])
def test_functions_mean_what_paddles_do(name):
    switch = same_under_switch((TAKEN | LEFT)[name], Q)
    assert (switch.taken, sum(switch.left.values())) == (name in TAKEN, name in LEFT)


@pytest.mark.parametrize(
    "call",
    [
        lambda: sdpa(Q, K, V, enable_gqa=False),
        lambda: sdpa(Q, K, V, KEPT.astype("int32")),
        lambda: sdpa(Q, K, V[:, :3]),
        lambda: sdpa(Q.numpy(), K, V),
        lambda: flash_attention(Q[0], Q[0], Q[0]),
        lambda: flash_attention(Q),
    ],
)
def test_errors_are_paddles(call):
    with pytest.raises(Exception) as expected:
        call()
    with framework.accelerate(), pytest.raises(expected.type) as found:
        call()
    assert str(found.value) == str(expected.value)


def test_a_transformer_trains_and_decodes():
    paddle.seed(0)
    model, source, target = nn.Transformer(16, 2, 1, 1, 24, 0.0), tensor(2, 7, 16), tensor(2, 5, 16)
    padding = paddle.to_tensor(np.arange(7) < np.array([7, 4]).reshape(2, 1, 1, 1))
    masks = padding, model.generate_square_subsequent_mask(5), padding.astype("int64")
    switch = same_under_switch(lambda: model(source, target, *masks), source, *model.parameters())
    assert (switch.taken, switch.left) == (3, {})

    def decode():
        cache = model.decoder.gen_cache(source)
        for step in range(2):
            out, cache = model.decoder(target[:, step : step + 1], source, cache=cache)
        return out, cache[0][0].k

    assert same_under_switch(decode, source).taken == 4
    layer = nn.MultiHeadAttention(16, 2, need_weights=True)
    assert same_under_switch(lambda: layer(source), source).taken == 0


@pytest.mark.parametrize("path", [path for path, ours in GPU_ONLY.items() if hasattr(ours, "op")])
def test_gpu_only_functions_run_our_samples(path):
    theirs, op = pkgutil.resolve_name(path), GPU_ONLY[path].op
    parameters = [inspect.signature(x).parameters.values() for x in (theirs, op.function)]
    assert [(x.name, x.kind) for x in parameters[0]] == [(x.name, x.kind) for x in parameters[1]]

    for kwargs in [x for x in good_calls(op) if not is_random(op, x)][:2]:
        given = converted(kwargs, paddle.to_tensor)
        with pytest.raises((RuntimeError, AssertionError, AttributeError, ValueError, TypeError)):
            theirs(**given)
        with framework.sdpa_kernel("math"), framework.accelerate() as switch:
            found, expected = theirs(**given), op.function(**kwargs)
        assert switch.taken == 1
        for x, truth in zip(*map(paddle.utils.flatten, (found, expected)), strict=True):
            assert x is truth is None or np.array_equal(x.numpy(), truth, equal_nan=True)


def plain_and_fused(before):
    """Paddle's plain encoder layer, and its fused one with the same weights."""
    paddle.seed(0)
    plain = nn.TransformerEncoderLayer(16, 2, 24, 0.0, normalize_before=before)
    layer = fused.FusedTransformerEncoderLayer(16, 2, 24, 0.0, normalize_before=before)
    theirs, ours = plain.self_attn, layer.fused_attn
    weights = [
        x.weight.T.reshape([2, 8, 16]) for x in (theirs.q_proj, theirs.k_proj, theirs.v_proj)
    ]
    ours.qkv_weight.set_value(paddle.stack(weights))
    ours.linear_weight.set_value(theirs.out_proj.weight)
    layer.ffn._linear1_weight.set_value(plain.linear1.weight)
    layer.ffn._linear2_weight.set_value(plain.linear2.weight)
    return plain, layer


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("full_graph", [None, False, True], ids=["dynamic", "bytecode", "whole"])
def test_fused_layers_train_on_a_cpu(before, full_graph):
    (plain, layer), x = plain_and_fused(before), tensor(2, 7, 16)
    mask = paddle.to_tensor(np.tri(7, dtype=bool)[None, None])
    expected = with_gradients(lambda: plain(x * 2, mask), [x, plain.linear1.weight])

    def run(x):
        return layer(x * 2, mask)

    with framework.sdpa_kernel("math"), framework.accelerate() as switch:
        run = run if full_graph is None else paddle.jit.to_static(run, full_graph=full_graph)
        assert_all_close(with_gradients(lambda: run(x), [x, layer.ffn._linear1_weight]), expected)
    assert switch.taken == 2


def test_the_other_fused_layers_run():
    x, norm = tensor(1, 4, 16), fused.FusedBiasDropoutResidualLayerNorm(16, 0.0)
    stack = fused.FusedMultiTransformer(16, 2, 24, num_layers=2)
    caches = [paddle.zeros([2, 1, 2, 6, 8]) for _ in range(2)]
    with framework.sdpa_kernel("math"), framework.accelerate():
        found = with_gradients(lambda: norm(x, x * x), [x])
        whole = stack(x)
        stack(x[:, :3], caches=caches)
        last, _ = stack(x[:, 3:], caches=caches, time_step=paddle.to_tensor([3], "int32"))
    assert_all_close(found, with_gradients(lambda: nn.functional.layer_norm(x + x * x, 16), [x]))
    assert_close(last.numpy(), whole[:, 3:].numpy(), 2e-5)


@pytest.mark.parametrize(
    "bias",
    [
        attn_bias.LowerTriangularMask(),
        attn_bias.LowerTriangularMask().add_bias(tensor(5, 7)),
        attn_bias.BlockDiagonalMask.from_seqlens([2, 3], [4, 3]),
        attn_bias.BlockDiagonalMask.from_seqlens([2, 3], [4, 3]).make_causal(),
        attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            [5], 7, [6], paddle.to_tensor([2], "int32")
        ),
    ],
    ids=lambda bias: type(bias).__name__,
)
def test_paddles_bias_objects(bias):
    expected = sdpa(Q[:1], K[:1], V[:1], bias.materialize([1, 4, 5, 7]))
    with framework.accelerate():
        found = memory_efficient_attention(Q[:1], K[:1], V[:1], bias)
    assert_close(found.numpy(), expected.numpy(), 2e-5)


def test_attention_with_a_csr_tensor():
    x, attend = tensor(2, 2, 6, 8), paddle.sparse.nn.functional.attention
    pattern = np.stack([np.roll(np.tri(6), n, axis=0) for n in range(4)]).astype("float32")
    padding = paddle.to_tensor([[1.0] * 6, [-1, 1, 0, 1, 0, 1]])
    mask = paddle.to_tensor(pattern.reshape(2, 2, 6, 6) != 0) & (padding != 0)[:, None, None]
    dense = paddle.compat.nn.functional.scaled_dot_product_attention
    expected = with_gradients(lambda: dense(x, x * 2, x, mask), [x])
    with framework.sdpa_kernel("math"), framework.accelerate():
        csr = paddle.to_tensor(pattern).to_sparse_csr()
        assert_all_close(with_gradients(lambda: attend(x, x * 2, x, csr, padding), [x]), expected)
        pattern[0] = 1
        with pytest.raises(ValueError, match="from 21 to 36"):
            attend(x, x, x, paddle.to_tensor(pattern).to_sparse_csr())


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0)

    def forward(self, x):
        x = self.layer(x).reshape([0, 0, 2, 8])
        return sdpa(x, x, x, is_causal=True)


@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("make", [Encoder, lambda: nn.MultiHeadAttention(16, 2)])
def test_static_graphs_and_saving_still_work(make, full_graph, tmp_path):
    model, x = make(), tensor(2, 7, 16)
    expected = model(x).numpy()
    with framework.accelerate():
        paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 7, 16])])
        assert_close(paddle.jit.to_static(model, full_graph=full_graph)(x).numpy(), expected, 2e-5)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(x).numpy(), expected, 2e-5)


def test_second_derivatives_stay_with_paddle():
    def penalty():
        return paddle.grad(sdpa(Q, K, V).square().sum(), Q, create_graph=True)

    paddle.framework.core.set_prim_eager_enabled(True)
    try:
        assert same_under_switch(penalty, Q).taken == 0
    finally:
        paddle.framework.core.set_prim_eager_enabled(False)


def test_undoing_leaves_no_trace():
    functions = [*map(pkgutil.resolve_name, tables.ON_ANY_DEVICE | GPU_ONLY)]

    def state():
        described = [(x.__code__, inspect.signature(x), vars(x).copy()) for x in functions]
        return described, set(tables.break_graph_functions)

    before = state()
    with framework.accelerate():
        assert [x[1] for x in state()[0]] == [x[1] for x in before[0]]
    assert state() == before
    with pytest.raises(RuntimeError):
        memory_efficient_attention(Q, Q, Q)


def test_the_switch_may_come_before_paddle():
    script = (
        "import framework; switch = framework.accelerate(); import paddle\n"
        "paddle.nn.MultiHeadAttention(16, 2)(paddle.ones([1, 3, 16])); print(switch.taken)"
    )
    assert python("-c", script, timeout=120).stdout.split()[-1] == "1"

"""The two layers: Paddle's state, modes, gradients and refusals."""

import inspect

import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from framework.kernels import collective
from framework.nn import FusedFeedForward, FusedMultiHeadAttention
from framework.testing import TOLERANCE, assert_close

X = np.random.default_rng(0).standard_normal((2, 5, 12)).astype(FLOAT32)
LAYERS = [
    (FusedMultiHeadAttention, (12, 3), {}),
    (FusedMultiHeadAttention, (12, 3), {"normalize_before": True, "transpose_qkv_wb": True}),
    (FusedFeedForward, (12, 20), {"epsilon": 1e-3}),
    (FusedFeedForward, (12, 20), {"normalize_before": True, "activation": "gelu"}),
]
each_layer = pytest.mark.parametrize(("kind", "sizes", "options"), LAYERS)


def paddle_composition(paddle, layer, x):
    """What a Paddle layer means, from unfused ops: its own kernels need a GPU."""
    functional, state = paddle.nn.functional, list(layer.state_dict().values())
    first, first_bias, second, second_bias, scale, shift = state
    is_pre = getattr(layer, "normalize_before", None) or getattr(layer, "_normalize_before", False)
    h = functional.layer_norm(x, 12, scale, shift, layer._epsilon) if is_pre else x
    h = h @ (first if first.ndim == 2 else first.reshape([36, 12]).T) + first_bias.flatten()
    if hasattr(layer, "num_heads"):
        q, k, v = h.reshape([2, 5, 3, 3, 4]).transpose([2, 0, 3, 1, 4])
        h = functional.softmax(paddle.matmul(q, k, transpose_y=True) / 2) @ v
        h = h.transpose([0, 2, 1, 3]).flatten(2)
    else:
        h = getattr(functional, layer._act_method)(h)
    y = x + h @ second + second_bias
    return y if is_pre else functional.layer_norm(y, 12, scale, shift, layer._epsilon)


@each_layer
def test_a_real_paddle_layer_loads_and_agrees(target, kind, sizes, options):
    paddle = pytest.importorskip("paddle")
    theirs = getattr(paddle.incubate.nn, kind.__name__)(*sizes, **options)
    ours = kind(*sizes, **options).eval().to("cpu" if target.name == "cpu" else "gpu")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    rng = np.random.default_rng(1)
    for parameter in theirs.parameters():
        parameter.set_value(rng.normal(0, 0.3, parameter.shape).astype(FLOAT32))
    ours.set_state_dict(theirs.state_dict())

    x, grad = paddle.to_tensor(X, stop_gradient=False), X[::-1].copy()
    expected = paddle_composition(paddle, theirs, x)
    expected.backward(paddle.to_tensor(grad))
    assert_close(target.to_host(ours(target.to_device(X))), expected.numpy(), TOLERANCE[FLOAT32])
    found = ours.vjp(target.to_device(X))[1](target.to_device(grad))
    leaves = {"src" if kind is FusedFeedForward else "query": x, **theirs.state_dict()}
    assert set(found) == set(leaves)
    for name, leaf in leaves.items():
        assert_close(target.to_host(found[name]), leaf.grad.numpy(), 2 * TOLERANCE[FLOAT32], name)


@each_layer
def test_signature_and_first_values_are_paddles(kind, sizes, options):
    theirs = getattr(pytest.importorskip("paddle").incubate.nn, kind.__name__)
    for method in ("__init__", "forward"):
        ours, paddles = (
            [(p.name, p.default) for p in inspect.signature(getattr(c, method)).parameters.values()]
            for c in (kind, theirs)
        )
        assert ours[: len(paddles)] == paddles
    expected = theirs(*sizes, **options).state_dict()
    for key, parameter in kind(*sizes, **options).named_parameters():
        assert abs(parameter).max() == pytest.approx(abs(expected[key].numpy()).max(), rel=0.2)


def test_half_type_state_loads_from_paddle_and_pytorch():
    paddle, torch = pytest.importorskip("paddle"), pytest.importorskip("torch")
    source = FusedFeedForward(12, 20, dtype=BFLOAT16).state_dict()
    for convert in (
        lambda x: paddle.to_tensor(x).astype("bfloat16"),
        lambda x: torch.tensor(x).bfloat16().requires_grad_(),
    ):
        layer = FusedFeedForward(12, 20)
        layer.set_state_dict({key: convert(x.astype(FLOAT32)) for key, x in source.items()})
        for key, parameter in layer.named_parameters():
            np.testing.assert_array_equal(parameter, source[key].astype(FLOAT32))


@each_layer
def test_dropout_runs_only_in_train_mode(kind, sizes, options):
    layer = kind(*sizes, **options)
    assert layer.training and (layer(X) != layer(X)).any()
    np.testing.assert_array_equal(layer.eval()(X), layer(X))
    assert (layer.train()(X) != layer(X)).any()


@each_layer
def test_gradient_descent_fits_a_target(kind, sizes, options):
    framework.seed(0)
    layer, wanted = kind(*sizes, **options), X[::-1]
    before = ((layer.eval()(X) - wanted) ** 2).mean()
    for _ in range(60):
        out, pullback = layer.train().vjp(X)
        gradients = pullback((out - wanted) / out.size, wrt=layer.state_dict())
        for key, parameter in layer.named_parameters():
            parameter -= gradients[key]
    assert ((layer.eval()(X) - wanted) ** 2).mean() < 0.7 * before


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        (lambda state: state.pop("ln_bias"), ValueError, r"missing \['ln_bias'\]"),
        (lambda state: state.update(extra=X), ValueError, r"unexpected \['extra'\]"),
        (lambda state: state.update(ln_bias=X), ValueError, r"ln_bias must have shape \(12,\)"),
        (lambda state: state.update(ln_bias=np.ones(12, "u2")), TypeError, "bfloat16 bits"),
        (lambda state: state.update(ln_bias=None), TypeError, "ln_bias must be a float array"),
    ],
)
def test_a_failed_load_changes_nothing(change, error, match):
    layer, state = FusedMultiHeadAttention(12, 3), FusedMultiHeadAttention(12, 3).state_dict()
    before = [parameter.copy() for parameter in layer.parameters()]
    change(state)
    with pytest.raises(error, match=match):
        layer.set_state_dict(state)
    for parameter, old in zip(layer.parameters(), before, strict=True):
        np.testing.assert_array_equal(parameter, old)


def test_attrs_give_first_values_or_leave_a_parameter_out():
    weight = np.ones((12, 20), FLOAT32)
    layer = FusedFeedForward(
        12, 20, linear1_weight_attr=weight, linear1_bias_attr=False, linear2_weight_attr=np.zeros
    )
    state = layer.state_dict()
    assert "_linear1_bias" not in state and not state["_linear2_weight"].any()
    assert (state["_linear1_weight"] == 1).all() and state["_linear1_weight"] is not weight
    assert set(layer.vjp(X)[1](X)) == {"src", *state}


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_half_types_keep_float32_norms(dtype):
    layer = FusedMultiHeadAttention(12, 3).eval()
    expected = layer(X)
    layer.to(dtype=FLOAT16).to(dtype=dtype)
    assert (layer.qkv_weight.dtype, layer.ln_scale.dtype) == (dtype, FLOAT32)
    assert_close(layer(X.astype(dtype)), expected, TOLERANCE[dtype])


def test_cache_and_mask_reach_the_op():
    layer, empty = FusedMultiHeadAttention(12, 3).eval(), np.zeros((2, 2, 3, 0, 4), FLOAT32)
    _, cache = layer(X[:, :4], cache=empty)
    last, cache = layer(X[:, 4:], cache=cache)
    assert cache.shape == (2, 2, 3, 5, 4)
    assert_close(last, layer(X, X, X, np.tri(5, dtype=int))[:, 4:], TOLERANCE[FLOAT32])


def test_nranks_keeps_one_share_and_sums_over_the_ring(monkeypatch):
    rings = []
    monkeypatch.setattr(collective, "check_ring", lambda ring_id: None)
    monkeypatch.setattr(collective, "all_reduce", lambda array, ring_id: rings.append(ring_id))
    attention = FusedMultiHeadAttention(12, 6, nranks=3, ring_id=4, transpose_qkv_wb=True)
    feedforward = FusedFeedForward(12, 20, nranks=2, ring_id=5)
    assert [x.shape for x in attention.parameters()[:3]] == [(12, 12), (12,), (4, 12)]
    assert [x.shape for x in feedforward.parameters()[:3]] == [(12, 10), (10,), (10, 12)]
    assert feedforward(attention(X)).shape == X.shape
    assert rings == [4, 5]


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: FusedMultiHeadAttention(12, 5), ValueError, "num_heads must divide"),
        (lambda: FusedMultiHeadAttention(12, 0), ValueError, "num_heads must be above 0"),
        (lambda: FusedMultiHeadAttention(12.0, 3), TypeError, "embed_dim"),
        (lambda: FusedMultiHeadAttention(12, 3, kdim=8), ValueError, "kdim"),
        (lambda: FusedMultiHeadAttention(12, 3, need_weights=True), ValueError, "need_weights"),
        (lambda: FusedMultiHeadAttention(12, 3, nranks=2, ring_id=0), ValueError, "nranks must"),
        (lambda: FusedMultiHeadAttention(12, 3, nranks=3), ValueError, "needs a ring_id"),
        (lambda: FusedMultiHeadAttention(12, 3)(X, X.copy()), ValueError, "key must be"),
        (lambda: FusedMultiHeadAttention(12, 3)(X, X, X + 1), ValueError, "value must be"),
        (lambda: FusedFeedForward(12, 20, dropout_rate=2), ValueError, "dropout_rate"),
        (lambda: FusedFeedForward(12, 20, activation="tanh"), ValueError, "activation"),
        (lambda: FusedFeedForward(12, 20, dtype="int32"), TypeError, "dtype"),
        (lambda: FusedFeedForward(12, 20, linear1_weight_attr=False), ValueError, "weight_attr"),
        (lambda: FusedFeedForward(12, 20, ln2_bias_attr="name"), TypeError, "ln2_bias_attr"),
        (lambda: FusedFeedForward(12, 20)(X, X), ValueError, "cache must be None"),
        (lambda: FusedFeedForward(12, 20).vjp(X)[1](X, ["x"]), ValueError, "wrt names"),
        (lambda: FusedFeedForward(12, 20).to("tpu"), ValueError, "device"),
    ],
)
def test_bad_arguments(call, error, match):
    with pytest.raises(error, match=f"^Fused.*{match}"):
        call()

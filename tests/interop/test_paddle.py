import numpy as np
import pytest

import framework
from framework import attn_bias
from framework.base.devices import CPU
from framework.base.dtypes import BFLOAT16, FLOAT32
from tests.interop.calls import (
    Expected,
    assert_same,
    bad_calls,
    converted,
    differentiable,
    every_op,
    good_calls,
    listed,
)

paddle = pytest.importorskip("paddle")

from framework.interop.paddle.library import PADDLE, from_array  # noqa: E402


def to_tensor(array):
    return from_array(array.copy())


def qkv(dtype="float32", stop_gradient=False):
    rng = np.random.default_rng(0)
    tensors = [to_tensor(rng.standard_normal((2, 9, 2, 8)).astype(dtype)) for _ in range(3)]
    for tensor in tensors:
        tensor.stop_gradient = stop_gradient
    return tensors


def check_call(op, kwargs, wanted):
    paddle.seed(0)
    expected = Expected(op, kwargs, PADDLE.next_seed(CPU)[0].numpy())
    given = converted(kwargs, to_tensor)
    for name in wanted:
        given[name].stop_gradient = False
    paddle.seed(0)
    outputs = listed(op.function(**given))
    for index, (found, truth) in enumerate(zip(outputs, expected.outputs, strict=True)):
        assert_same(found, truth, PADDLE.to_array, paddle.Tensor)
        if found is not None:
            assert found.stop_gradient != (bool(wanted) and index in expected.output_grads)
    if wanted:
        grads = expected.output_grads
        paddle.autograd.backward([outputs[i] for i in grads], [*map(to_tensor, grads.values())])
    for name, truth in expected.grads.items():
        truth = truth if name in wanted else None
        assert_same(given[name].grad, truth, PADDLE.to_array, paddle.Tensor)


@every_op
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_samples_match_numpy(op, dtype):
    for kwargs in good_calls(op, dtype):
        names = differentiable(op, kwargs)
        for wanted in (names, names, names[-1:], [], []):
            check_call(op, kwargs, wanted)


@every_op
def test_bad_samples_raise_the_same_errors(op):
    for kwargs, error, text in bad_calls(op):
        with pytest.raises(error, match=op.name) as caught:
            op.function(**converted(kwargs, to_tensor))
        assert text in str(caught.value)


def test_agrees_with_paddles_attention():
    ours, theirs = qkv(), qkv()
    out = framework.scaled_dot_product_attention(*ours, is_causal=True)
    expected = paddle.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True)
    (out.square().sum() + expected.square().sum()).backward()
    for found, truth in [
        (out, expected),
        *((a.grad, b.grad) for a, b in zip(ours, theirs, strict=True)),
    ]:
        framework.testing.assert_close(found.numpy(), truth.numpy(), 2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stop_gradient", [True, False])
def test_nothing_is_copied(launches, dtype, stop_gradient):
    query, key, value = (x.transpose([0, 2, 1, 3])[:, :, 1:] for x in qkv(dtype, stop_gradient))
    out = framework.attention(query, key, value)
    for name, tensor in {"query": query, "value": value, "out": out}.items():
        array = launches[0][name]
        assert array.ctypes.data == tensor.data_ptr()
        assert array.strides == tuple(step * array.itemsize for step in tensor.strides)
    assert not query.is_contiguous()


def test_one_tensor_as_several_arguments():
    x = qkv()[0]
    framework.attention(x, x, x, return_lse=True)[1].sum().backward()
    (_, lse), pullback = framework.vjp(framework.attention, x, x, x, return_lse=True)
    parts = pullback((None, paddle.ones_like(lse)))
    framework.testing.assert_close(x.grad.numpy(), sum(parts.values()).numpy(), 2e-5)


def test_grad_of_each_input_alone():
    given = qkv()
    loss = framework.attention(*given).square().sum()
    alone = [paddle.grad(loss, x, retain_graph=True)[0].numpy() for x in given]
    loss.backward()
    assert np.array_equal(alone, [x.grad.numpy() for x in given])


def test_a_parameter_that_the_call_does_not_use():
    x, first, second = paddle.randn([2, 3, 8]), paddle.randn([8, 4]), paddle.randn([4, 8])
    unused, used = paddle.ones([8]), paddle.ones([8])
    unused.stop_gradient = used.stop_gradient = False
    out = framework.fused_feedforward(x, first, second, ln1_scale=unused, ln2_scale=used)
    out.square().sum().backward()
    assert used.grad.numpy().any()
    assert unused.grad is None or not unused.grad.numpy().any()


def test_amp_converts_data_but_not_masks(launches, monkeypatch):
    # Paddle turns AMP on only for accelerators.
    monkeypatch.setattr(paddle, "is_autocast_enabled", lambda: True)
    monkeypatch.setattr(paddle, "get_autocast_dtype", lambda: "bfloat16")
    query, key, value = qkv()
    out = framework.attention(query, key, value.astype("bfloat16"), mask=paddle.zeros([9, 9]))
    assert (launches[0]["key"].dtype, launches[0]["mask"].dtype) == (BFLOAT16, FLOAT32)
    out.astype("float32").sum().backward()
    assert key.grad.dtype == paddle.float32


def test_second_and_double_backward():
    query, key, value = qkv()
    loss = framework.attention(query, key, value, dropout_p=0.3).sum()
    first, second = (paddle.grad(loss, query, retain_graph=True)[0] for _ in range(2))
    assert np.array_equal(first.numpy(), second.numpy())
    with pytest.raises(Exception, match="no second derivative"):
        paddle.grad(loss, query, create_graph=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("edited", ["key", "out"])
def test_edits_of_saved_tensors_are_caught(edited, dtype):
    query, key, value = qkv(dtype)
    key = key.clone()
    out = framework.attention(query, key, value)
    {"key": key, "out": out}[edited].scale_(2.0)
    with pytest.raises(Exception, match="modified in place"):
        out.astype("float32").sum().backward()


def test_write_kv_cache_is_an_inplace_edit():
    query, key, value = qkv(stop_gradient=True)
    caches = paddle.zeros([2, 9, 2, 8]), paddle.zeros([2, 9, 2, 8])
    query.stop_gradient = False
    reader = framework.attention(query, *caches)
    assert framework.write_kv_cache(*caches, key, value, [[0], [1]], [9, 9])[0] is caches[0]
    assert np.array_equal(caches[1].numpy(), value.numpy())
    with pytest.raises(Exception, match="modified in place"):
        reader.sum().backward()
    with pytest.raises(ValueError, match="no_grad"):
        framework.write_kv_cache(*caches, query, value, [[0], [1]], [9, 9])


def test_dropout_follows_paddles_seed():
    def draw(seed):
        paddle.seed(seed)
        return [framework.attention(*qkv(), dropout_p=0.5).numpy() for _ in range(2)]

    first, second = draw(1)
    assert not np.array_equal(first, second)
    assert np.array_equal(second, draw(1)[1])
    assert not np.array_equal(first, draw(2)[0])


def test_dropout_under_recompute():
    from paddle.distributed.fleet.utils import recompute

    def block(query, key, value):
        return framework.attention(query, key, value, dropout_p=0.5).square()

    grads = []
    for run in (block, lambda *given: recompute(block, *given)):
        paddle.seed(0)
        run(*(given := qkv())).sum().backward()
        grads.append([x.grad.numpy() for x in given])
    assert np.array_equal(*grads)


def test_introspection_and_bias_objects():
    given = qkv()
    assert framework.explain(framework.attention, *given).backend == "flash"
    assert framework.infer_meta("attention", *given) == framework.MetaTensor((2, 9, 2, 8), FLOAT32)
    blocks, joined = attn_bias.BlockDiagonalMask.from_tensor_list(given[:1])
    out = framework.memory_efficient_attention(joined, joined, joined, blocks)
    expected = framework.attention(*given[:1] * 3)
    framework.testing.assert_close(out.numpy().reshape(expected.shape), expected.numpy(), 2e-5)


def test_mixed_kinds_are_type_errors():
    query, key, value = qkv()
    with pytest.raises(TypeError, match="key is a NumPy array, but query is a Paddle tensor"):
        framework.attention(query, key.numpy(), value)
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="key is a Paddle tensor, but query is a PyTorch tensor"):
        framework.attention(torch.zeros(2, 9, 2, 8), key, value)


def test_a_kept_program_finds_each_view_where_it_starts():
    packed = paddle.randn([4, 3, 2, 9, 16])
    for entry in range(4):
        views = [packed[entry : entry + 1, n].transpose([0, 2, 1, 3])[:, 2:] for n in range(3)]
        expected = framework.attention(*(view.numpy() for view in views))
        np.testing.assert_allclose(framework.attention(*views).numpy(), expected, atol=1e-6)


def test_a_second_backward_is_an_error_and_not_a_crash():
    for result in framework.attention(*qkv(), return_lse=True)[0], framework.attention(*qkv()):
        result.sum().backward(retain_graph=True)
        with pytest.raises(Exception, match="only once"):
            result.sum().backward()


def test_rotary_tables_that_want_gradients_are_constants():
    x, angles = paddle.randn([1, 5, 2, 8]), paddle.randn([5, 8])
    x.stop_gradient = angles.stop_gradient = False
    turned = framework.fused_rotary_position_embedding(x, sin=angles.sin(), cos=angles.cos())
    turned[0].sum().backward()
    assert x.grad is not None and angles.grad is None

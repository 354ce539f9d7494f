"""Our ops under `paddle.jit.to_static`, in both of its modes."""

import numpy as np
import pytest

import framework
from framework.testing import assert_close
from tests.codegen.test_define import SPEC

paddle = pytest.importorskip("paddle")
both_modes = pytest.mark.parametrize("full_graph", [False, True], ids=["bytecode", "whole"])


@pytest.fixture(autouse=True)
def _math_backend():
    with framework.sdpa_kernel("math"):
        yield


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.sinks = paddle.nn.Linear(8, 8), self.create_parameter([2])
        self.banded, self.slopes = framework.define(SPEC).banded, paddle.to_tensor([0.5, 0.1])

    def forward(self, x):
        query = self.linear(x)
        out, lse = framework.attention(
            query, x, x, sinks=self.sinks, alibi_slopes=self.slopes, kv_lens=[5, 3], return_lse=True
        )
        out, _ = framework.flash_attention(out, query, query, causal=True)
        return self.banded(out, x, out, reach=1) * 2 + lse.mean()


def results(model, run, length):
    paddle.seed(length)
    x = paddle.randn([2, length, 2, 8])
    x.stop_gradient = False
    model.clear_gradients()
    (out := run(x)).square().sum().backward()
    return [each.numpy() for each in (out, x.grad, *(p.grad for p in model.parameters()))]


@both_modes
def test_results_and_gradients_are_those_of_dynamic_mode(full_graph):
    model = Model()
    expected = [results(model, model, length) for length in (6, 9)]
    spec = [paddle.static.InputSpec([2, None, 2, 8], stop_gradient=False)] if full_graph else None
    static = paddle.jit.to_static(model, input_spec=spec, full_graph=full_graph)
    for length, truths in zip((6, 9), expected, strict=True):
        for found, truth in zip(results(model, static, length), truths, strict=True):
            assert_close(found, truth, 2e-5)


@both_modes
def test_dropout_is_drawn_at_each_run_and_kept_for_backward(full_graph):
    def attend(x, value):
        return framework.attention(x, x, value + 0, dropout_p=0.5) * x

    static, losses = paddle.jit.to_static(attend, full_graph=full_graph), set()
    x, value = paddle.randn([1, 9, 2, 8]), paddle.randn([1, 9, 2, 8])
    value.stop_gradient = False
    for _ in range(2):
        value.clear_gradient()
        (loss := static(x, value).sum()).backward()
        assert float((value.grad * value).sum()) == pytest.approx(float(loss), abs=1e-4)
        losses.add(float(loss))
    assert len(losses) == 2


def test_a_cache_is_written_between_graphs_but_not_in_one():
    def write(keys, values, x):
        framework.write_kv_cache(keys, values, x + 1, x, [[0]], [4])
        return keys * 2

    x, caches = paddle.randn([1, 4, 2, 8]), [paddle.zeros([1, 4, 2, 8]) for _ in range(2)]
    assert np.array_equal(paddle.jit.to_static(write, full_graph=False)(*caches, x), (x + 1) * 2)
    with pytest.raises(TypeError, match=r"writes in place.*full_graph=False"):
        paddle.jit.to_static(write, full_graph=True)(*caches, x)


@both_modes
def test_bfloat16(full_graph):
    def attend(x):
        return framework.attention(x, x, x, q_offset=1, causal=True)

    x = paddle.randn([1, 4, 2, 8]).astype("bfloat16")
    assert np.array_equal(paddle.jit.to_static(attend, full_graph=full_graph)(x), attend(x))


def test_a_pullback_ends_the_graph():
    def pull(x):
        return framework.vjp(framework.attention, x + 1, x, x)[1](x)["key"] * 2

    x = paddle.randn([1, 4, 2, 8])
    assert np.array_equal(paddle.jit.to_static(pull, full_graph=False)(x), pull(x))

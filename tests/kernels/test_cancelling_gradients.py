"""Half-precision gradients of one number, made of terms that nearly cancel."""

import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT16
from framework.testing import TOLERANCE, assert_close
from tests.support import normal, qkv, reference, run


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("sinks", BFLOAT16, {}),
        ("sinks", FLOAT16, {"dropout_p": 0.2, "kv_lens": np.array([90, 70])}),
        ("alibi_slopes", BFLOAT16, {"causal": True}),
    ],
    ids=["sinks", "sinks-dropout", "slope"],
)
def test_within_tolerance_where_a_hundredth_is_left(target, name, dtype, options):
    inputs = qkv(2, 80, 90, 1, 1, 32, dtype) | options | {name: np.array([0.0625], dtype)}
    grad = normal(2, 80, 1, 32, seed=9)
    first, second = (
        reference(framework.attention, grad * np.eye(2)[b, :, None, None, None], **inputs)[name]
        for b in range(2)
    )
    grad[1] *= -0.99 * first / second
    grad = grad.astype(dtype)
    expected = reference(framework.attention, grad, **inputs)
    assert abs(expected[name]) < 0.1 * abs(first)
    found = run(target, framework.attention, None, grad, **inputs)
    for each in (name, "query", "key", "value"):
        assert_close(found[each], expected[each], 2 * TOLERANCE[dtype], each)


def test_the_gradient_of_lse_still_counts(target):
    inputs = qkv(1, 40, 50, 2, 1, 32, BFLOAT16) | {"sinks": normal(2)}
    grads = normal(1, 40, 2, 32, dtype=BFLOAT16, seed=9), normal(1, 2, 40)

    def sink_grad(convert):
        given = {name: convert(x) for name, x in inputs.items()}
        pullback = framework.vjp("attention", **given, return_lse=True)[1]
        return pullback(tuple(map(convert, grads)))["sinks"]

    found = target.to_host(sink_grad(target.to_device))
    assert_close(found, sink_grad(lambda x: x.astype(float)), 1e-4)

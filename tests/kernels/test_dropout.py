import numpy as np
import pytest

import framework
from framework import scaled_dot_product_attention as sdpa
from framework.kernels.dropout import Dropout, kept
from framework.testing import CPU
from tests.support import check, qkv, run


def keep_mask(target=CPU, backend=None, rate=0.3, shape=(2, 4, 96, 128), dtype=np.float32):
    """The mask that a kernel used: equal scores against identity values give the weights."""
    batch, heads, queries, keys = shape
    query, key = (np.zeros((batch, n, heads, 16), dtype) for n in (queries, keys))
    value = np.broadcast_to(np.eye(keys, dtype=dtype)[:, None], (batch, keys, heads, keys))
    out = run(target, sdpa, backend, query=query, key=key, value=value, dropout_p=rate)["out"]
    np.testing.assert_allclose(out[out != 0], 1 / keys / (1 - rate), rtol=2e-3)
    return out.transpose(0, 2, 1, 3) != 0


def correlation(x, y):
    """In standard errors."""
    return abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) * x.size**0.5


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_keep_rate(rate):
    mask = keep_mask(rate=rate, shape=(4, 8, 256, 128))
    assert abs(mask.mean() - (1 - rate)) < 4 * (rate * (1 - rate) / mask.size) ** 0.5


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("lag", [1, 2, 3])
def test_positions_are_independent(axis, lag):
    mask = np.moveaxis(keep_mask(shape=(4, 8, 256, 128)), axis, 0)
    assert correlation(mask[lag:], mask[:-lag]) < 4


def test_calls_and_seeds_are_independent():
    states = [(0, 0), (0, 1), (1, 0), (0, 2**32), (2**32, 0)]
    first, *others = (kept(np, Dropout(0.5, np.array(s)), (1, 2, 256, 256)) for s in states)
    assert all(correlation(first, other) < 4 for other in others)


def test_heads_differ_past_2_to_the_32_scores():
    """Position 2**32 of a 65,536 x 65,536 score matrix is the first of the next head."""
    mask = kept(np, Dropout(0.5, np.array([0, 0])), (1, 2, 2, 65536))
    assert correlation(mask[0, 0], mask[0, 1]) < 4


@pytest.mark.parametrize(
    ("backend", "dtype"), [("flash", np.float16), ("mem_efficient", np.float32)]
)
@pytest.mark.parametrize("queries", [2, 70])
def test_every_kernel_draws_the_same_mask(target, backend, dtype, queries):
    shape = (2, 2, queries, 64)
    expected = keep_mask(CPU, "math", shape=shape)
    np.testing.assert_array_equal(keep_mask(target, backend, shape=shape, dtype=dtype), expected)


@pytest.mark.usefixtures("restore_threads")
def test_thread_count_does_not_change_the_mask():
    masks = []
    for threads in (1, 5):
        framework.set_num_threads(threads)
        masks.append(keep_mask(shape=(1, 1, 200, 600)))
    np.testing.assert_array_equal(*masks)


def test_backward_redraws_the_mask_under_causal(target):
    check(target, sdpa, **qkv(1, 150, 150, 2, 1, 16), is_causal=True, dropout_p=0.4)


def test_seed_repeats_a_run_and_each_call_differs():
    inputs, runs = qkv(1, 20, 20, 1, 1, 8), []
    for _ in range(2):
        framework.seed(5)
        runs.append([sdpa(**inputs, dropout_p=0.5) for _ in range(2)])
    np.testing.assert_array_equal(runs[0], runs[1])
    assert not np.array_equal(*runs[0])


def test_training_false_and_rate_1():
    inputs = qkv(1, 20, 20, 1, 1, 8)
    np.testing.assert_array_equal(sdpa(**inputs, dropout_p=0.5, training=False), sdpa(**inputs))
    assert not sdpa(**inputs, dropout_p=1.0).any()


def test_fixed_seed_offset_and_returned_weights():
    inputs = qkv(1, 20, 30, 2, 2, 8)
    out, state = framework.flashmask_attention(**inputs, dropout=0.5, return_seed_offset=True)
    again, weights = framework.flash_attention(
        **inputs, dropout=0.5, return_softmax=True, fixed_seed_offset=state
    )
    np.testing.assert_allclose(again, out, atol=1e-5)
    np.testing.assert_allclose(
        np.einsum("bhij,bjhd->bihd", weights, inputs["value"]), out, atol=1e-5
    )
    assert 0.4 < (weights == 0).mean() < 0.6

"""Kinds of fault that users have reported against other attention libraries."""

import numpy as np
import pytest

import framework
from framework import attention
from framework import scaled_dot_product_attention as sdpa
from framework.base.dtypes import FLOAT16, FLOAT32
from framework.testing import CPU, assert_close
from tests.support import assert_results_close, check, normal, qkv, reference, run

kernels = pytest.mark.parametrize(
    ("backend", "dtype"),
    [("flash", FLOAT16), ("mem_efficient", FLOAT32), ("math", FLOAT32)],
    ids=str,
)
query_lengths = pytest.mark.parametrize("queries", [3, 70])
LOWEST = np.finfo(np.float32).min


@kernels
@query_lengths
def test_rows_with_no_key_or_a_hidden_first_tile(target, backend, dtype, queries):
    mask = np.ones((queries, 200), bool)
    mask[0], mask[1, :130] = False, False
    found = check(target, sdpa, backend, **qkv(1, queries, 200, 2, 2, 16, dtype), attn_mask=mask)
    assert not found["out"][:, 0].any()
    assert not found["query"][:, 0].any()


@kernels
@query_lengths
@pytest.mark.parametrize("low", [LOWEST, -1e9, np.finfo(np.float64).min])
def test_a_row_of_huge_finite_mask_values_is_uniform(target, backend, dtype, queries, low):
    inputs, mask = qkv(1, queries, 150, 1, 1, 16, dtype), np.zeros((queries, 150), type(low))
    mask[0] = low
    grad = np.zeros_like(inputs["query"])
    grad[0, 0] = 1
    found = run(target, sdpa, backend, grad, **inputs, attn_mask=mask)
    assert all(np.isfinite(array).all() for array in found.values())
    assert_close(found["out"][0, 0], inputs["value"][0].astype(float).mean(axis=0), 3e-3)
    assert_close(found["value"], np.full(found["value"].shape, 1 / 150), 3e-3)


@kernels
@query_lengths
@pytest.mark.parametrize("low", [LOWEST, -1e4])
@pytest.mark.parametrize("kind", ["left", "right", "band"])
def test_masks_as_models_build_them(target, backend, dtype, queries, low, kind):
    i, j = np.ogrid[:queries, :300]
    keep = {"left": j >= 140, "right": j < 90, "band": abs(j - i - 150) < 20}[kind]
    mask = np.where(keep, 0, low).astype(np.float32)
    check(target, sdpa, backend, **qkv(2, queries, 300, 2, 1, 16, dtype), attn_mask=mask)


@query_lengths
def test_a_finite_mask_does_not_hide_a_larger_score(target, queries):
    inputs = qkv(1, queries, 200, 1, 1, 16)
    inputs["query"][:], inputs["key"][0, 190] = 100, 40  # a score of 16,000
    mask = np.where(np.arange(200) < 64, 0, -1e4).astype(np.float32)
    out = run(target, sdpa, **inputs, attn_mask=mask)["out"]
    assert_close(out[0, :, 0], np.broadcast_to(inputs["value"][0, 190], (queries, 16)), 2e-5)


@kernels
@query_lengths
@pytest.mark.parametrize("how", ["lengths", "bool", "float", "broadcast"])
def test_nan_in_padding_does_not_leak(target, backend, dtype, queries, how):
    inputs, lengths = qkv(4, queries, 128, 2, 1, 16, dtype), np.array([32, 64, 96, 48])
    keep = np.arange(128) < lengths[:, None]
    if how == "lengths":
        hiding = {"kv_lens": lengths}
    else:
        keep[:, 5::7] = False
        mask = keep[:, None, None]
        hiding = {"mask": np.where(mask, 0, -np.inf).astype(dtype) if how == "float" else mask}
    grad = normal(4, queries, 2, 16, dtype=dtype)
    expected = reference(attention, grad, **inputs, **hiding)
    inputs["key"][~keep] = inputs["value"][~keep] = np.nan
    if how == "broadcast":
        if target is not CPU:
            pytest.skip("copying to a device expands the view")
        out = attention(**inputs, mask=np.broadcast_to(mask, (4, 2, queries, 128)))
        assert_close(out, expected["out"], 3e-3)
    else:
        assert_results_close(run(target, attention, backend, grad, **inputs, **hiding), expected)


@kernels
@query_lengths
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_visible_nan_stays_in_its_batch_and_head(target, backend, dtype, queries, name):
    inputs = qkv(2, queries, 90, 2, 2, 16, dtype)
    inputs[name][1, 2, 0, 3] = np.nan
    out = run(target, sdpa, backend, **inputs)["out"]
    assert np.isnan(out[1, 2, 0, 3])
    assert np.isfinite(out[0]).all()
    assert np.isfinite(out[1, :, 1]).all()


@kernels
def test_a_very_low_log_sum_exp_does_not_overflow_in_backward(target, backend, dtype):
    inputs = qkv(1, 20, 701, 1, 1, 16, dtype)
    check(target, sdpa, backend, **inputs, attn_mask=np.full((20, 701), -100, np.float32))


@kernels
def test_softcap_does_not_revive_hidden_keys(target, backend, dtype):
    inputs, mask = qkv(1, 20, 70, 2, 2, 16, dtype), np.zeros((20, 70), dtype)
    mask[:, 7], inputs["value"][:, 7] = -np.inf, 1000
    found = check(target, attention, backend, **inputs, mask=mask, softcap=1.0)
    assert not found["value"][:, 7].any()


@kernels
def test_causal_hides_a_huge_future_score(target, backend, dtype):
    inputs = qkv(1, 70, 70, 1, 1, 16, dtype)
    before = run(target, sdpa, backend, **inputs, is_causal=True)["out"]
    inputs["key"][:, 69] = inputs["value"][:, 69] = 6e4
    after = run(target, sdpa, backend, **inputs, is_causal=True)["out"]
    assert_close(after[:, :69], before[:, :69], 1e-3 if dtype == FLOAT16 else 1e-6)


@kernels
@pytest.mark.parametrize("name", ["attn_mask", "key"])
def test_only_one_input_wants_a_gradient(target, backend, dtype, name):
    inputs = qkv(2, 9, 43, 2, 2, 16, dtype)
    found = check(target, sdpa, backend, [name], **inputs, attn_mask=normal(9, 43, dtype=dtype))
    assert list(found) == ["out", name]


@pytest.mark.parametrize(
    "shape", [(), (150,), (70, 1), (3, 1, 1), (2, 1, 1, 1), (2, 3, 70, 150)], ids=str
)
def test_mask_gradients_sum_over_any_broadcast(target, shape):
    inputs, mask = qkv(2, 70, 150, 3, 1, 16), np.asarray(normal(*shape))
    found = check(target, attention, **inputs, mask=mask, sinks=normal(3) + 4)
    assert found["mask"].shape == shape


@pytest.mark.parametrize("queries", [1, 70])
def test_arrays_that_start_at_an_odd_byte(queries):
    inputs = qkv(1, queries, 43, 2, 2, 16) | {"attn_mask": normal(queries, 43)}
    shifted = {
        name: np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
        for name, array in inputs.items()
    }
    assert not shifted["key"].flags.aligned
    np.testing.assert_array_equal(sdpa(**shifted), sdpa(**inputs))


def test_offsets_past_2_to_the_31(tmp_path):
    """A sparse file gives the address range without the memory."""

    def far_apart(name, array):
        space = np.memmap(tmp_path / name, array.dtype, "w+", shape=(2, 2**31 + array[0].size + 5))
        view = space[:, -array[0].size :].reshape(array.shape)
        view[...] = array
        return view

    for queries in (2, 70):
        inputs = qkv(2, queries, 80, 2, 2, 16) | {"attn_mask": normal(2, 1, queries, 80) > 0}
        views = {name: far_apart(name, array) for name, array in inputs.items()}
        assert all(view.strides[0] // view.itemsize > 2**31 for view in views.values())
        results = [framework.vjp(sdpa, **arrays) for arrays in (inputs, views)]
        np.testing.assert_array_equal(results[0][0], results[1][0])
        np.testing.assert_equal(*(pullback(out) for out, pullback in results))


def test_only_the_corner_of_a_preallocated_mask_is_read():
    q, mask = normal(2, 2, 39, 16), np.zeros((2, 1, 32768, 32768), np.float16)
    mask[:, :, :39, :39] = normal(39, 39)
    op = framework.variable_length_memory_efficient_attention
    expected = op(q, q, q, [39, 20], [39, 20], mask[:, :, :39, :39].copy())
    np.testing.assert_array_equal(op(q, q, q, [39, 20], [39, 20], mask), expected)


@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_more_than_65535_batches_or_heads(batch, heads):
    check(CPU, sdpa, **qkv(batch, 2, 3, heads, heads, 4))


def test_head_size_0_gives_the_mean_of_the_values(target):
    value = normal(1, 9, 2, 8)
    empty = np.zeros((1, 9, 2, 0), np.float32)
    out = run(target, sdpa, query=empty, key=empty, value=value)["out"]
    assert_close(out, np.broadcast_to(value.mean(axis=1, keepdims=True), value.shape), 2e-5)

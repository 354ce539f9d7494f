"""`sparse_attention` against PyTorch, on awkward patterns, and with bad indices."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework import patterns, sparse_attention
from framework.base.dtypes import BFLOAT16, FLOAT32, FLOAT64, FLOATS
from framework.kernels.cpu.host.limits import get_num_threads, set_num_threads
from framework.testing import TOLERANCE, assert_close

NAMES = ("query", "key", "value")


@pytest.fixture(params=["mem_efficient", "math"])
def backend(request):
    with framework.sdpa_kernel(request.param):
        yield request.param


def normal(*shapes, dtype=FLOAT32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def random_pattern(rng, batch, heads, rows, keys, longest):
    """Unsorted rows with repeats, some empty, and rubbish past the last offset."""
    lengths = rng.integers(0, longest + 1, (batch, heads, rows))
    offset = np.concatenate([np.zeros((batch, heads, 1), int), lengths.cumsum(axis=2)], axis=2)
    columns = rng.integers(0, keys, (batch, heads, offset.max() + 2))
    columns[np.arange(columns.shape[2]) >= offset[..., -1:]] = -7
    return offset, columns


def run(target, *arrays, grad=None):
    """The output, followed by the three gradients if `grad` is given."""
    arrays = [None if x is None else target.to_device(np.asarray(x)) for x in arrays]
    if grad is None:
        return target.to_host(sparse_attention(*arrays))
    out, pullback = framework.vjp(sparse_attention, *arrays)
    found = pullback(target.to_device(grad))
    return [target.to_host(x) for x in (out, *(found[name] for name in NAMES))]


def row_by_row(query, key, value, offset, columns, padding, pairs, grad):
    """What `run` gives, from PyTorch's softmax and autograd on each row's own list of keys."""
    torch = pytest.importorskip("torch")
    q, k, v = (torch.tensor(x.astype(FLOAT64), requires_grad=True) for x in (query, key, value))
    out = torch.zeros(grad.shape, dtype=torch.float64)
    for b, h, i in np.ndindex(query.shape[:3]):
        pattern, shared = (b % len(offset), h % offset.shape[1]), h // (len(q[b]) // len(k[b]))
        stored = columns[pattern][offset[pattern][i] : offset[pattern][i + 1]]
        seen = [int(j) for j in stored if padding[b, j] and pairs[i, j]]
        weights = torch.softmax(k[b, shared, seen] @ q[b, h, i] / query.shape[3] ** 0.5, 0)
        out[b, h, i] = weights @ v[b, shared, seen]
    grads = torch.autograd.grad(out, (q, k, v), torch.tensor(grad.astype(FLOAT64)))
    return [x.detach().numpy() for x in (out, *grads)]


def test_known_value(target, backend):
    x = np.array([[[[0, 1], [2, 3], [0, 1], [2, 3]]]], FLOAT32)
    out = run(target, x, x, x, [[[0, 2, 4, 6, 8]]], [[[0, 1, 0, 1, 2, 3, 2, 3]]])
    np.testing.assert_allclose(
        out[0, 0], [[1.60885942, 2.60885954], [1.99830270, 2.99830270]] * 2, rtol=1e-6
    )


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from(FLOATS))
def test_random_patterns_match_pytorch(target, backend, seed, dtype):
    rng = np.random.default_rng(seed)
    batch, key_heads, group = rng.integers(1, 3, 3)
    heads, rows, keys = key_heads * group, rng.integers(1, 7), rng.integers(2, 50)
    size, value_size = rng.choice([1, 3, 16, 37, 64, 130], 2)
    query, key, value, grad = normal(
        *((batch, heads, rows, size), (batch, key_heads, keys, size)),
        *((batch, key_heads, keys, value_size), (batch, heads, rows, value_size)),
        dtype=dtype,
        seed=seed,
    )
    pattern = random_pattern(rng, rng.choice([1, batch]), rng.choice([1, heads]), rows, keys, 150)
    padding, pairs = rng.random((batch, keys)) > 0.2, rng.random((rows, keys)) > 0.2
    expected = row_by_row(query, key, value, *pattern, padding, pairs, grad)
    masks = padding.astype(rng.choice(["bool", "float16"])), pairs.astype(dtype)
    found = run(target, query, key, value, *pattern, *masks, grad=grad)
    for name, factor, *pair in zip(("out", *NAMES), (1, 2, 2, 2), found, expected, strict=True):
        assert_close(*pair, TOLERANCE[dtype] * factor, name)


def test_row_far_longer_than_the_head_size_equals_dense_attention(target, backend):
    query, key, value = normal((1, 1, 2, 2), (1, 1, 1500, 2), (1, 1, 1500, 2))
    out = run(target, query, key, value, *patterns.from_mask(np.ones((2, 1500), bool)))
    dense = framework.scaled_dot_product_attention(
        *(x.swapaxes(1, 2).astype(FLOAT64) for x in (query, key, value)), backend="math"
    )
    assert_close(out, dense.swapaxes(1, 2), TOLERANCE[FLOAT32])


def test_padding_follows_the_batch_and_may_hold_nan(target, backend):
    query, key, value, grad = normal(*[(3, 2, 6, 8)] * 4)
    pattern = patterns.from_mask(np.ones((6, 6), bool))
    padding = np.arange(6) < np.array([[6], [2], [0]])
    expected = row_by_row(query, key, value, *pattern, padding, np.ones((6, 6)), grad)
    key, value = (np.where(padding[:, None, :, None], x, np.nan) for x in (key, value))
    found = run(target, query, key, value, *pattern, padding, grad=grad)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, TOLERANCE[FLOAT32])
        assert not pair[0][2].any()


def test_scores_far_below_zero_and_a_hidden_first_stretch(target, backend):
    query, key, value, grad = normal((1, 1, 1, 4), (1, 1, 704, 4), (1, 1, 704, 4), (1, 1, 1, 4))
    query[..., 0], key[..., 0] = 16, -16
    pattern, padding = patterns.from_mask(np.ones((1, 704), bool)), np.arange(704)[None] >= 300
    expected = row_by_row(query, key, value, *pattern, padding, np.ones((1, 704)), grad)
    found = run(target, query, key, value, *pattern, padding, grad=grad)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 2 * TOLERANCE[FLOAT32], floor=1.0)


def test_visible_nan_stays_nan(target, backend):
    query, key, value = normal(*[(1, 1, 2, 4)] * 3)
    key[0, 0, 1, 2] = np.nan
    out = run(target, query, key, value, [[[0, 1, 3]]], [[[0, 0, 1]]])
    assert np.isnan(out[0, 0, 1]).all()
    np.testing.assert_allclose(out[0, 0, 0], value[0, 0, 0], rtol=1e-6)


GOOD = {
    "sparse_csr_offset": np.array([[[0, 2, 4, 6, 8]]]),
    "sparse_csr_columns": np.array([[[0, 1, 0, 1, 2, 3, 2, 3]]]),
    "key_padding_mask": np.ones((1, 4), FLOAT32),
    "attn_mask": np.ones((4, 4), BFLOAT16),
}


@pytest.mark.parametrize(
    ("name", "place", "bad", "rows"),
    [
        ("sparse_csr_columns", (0, 0, 2), 4, [1]),
        ("sparse_csr_columns", (0, 0, 7), -1, [3]),
        ("sparse_csr_columns", (0, 0, 0), 2**32, [0]),
        ("sparse_csr_offset", (0, 0, 2), 2**40, [1, 2]),
        ("sparse_csr_offset", (0, 0, 4), 9, [3]),
        ("sparse_csr_offset", (0, 0, 1), -1, [0, 1]),
        ("sparse_csr_offset", (0, 0, 0), 1, [0]),
        ("key_padding_mask", (0, 3), -np.inf, [2, 3]),
        ("attn_mask", (1, 0), -1e4, [1]),
    ],
)
def test_bad_value_is_refused_on_the_host_and_nan_on_the_gpu(
    target, backend, name, place, bad, rows
):
    inputs = normal(*[(1, 1, 4, 8)] * 3)
    spoiled = GOOD | {name: GOOD[name].copy()}
    spoiled[name][place] = bad
    if target.name == "cpu":
        with pytest.raises(ValueError, match=f"sparse_attention: .*{name}"):
            run(target, *inputs, *spoiled.values())
        return
    expected = run(target, *inputs, *GOOD.values())
    expected[0, 0, rows] = np.nan
    out, query_grad, *_ = run(target, *inputs, *spoiled.values(), grad=inputs[0])
    assert_close(out, expected, TOLERANCE[FLOAT32])
    assert np.isnan(query_grad[0, 0, rows]).all()


def test_overlapping_rows_on_the_gpu_stay_in_bounds(target, backend):
    if target.name == "cpu":
        pytest.skip("host offsets are refused up front")
    inputs = normal(*[(1, 1, 4, 8)] * 3)
    out, *_ = run(target, *inputs, [[[0, 8, 0, 8, 8]]], GOOD["sparse_csr_columns"], grad=inputs[0])
    assert np.isnan(out[0, 0, 1]).all()


def test_narrow_index_dtype_and_negative_zero_are_read_by_value():
    query, key, value = normal((1, 1, 1, 4), (1, 1, 300, 4), (1, 1, 300, 4))
    with pytest.raises(ValueError, match="got -2"):
        sparse_attention(query, key, value, [[[0, 1]]], np.array([[[-2]]], np.int8))
    padding = np.where(np.arange(300) == 7, -0.0, 1.0)[None]
    out = sparse_attention(query, key, value, [[[0, 2]]], np.array([[[7, 200]]], np.uint8), padding)
    np.testing.assert_allclose(out[0, 0, 0], value[0, 0, 200], rtol=1e-6)


def test_mask_element_past_2_to_the_31():
    length = 50_000
    x, pairs = normal((1, 1, length, 2))[0], np.zeros((length, length), bool)  # never touched whole
    pairs[-1, -2] = True
    out = sparse_attention(x, x, x, *patterns.from_parts(length, window=1), attn_mask=pairs)
    np.testing.assert_allclose(out[0, 0, -1], x[0, 0, -2], rtol=1e-6)
    assert not out[0, 0, :-1].any()


def test_misaligned_inputs_and_a_batch_above_65535():
    def misaligned(array):
        view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
        view[...] = array
        return view

    x = normal((70_000, 1, 2, 16))[0]
    out = sparse_attention(*map(misaligned, (x, x, x, *patterns.from_mask(~np.eye(2, dtype=bool)))))
    np.testing.assert_allclose(out, x[:, :, ::-1], rtol=1e-6)


def test_memory_follows_the_entries():
    length = 2**16
    inputs = normal(*[(1, 1, length, 8)] * 3)
    pattern = patterns.from_parts(length, window=1, global_tokens=1)
    pairs = np.broadcast_to(np.float32(1), (length, length))
    framework.vjp(sparse_attention, *inputs, *pattern)[1](inputs[0])  # compiles
    tracemalloc.start()
    try:
        out, pullback = framework.vjp(sparse_attention, *inputs, *pattern, None, pairs)
        pullback(out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * inputs[0].nbytes
    assert np.isfinite(out).all()


def test_a_large_head_gives_the_same_bits_with_its_keys_and_values_taken_in_turns():
    """A mask turns that off. One row has more entries than there is room for."""
    rng, (query, key, value) = np.random.default_rng(0), normal(*[(1, 1, 2000, 64)] * 3)
    lengths = rng.integers(0, 1200, 2000)
    lengths[700] = 2**18 + 5
    offset = np.r_[0, lengths.cumsum()][None, None]
    arrays = query, key, value, offset, rng.integers(0, 2000, (1, 1, offset.max()))
    expected = sparse_attention(*arrays, np.ones((1, 2000), bool))
    np.testing.assert_array_equal(sparse_attention(*arrays), expected)


def test_bits_do_not_depend_on_the_thread_count():
    *inputs, grad = normal((1, 2, 700, 32), (1, 1, 700, 32), (1, 1, 700, 32), (1, 2, 700, 32))
    pattern = random_pattern(np.random.default_rng(0), 1, 2, 700, 700, 90)
    results, before = [], get_num_threads()
    try:
        for threads in (1, 3):
            set_num_threads(threads)
            results.append(run(framework.testing.CPU, *inputs, *pattern, grad=grad))
    finally:
        set_num_threads(before)
    for one, several in zip(*results, strict=True):
        np.testing.assert_array_equal(one, several)

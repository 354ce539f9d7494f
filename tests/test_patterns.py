"""The pattern builders, against dense masks."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import framework
from framework import patterns
from framework.testing import assert_close


def counts(pattern, keys):
    offset, columns = pattern
    dense = np.zeros((*offset.shape[:2], offset.shape[2] - 1, keys), int)
    for b, h, i in np.ndindex(dense.shape[:3]):
        row = columns[b, h, offset[b, h, i] : offset[b, h, i + 1]]
        assert (np.diff(row) > 0).all()
        dense[b, h, i, row] += 1
    return dense


@pytest.mark.parametrize("shape", [(5, 7), (3, 5, 7), (2, 3, 5, 7), (0, 7), (5, 0), (0, 2, 5, 7)])
def test_from_mask_stores_the_true_entries(shape):
    mask = np.random.default_rng(0).random(shape) < 0.4
    pattern = patterns.from_mask(mask)
    assert pattern.offset.dtype == pattern.columns.dtype == np.int32
    np.testing.assert_array_equal(counts(pattern, shape[-1]), mask[(None,) * (4 - mask.ndim)])


def test_pattern_gives_what_its_mask_gives():
    rng = np.random.default_rng(0)
    mask, (query, key, value) = rng.random((2, 3, 9, 9)) < 0.3, rng.normal(size=(3, 2, 3, 9, 8))
    out = framework.sparse_attention(query, key, value, *patterns.from_mask(mask))
    dense = framework.scaled_dot_product_attention(
        *(x.swapaxes(1, 2) for x in (query, key, value)), mask, backend="math"
    )
    assert_close(out, dense.swapaxes(1, 2), 1e-10)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "lil", "dia", "bsr"])
def test_from_scipy_drops_stored_zeros_and_repeats(layout):
    sparse = pytest.importorskip("scipy.sparse")
    entries = [1.0, 2.0, 0.0, -3.0, 4.0], ([2, 2, 0, 0, 2], [3, 3, 1, 4, 0])
    matrix = sparse.coo_array(entries, shape=(4, 5)).asformat(layout)
    stored = matrix.nnz
    pattern = patterns.from_scipy(matrix)
    np.testing.assert_array_equal(counts(pattern, 5)[0, 0], matrix.toarray() != 0)
    assert matrix.nnz == stored


SIDES = st.none() | st.integers(0, 30)


@given(length=st.integers(1, 24), left=SIDES, right=SIDES, causal=st.booleans(), data=st.data())
def test_window_and_global_parts(length, left, right, causal, data):
    tokens = data.draw(st.lists(st.integers(0, length - 1), max_size=3))
    i, j = np.indices((length, length))
    mask = (left is None or j >= i - left) & (right is None or j <= i + right)
    mask = (mask | np.isin(i, tokens) | np.isin(j, tokens)) & (not causal or j <= i)
    pattern = patterns.from_parts(length, window=(left, right), global_tokens=tokens, causal=causal)
    np.testing.assert_array_equal(counts(pattern, length)[0, 0], mask)


@pytest.mark.parametrize("causal", [False, True])
def test_random_keys_are_distinct_seeded_and_differ_by_head(causal):
    first, again, other = (
        counts(patterns.from_parts(40, random_keys=6, causal=causal, heads=2, seed=seed), 40)[0]
        for seed in (1, 1, 2)
    )
    assert (first.sum(axis=2) == (np.minimum(np.arange(40) + 1, 6) if causal else 6)).all()
    assert np.triu(first, 1).any() != causal
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()


def test_no_tokens_and_no_parts():
    assert patterns.from_parts(0, window=3, causal=True).offset.tolist() == [[[0]]]
    assert patterns.from_parts(2).offset.tolist() == [[[0, 0, 0]]]


def test_long_patterns_need_no_dense_matrix():
    sparse, length = pytest.importorskip("scipy.sparse"), 70_000
    tracemalloc.start()
    try:
        parts = patterns.from_parts(length, window=1, global_tokens=1)
        diagonal = patterns.from_scipy(sparse.identity(length, format="csr"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6
    assert parts.columns[0, 0, -3:].tolist() == [0, length - 2, length - 1]
    np.testing.assert_array_equal(diagonal.columns[0, 0], np.arange(length))


@pytest.mark.parametrize(
    ("build", "error", "match"),
    [
        (lambda: patterns.from_mask(np.zeros((2, 2))), TypeError, "mask == 0"),
        (lambda: patterns.from_mask(np.ones(3, bool)), ValueError, r"shape \(3,\)"),
        (lambda: patterns.from_scipy(np.eye(2)), TypeError, "use from_mask"),
        (lambda: patterns.from_parts(-1), ValueError, "length"),
        (lambda: patterns.from_parts(4.0), TypeError, "length"),
        (lambda: patterns.from_parts(4, window=(-1, 0)), ValueError, "window"),
        (lambda: patterns.from_parts(4, window=(1, 2, 3)), TypeError, "window"),
        (lambda: patterns.from_parts(4, global_tokens=[4]), ValueError, "global_tokens"),
        (lambda: patterns.from_parts(4, random_keys=5), ValueError, "random_keys"),
    ],
)
def test_bad_arguments(build, error, match):
    with pytest.raises(error, match=f"from_.*{match}"):
        build()

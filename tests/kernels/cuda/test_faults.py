"""Kinds of fault that attention kernels are known for."""

import numpy as np
import pytest

from framework.base.dtypes import FLOAT16, FLOAT32, FLOAT64
from framework.kernels.dropout import kept
from framework.kernels.lowering.problem import Rows
from tests.kernels.cuda.harness import both_backends, check, compare, dropout, expected, make, run


@both_backends
def test_odd_shapes_in_a_loop(cuda, xp, backend, dtype):
    rng = np.random.default_rng(0)
    for _ in range(8):
        queries, keys, size, value_size = (int(n) for n in rng.integers(2, [90, 90, 32, 32]))
        check(cuda, xp, backend, make(dtype, 1, queries, keys, (3, 1), (size, value_size)))


@both_backends
def test_rows_and_leading_tiles_that_are_wholly_hidden(cuda, xp, backend, dtype):
    mask = np.ones((1, 1, 70, 150), bool)
    mask[..., 3, :], mask[..., 5, :128] = False, False
    found = check(cuda, xp, backend, make(dtype, 1, 70, 150, mask=mask))
    assert not found["out"][0, 3].any()
    assert not found["query"][0, 3].any()
    assert found["lse"][0, 0, 3] == -np.inf


@both_backends
@pytest.mark.parametrize("mask_dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_row_of_the_lowest_finite_value_stays_uniform(cuda, xp, backend, dtype, mask_dtype):
    mask = np.zeros((1, 1, 70, 150), mask_dtype)
    mask[..., 3, :] = mask[..., 5, :128] = np.finfo(mask_dtype).min
    problem = make(dtype, 1, 70, 150, mask=mask)
    found, wanted = run(cuda, xp, backend, problem, ["mask"]), expected(problem, ["mask"])
    assert np.isfinite(found.pop("lse")).all()
    compare(found, wanted, dtype)


@both_backends
@pytest.mark.parametrize("how", ["lengths", "mask"])
def test_nan_in_unused_cache_rows(cuda, xp, backend, dtype, how):
    lengths = np.array([32, 64, 96, 48])
    used = np.arange(128) < lengths[:, None]
    problem = make(dtype, 4, 70, 128)
    if how == "mask":
        used[2, 10:13] = False
        problem.mask = used[:, None, None]
    else:
        problem.keys = Rows(lengths, 128)
    problem.key[~used] = problem.value[~used] = np.nan
    assert all(np.isfinite(x).all() for x in check(cuda, xp, backend, problem).values())


@both_backends
def test_very_low_scores_next_to_tile_padding(cuda, xp, backend, dtype):
    problem = make(dtype, 1, 70, 710, scale=0.25)
    problem.query[..., 0], problem.key[..., 0] = 20, -20
    found = run(cuda, xp, backend, problem)
    assert found["lse"].max() < -89
    assert all(np.isfinite(x).all() for x in found.values())
    compare({name: found[name] for name in ("out", "lse", "value")}, expected(problem), dtype)


def test_the_largest_half_inputs_do_not_overflow(cuda, xp):
    problem = make(FLOAT16, 1, 70, 70, scale=0.3)
    problem.query, problem.key = problem.query * 10000, problem.key * 10000
    found = run(cuda, xp, "flash", problem)
    compare({name: found[name] for name in ("out", "lse", "value")}, expected(problem), FLOAT16)


@both_backends
def test_dropout_is_the_same_in_backward_and_differs_by_head(cuda, xp, backend, dtype):
    check(cuda, xp, backend, make(dtype, 2, 100, 100, (4, 2), right=0, dropout=dropout(0.3)))


@both_backends
def test_dropout_keeps_exactly_the_defined_elements(cuda, xp, backend, dtype):
    problem = make(dtype, 2, 70, 32, (2, 1), (16, 32), dropout=dropout(0.5))
    problem.value[...] = np.eye(32)[:, None]
    weights = run(cuda, xp, backend, problem, None)["out"].transpose(0, 2, 1, 3)
    assert np.array_equal(weights != 0, kept(np, problem.dropout, weights.shape))


@both_backends
def test_views_that_start_one_element_in_and_a_43_key_mask(cuda, xp, backend, dtype):
    def shifted(array):
        buffer = np.concatenate([array.ravel()[:1], array.ravel()])
        return cuda.to_device(buffer)[1:].reshape(array.shape)

    mask = np.random.default_rng(0).random((2, 1, 70, 43)) < 0.7
    check(cuda, xp, backend, make(dtype, 2, 70, 43, mask=mask), to_device=shifted)


@both_backends
def test_reversed_views_of_aligned_rows(cuda, xp, backend, dtype):
    def reversed_rows(array):
        return cuda.to_device(array[::-1, ::-1].copy())[::-1, ::-1]

    check(cuda, xp, backend, make(dtype, 2, 70, 70, right=0), to_device=reversed_rows)


@both_backends
def test_strides_past_32_bits(cuda, xp, backend, dtype):
    """The pages between the two batch entries are never touched, so a host commits none."""
    problem = make(dtype, 2, 70, 40, mask=np.random.default_rng(0).random((2, 1, 70, 40)) < 0.7)

    def far_apart(array):
        if array is not problem.key and array is not problem.mask:
            return cuda.to_device(array)
        buffer = xp.zeros((2**32 + array.nbytes) // array.itemsize, array.dtype)
        strides = (2**32, *array.strides[1:])
        view = xp.lib.stride_tricks.as_strided(buffer, array.shape, strides)
        view[...] = cuda.to_device(array)
        return view

    check(cuda, xp, backend, problem, to_device=far_apart)

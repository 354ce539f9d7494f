"""Tiles of a float mask are skipped if, and only if, their weights are sure to underflow."""

import ml_dtypes
import numpy as np
import pytest

from framework.base.dtypes import FLOAT32
from framework.kernels.cuda.attention.shared import masks
from tests.kernels.cuda import harness
from tests.kernels.cuda.harness import both_backends, make

SEEN = 64  # of 200 keys


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(masks, "LEAST_SCORES_WORTH_BOUNDING", 0)


def padded(dtype, low, **fields):
    mask = np.where(np.arange(200) < SEEN, 0, low).astype(dtype) * np.ones((1, 1, 70, 1), dtype)
    return make(dtype, 1, 70, 200, (2, 1), mask=mask, **fields)


@both_backends
@pytest.mark.parametrize("lowest", [False, True])
def test_faint_tiles_are_not_read(cuda, xp, backend, dtype, lowest):
    problem = padded(dtype, ml_dtypes.finfo(dtype).min if lowest else -1e4)
    expected = harness.expected(problem, ["mask"])
    problem.value[:, 128:] = np.nan
    found = harness.run(cuda, xp, backend, problem, ["mask"])
    harness.compare(found, expected, dtype)


def test_a_row_with_nothing_stronger_still_sees_them(cuda, xp):
    problem = padded(FLOAT32, -1024)
    problem.mask[0, 0, 69], problem.mask[0, 0, 3] = -1024, -np.inf
    problem.query[0, 69] = 0  # so that float32 holds its scores exactly
    harness.check(cuda, xp, "tiled", problem)


@pytest.mark.parametrize("large", ["query", "key", "scale"])
def test_a_score_may_outweigh_the_mask(cuda, xp, large):
    problem = padded(FLOAT32, -1e4, scale=-2000.0 if large == "scale" else -1.0)
    problem.query[...], problem.key[...] = 0, 0
    problem.query[0, 69, 1], problem.key[0, 199, 0] = -1, 1
    if large != "scale":
        getattr(problem, large)[0, -1, -1] *= 2000
    found = harness.check(cuda, xp, "tiled", problem, None)
    np.testing.assert_allclose(found["out"][0, 69, 1], problem.value[0, 199, 0], rtol=1e-5)


def test_a_window_may_hide_the_strong_keys(cuda, xp):
    problem = padded(FLOAT32, -1024, left=0, offset=130)
    problem.query[...] = 0
    harness.check(cuda, xp, "tiled", problem, None)


def test_nan_in_the_mask_is_never_skipped(cuda, xp):
    problem = padded(FLOAT32, -1e4)
    problem.mask[0, 0, 5, 199] = np.nan
    assert np.isnan(harness.run(cuda, xp, "tiled", problem, None)["out"][0, 5]).all()

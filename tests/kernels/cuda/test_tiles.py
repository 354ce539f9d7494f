"""Shapes that span several tiles, which the ops' own small samples do not."""

import numpy as np
import pytest

from framework.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from framework.kernels.cuda.attention.shared import variants
from framework.kernels.cuda.host import runtime
from framework.kernels.lowering.problem import Rows
from tests.kernels.cuda.harness import both_backends, check, make, normal, run


@both_backends
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"right": 0},
        {"right": 0, "offset": None},
        {"left": 37, "right": 5, "offset": np.array([-40, 70], np.int8)},
        {"left": 0, "offset": 2**31},
        {"sinks": np.array([0.5, 3, -np.inf, 1, -2, 0], np.float32), "right": 0, "offset": -9},
    ],
    ids=["dense", "causal", "end-aligned", "window", "far-offset", "sinks"],
)
def test_windows(cuda, xp, backend, dtype, fields):
    problem = make(dtype, 2, 97, 150, (6, 2), (24, 16), **fields)
    check(cuda, xp, backend, problem, {"sinks"} & set(fields))


@pytest.mark.parametrize(
    ("backend", "dtype", "sizes"),
    [
        ("flash", BFLOAT16, (64, 64)),
        ("flash", FLOAT16, (128, 128)),
        ("flash", FLOAT16, (256, 256)),
        ("flash", BFLOAT16, (185, 90)),
        ("flash", FLOAT16, (0, 8)),
        ("flash", FLOAT16, (8, 0)),
        ("tiled", FLOAT32, (64, 40)),
        ("tiled", FLOAT32, (100, 128)),
        ("tiled", FLOAT16, (264, 24)),
        ("tiled", BFLOAT16, (512, 512)),
        ("tiled", FLOAT16, (520, 300)),
        ("tiled", FLOAT64, (130, 259)),
    ],
    ids=str,
)
def test_head_sizes(cuda, xp, backend, dtype, sizes):
    check(cuda, xp, backend, make(dtype, 1, 70, 90, (2, 1), sizes, right=0, offset=None))


def test_tiles_shrink_to_fit_a_small_shared_memory(cuda, xp, monkeypatch):
    monkeypatch.setattr(variants, "limits", lambda device: runtime.Limits(1, 64 << 10, 0))
    check(cuda, xp, "tiled", make(FLOAT64, 1, 50, 70, (2, 1), (128, 128), right=3))


@both_backends
@pytest.mark.parametrize("scale", [0.0, -0.3, 3.0])
def test_scales(cuda, xp, backend, dtype, scale):
    check(cuda, xp, backend, make(dtype, 1, 70, 100, right=20, scale=scale))


@both_backends
def test_maxima_that_keep_growing(cuda, xp, backend, dtype):
    problem = make(dtype, 4, 70, 300, (2, 2))
    problem.query[..., 0] = 4
    problem.key[..., 0] = np.linspace(-12, 12, 300)[:, None]
    check(cuda, xp, backend, problem, None)


@both_backends
def test_padded_lengths(cuda, xp, backend, dtype):
    queries, keys = np.array([140, 0, 33, 5], np.uint8), np.array([64, 9, 130, 0], np.int16)
    problem = make(dtype, 4, 140, 130, (2, 1), right=0, offset=None)
    problem.queries, problem.keys = Rows(queries, 140), Rows(keys, 130)
    for b in range(4):
        problem.query[b, queries[b] :] = np.nan
        problem.key[b, keys[b] :] = problem.value[b, keys[b] :] = np.nan
    check(cuda, xp, backend, problem)


@both_backends
def test_packed_lengths(cuda, xp, backend, dtype):
    problem = make(dtype, 1, 220, 200, (2, 2), right=0)
    problem.queries = Rows(np.array([131, 0, 70]), 131, np.array([2, 140, 140], np.uint32))
    problem.keys = Rows(np.array([65, 20, 100], np.uint64), 100, np.array([0, 70, 99], np.uint16))
    check(cuda, xp, backend, problem)


@both_backends
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 70, 100), (1, 4, 70, 100), (2, 1, 1, 100), (1, 1, 70, 1), (1, 1, 1, 1)],
    ids=str,
)
def test_mask_gradients_are_summed_and_repeat_exactly(cuda, xp, backend, dtype, shape):
    mask = normal(shape, FLOAT32)
    mask[..., 32:64] = -np.inf
    problem = make(dtype, 2, 70, 100, (4, 2), mask=mask, sinks=normal(4, FLOAT32))
    first = check(cuda, xp, backend, problem, ["mask"])
    again = run(cuda, xp, backend, problem, ["mask"])
    assert all(first[name].tobytes() == again[name].tobytes() for name in first)


@both_backends
def test_nan_reaches_only_its_own_part_of_a_summed_gradient(cuda, xp, backend, dtype):
    problem = make(dtype, 2, 70, 40, (2, 2), mask=normal((2, 1, 1, 40), FLOAT32))
    problem.query[1, 3, 0, 0] = np.nan
    found = check(cuda, xp, backend, problem, ["mask"])
    assert np.isfinite(found["mask"][0]).all()
    assert np.isnan(found["mask"][1]).all()


@both_backends
def test_tiles_that_a_mask_hides_are_never_read(cuda, xp, backend, dtype):
    """More than 32 key tiles, so the walk over them takes several rounds."""
    documents = np.arange(2304) // 384
    mask = (documents[None, :] == np.repeat([0, 5], 128)[:, None])[None, None]
    problem = make(dtype, 1, 256, 2304, (1, 1), (8, 8), mask=mask)
    clean = check(cuda, xp, backend, problem)
    problem.key[:, 384:1920] = problem.value[:, 384:1920] = np.nan
    found = run(cuda, xp, backend, problem)
    assert all(np.array_equal(found[name], clean[name]) for name in clean)


@both_backends
def test_a_mask_for_each_head_of_a_group(cuda, xp, backend, dtype):
    mask = np.ones((1, 3, 70, 200), bool)
    mask[:, 0, :, :128], mask[:, 2, 40:, 64:] = False, False
    check(cuda, xp, backend, make(dtype, 2, 70, 200, (3, 1), mask=mask))

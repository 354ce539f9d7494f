"""Sums over many keys or queries stay within tolerance, even where every term rounds alike."""

import functools
from collections import OrderedDict

import numpy as np
import pytest

import framework
from framework.base.dtypes import FLOAT16, FLOAT32
from framework.kernels.cuda.attention import forward
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.host import runtime, switches
from framework.runtime import programs
from framework.testing import TOLERANCE, assert_close
from tests import support
from tests.emulator import EMULATOR
from tests.kernels.cuda.harness import check, make, run


@pytest.fixture(autouse=True)
def unsplit(monkeypatch):
    """Splitting the keys would shorten the sums, as it does not when there are many queries."""
    monkeypatch.setattr(programs, "_entries", OrderedDict())
    monkeypatch.setattr(forward, "_MOST_SPLITS", 1)
    monkeypatch.setattr(hopper, "_LEAST_KEYS_WORTH_SPLITTING", 2**31)
    monkeypatch.setenv(switches.HOPPER, "1")


@pytest.fixture
def length(cuda):
    return 2**14 if cuda is EMULATOR else 2**21


@pytest.mark.parametrize(
    ("backend", "dtype", "size"), [("tiled", FLOAT32, 8), ("flash", FLOAT16, 64)], ids=str
)
def test_equal_scores_and_a_constant_value(cuda, xp, length, backend, dtype, size):
    if cuda is EMULATOR and dtype == FLOAT16:
        pytest.skip("half types need more keys than the emulator has time for")
    problem = make(dtype, 1, 2 if cuda is EMULATOR else 70, length, sizes=(size, size))
    problem.key[:, 1:], problem.value[:] = 0, 1.3
    out = run(cuda, xp, backend, problem, None)["out"]
    assert_close(out, np.full(out.shape, problem.value.flat[0], np.float64), TOLERANCE[dtype])


def test_gradients_over_many_equal_queries(cuda, length):
    query = np.broadcast_to(support.normal(1, 1, 1, 8), (1, length, 1, 8))
    arguments = support.qkv(1, 1, 3, 1, 1, 8) | {"query": query}
    grad = np.full(query.shape, 1.3, FLOAT32)
    support.assert_results_close(
        support.run(cuda, framework.attention, "mem_efficient", grad, **arguments),
        support.reference(framework.attention, grad, **arguments),
    )


def test_a_sparse_row_that_repeats_two_columns(cuda, length):
    query, key, value = (support.normal(1, 1, 2, 8, seed=seed) for seed in range(3))
    support.check(
        cuda,
        framework.sparse_attention,
        query=query,
        key=key,
        value=value,
        sparse_csr_offset=np.array([[[0, 4 * length, 4 * length]]]),
        sparse_csr_columns=np.arange(4 * length)[None, None] % 2,
    )


@pytest.fixture
def short_periods(monkeypatch):
    """Kernels for half types, built to use their reserves every few tiles."""
    read = runtime._read
    assert ": 8192;" in read("reserve.cuh")
    monkeypatch.setattr(runtime, "_read", lambda name: read(name).replace(": 8192;", ": 16;"))
    monkeypatch.setattr(runtime, "load", functools.cache(runtime.load.__wrapped__))


@pytest.mark.parametrize("mask", [None, np.ones((1, 1, 1, 700), bool)], ids=["plain", "masked"])
def test_reserves_follow_a_growing_maximum(cuda, xp, short_periods, mask):
    problem = make(FLOAT16, 1, 600, 700, sizes=(64, 40), mask=mask)
    problem.query[..., 0] = 4
    problem.key[..., 0] = np.linspace(-6, 6, 700)[:, None]
    check(cuda, xp, "flash", problem)

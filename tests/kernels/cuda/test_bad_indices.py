"""Index values on the device are checked by the kernel: NaN out, and nothing out of bounds."""

import numpy as np
import pytest

import framework
from framework.kernels.lowering.problem import Rows
from tests import support
from tests.kernels.cuda.harness import (
    both_backends,
    check,
    compare,
    expected,
    make,
    normal,
    page,
    run,
)


@both_backends
@pytest.mark.parametrize("side", ["queries", "keys"])
@pytest.mark.parametrize("length", [-1, 71, 2**32 + 5])
def test_a_bad_length_spoils_its_sequence(cuda, xp, backend, dtype, side, length):
    problem = make(dtype, 3, 70, 70, (2, 1))
    setattr(problem, side, Rows(np.array([70, length, 9]), 70))
    found = check(cuda, xp, backend, problem)
    for result in found.values():
        assert np.isnan(result[1]).all()
        assert np.isfinite(result[::2]).all()


@both_backends
def test_a_bad_length_in_split_decode(cuda, xp, backend, dtype):
    problem = make(dtype, 2, 1, 400, (2, 1))
    problem.keys = Rows(np.array([401, 400]), 400)
    assert np.isnan(check(cuda, xp, backend, problem, None)["out"][0]).all()


@both_backends
@pytest.mark.parametrize(("start", "length"), [(60, 31), (60, 10**12), (60, -4)])
def test_packed_rows_past_the_tensor(cuda, xp, backend, dtype, start, length):
    rows = Rows(np.array([50, length]), 70, np.array([0, start]))
    problem = make(dtype, 1, 90, 90)
    problem.queries = problem.keys = rows
    found = check(cuda, xp, backend, problem)
    assert np.isnan(found["out"][0, 60:]).all()
    assert np.isfinite(found["out"][0, :60]).all()


@both_backends
@pytest.mark.parametrize("start", [-5, 2**62])
def test_a_packed_start_outside_the_tensor(cuda, xp, backend, dtype, start):
    problem = make(dtype, 1, 90, 90)
    problem.queries = Rows(np.array([70]), 70, np.array([0]))
    problem.keys = Rows(np.array([70]), 70, np.array([start]))
    assert np.isnan(run(cuda, xp, backend, problem)["out"]).all()


@both_backends
@pytest.mark.parametrize("number", [-1, 40, 2**31 - 1])
def test_a_bad_page_spoils_the_rows_that_see_it(cuda, xp, backend, dtype, number):
    problem = page(make(dtype, 2, 100, 100, right=0), [100, 100], 5)
    problem.block_table[0, 3] = number
    out = check(cuda, xp, backend, problem, None)["out"]
    assert np.isnan(out[0, 15:]).all()
    assert np.isfinite(out[0, :15]).all()


@both_backends
def test_offsets_at_the_ends_of_int64(cuda, xp, backend, dtype):
    problem = make(dtype, 2, 70, 70, right=3, offset=np.array([-(2**63), 2**63 - 1]))
    found = run(cuda, xp, backend, problem)
    problem.offset = np.array([-1000, 1000])
    compare(found, expected(problem), dtype)


@pytest.mark.parametrize("backend", ["mem_efficient", "math"])
def test_bad_indices_spoil_a_sequences_key_weights(cuda, backend):
    arguments = {"query": normal((3, 2, 4, 16), "f4"), "key": normal((9, 8, 2, 16), "f4")}
    arguments["block_table"] = np.array([[0, 1, 2], [3, 99, 5], [6, 7, 8]])
    arguments["kv_lens"] = np.array([25, 20, 20])
    found = support.run(cuda, framework.key_weights, backend, **arguments)["out"]
    assert np.isnan(found[0]).all()
    assert np.isnan(found[1, :, :20]).all()
    np.testing.assert_allclose(found[2].sum(-1), 2, rtol=1e-5)

"""A few queries over many keys: heads packed into rows, keys split, and caches paged."""

import dataclasses

import numpy as np
import pytest

from framework.base.devices import device_of
from framework.base.dtypes import FLOAT32
from framework.kernels.cuda.host import runtime
from framework.kernels.lowering.problem import Rows
from tests.cuda.harness import (
    KERNELS,
    both_backends,
    check,
    compare,
    expected,
    make,
    mapped,
    normal,
    page,
    with_outputs,
)


@pytest.fixture
def launches(monkeypatch):
    """The number of blocks in each launch, by kernel name."""
    seen, launch = {}, runtime.Kernel.launch

    def record(kernel, blocks, argument):
        seen[kernel.name] = blocks
        launch(kernel, blocks, argument)

    monkeypatch.setattr(runtime.Kernel, "launch", record)
    return seen


@both_backends
@pytest.mark.parametrize("queries", [1, 3, 16])
def test_keys_are_split_at_batch_one(cuda, xp, launches, backend, dtype, queries):
    problem = make(dtype, 1, queries, 700, (4, 1), right=0, offset=None, sinks=normal(4, FLOAT32))
    check(cuda, xp, backend, problem, ["sinks"])
    assert launches["forward"] >= 5
    assert launches["merge_splits"] == queries * 4


@both_backends
def test_splits_that_get_no_keys(cuda, xp, launches, backend, dtype):
    problem = make(dtype, 3, 1, 600, (2, 1), left=200, right=0, offset=None)
    problem.keys = Rows(np.array([0, 3, 600]), 600)
    check(cuda, xp, backend, problem, None)
    assert "merge_splits" in launches


@both_backends
@pytest.mark.parametrize(("page_size", "queries"), [(1, 1), (7, 2), (16, 1), (256, 2), (5, 70)])
def test_any_page_size(cuda, xp, backend, dtype, page_size, queries):
    problem = make(dtype, 3, queries, 300, (4, 2), right=0, offset=None)
    check(cuda, xp, backend, page(problem, [300, 0, 129], page_size), None)


@both_backends
def test_a_captured_step_follows_growing_lengths(cuda, xp, backend, dtype):
    host = page(make(dtype, 2, 1, 400, (4, 1), right=0, offset=None), [400, 400], 16)
    problem = with_outputs(mapped(cuda.to_device, host), xp)
    forward = KERNELS[backend][0]
    forward(problem)
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with device_of(problem.query).current():  # as in every op, so the graph keeps the scratch
            forward(problem)
        graph = stream.end_capture()
        for lengths in map(np.array, ([1, 64], [65, 399], [400, 400])):
            problem.keys.lengths[...] = cuda.to_device(lengths)
            graph.launch(stream)
            wanted = expected(dataclasses.replace(host, keys=Rows(lengths, 400)), None)
            compare({"out": cuda.to_host(problem.out)}, wanted, dtype)


def test_a_new_length_compiles_nothing(cuda, xp):
    check(cuda, xp, "tiled", make(FLOAT32, 1, 1, 500))
    loaded = runtime.load.cache_info().currsize
    for keys in (1, 77, 1000):
        check(cuda, xp, "tiled", make(FLOAT32, 2, 3, keys), None)
    assert runtime.load.cache_info().currsize == loaded

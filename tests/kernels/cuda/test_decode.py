"""A few queries over many keys: heads packed into rows, keys split, and caches paged."""

import dataclasses

import numpy as np
import pytest

import framework
from framework.base.dtypes import FLOAT32
from framework.base.numbers import round_up
from framework.kernels.cuda.host import runtime
from framework.kernels.lowering.problem import Rows
from framework.runtime import programs
from tests import support
from tests.kernels.cuda.harness import (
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


@both_backends
@pytest.mark.parametrize("queries", [1, 3, 16])
def test_keys_are_split_at_batch_one(cuda, xp, launches, backend, dtype, queries):
    problem = make(dtype, 1, queries, 700, (4, 1), right=0, offset=None, sinks=normal(4, FLOAT32))
    check(cuda, xp, backend, problem, ["sinks"])
    assert dict(launches)["forward"] >= 5
    assert queries * 4 <= dict(launches)["merge_splits"] <= round_up(queries * 4, 8)


@both_backends
def test_splits_that_get_no_keys(cuda, xp, launches, backend, dtype):
    problem = make(dtype, 3, 1, 600, (2, 1), left=200, right=0, offset=None)
    problem.keys = Rows(np.array([0, 3, 600]), 600)
    check(cuda, xp, backend, problem, None)
    assert "merge_splits" in dict(launches)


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


def gpu_programs():
    kept = {id(entry.routine): entry.routine.program for entry in programs._entries.values()}
    return sum(program.device.kind == "cuda" for program in kept.values())


def check_step(cuda, dtype, keys, **more):
    arguments = support.qkv(2, 2, keys, 4, 2, 16, dtype) | more
    backend = "flash" if dtype.itemsize == 2 else "mem_efficient"
    support.assert_results_close(
        support.run(cuda, framework.attention, backend, **arguments),
        support.reference(framework.attention, **arguments),
    )


@both_backends
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_a_growing_key_shape_keeps_its_program(cuda, launches, backend, dtype, masked):
    """The lengths end in different cells of the mask, and in different tiles."""
    for keys in (513, 545, 577, 640, 514):
        mask = np.random.default_rng(keys).random((2, 1, 2, keys)) < 0.7
        mask[0, ..., 64:480], mask[1, ..., -40:] = False, True
        check_step(cuda, dtype, keys, causal=True, mask=mask if masked else None)
    assert gpu_programs() == 1
    assert "merge_splits" in dict(launches)


@pytest.mark.parametrize("place", ["host", "device"])
def test_new_lengths_and_offsets_keep_their_program(cuda, launches, place):
    host = support.qkv(2, 2, 300, 4, 2, 16)
    tensors = {name: cuda.to_device(array) for name, array in host.items()}
    for offset, lengths in ((255, [257, 3]), (230, [290, 0]), (241, [300, 299])):
        kv_lens, options = np.array(lengths), {"causal": True, "q_offset": offset}
        given = kv_lens if place == "host" else cuda.to_device(kv_lens)
        out = framework.attention(**tensors, kv_lens=given, **options)
        wanted = support.reference(framework.attention, **host, kv_lens=kv_lens, **options)
        support.assert_results_close({"out": cuda.to_host(out)}, wanted)
    assert gpu_programs() == 1


def test_a_step_with_lengths_on_the_device_runs_no_python(cuda, launches):
    arguments = support.qkv(2, 2, 300, 4, 2, 16) | {"kv_lens": np.array([257, 3])}
    support.run(cuda, framework.attention, **arguments)
    (entry,) = programs._entries.values()
    text = str(entry.routine.program)
    assert "portable kernels, as" in text and "CUDA kernel forward (float32)" in text
    assert "Python" not in text

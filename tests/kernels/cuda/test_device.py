"""What only a real GPU can show. The emulator's own tests run on it too, through `cuda`."""

import dataclasses

import numpy as np
import pytest

import framework
from framework.base.dtypes import FLOAT16
from framework.testing import TOLERANCE, assert_close
from tests.kernels.cuda.harness import (
    KERNELS,
    both_backends,
    check,
    compare,
    dropout,
    expected,
    make,
    mapped,
    normal,
    run,
    with_outputs,
)

pytestmark = pytest.mark.parametrize(
    "cuda", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@both_backends
@pytest.mark.parametrize(
    ("batch", "heads"), [(66000, (1, 1)), (1, (66000, 66000)), (1, (66000, 1))]
)
def test_batch_or_heads_above_65535(cuda, xp, backend, dtype, batch, heads):
    check(cuda, xp, backend, make(dtype, batch, 3, 5, heads, (8, 8)))


@both_backends
@pytest.mark.parametrize("size", [64, 128, 256])
def test_long_causal_runs_are_right_and_repeat_exactly(cuda, xp, backend, dtype, size):
    problem = make(dtype, 1, 1500, 1500, (4, 2), (size, size), right=0, dropout=dropout(0.1))
    first, again = check(cuda, xp, backend, problem), run(cuda, xp, backend, problem)
    assert all(first[name].tobytes() == again[name].tobytes() for name in first)


@both_backends
def test_work_is_ordered_on_the_current_stream(cuda, xp, backend, dtype):
    host = make(dtype, 2, 300, 300, (4, 2), right=0)
    problem = with_outputs(mapped(cuda.to_device, host), xp)
    KERNELS[backend][0](problem)
    late, busy = xp.zeros_like(problem.value), xp.ones(2**28, np.float32)
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True):
        for _ in range(50):
            busy *= 1.001
        late[...] = problem.value
        KERNELS[backend][0](dataclasses.replace(problem, value=late))
        compare({"out": problem.out.get()}, expected(host, None), dtype)


def test_each_replay_of_a_graph_drops_other_weights(cuda, xp):
    query = cuda.to_device(normal((1, 64, 2, 32), FLOAT16))
    with xp.cuda.Stream(non_blocking=True) as stream:
        framework.scaled_dot_product_attention(query, query, query, dropout_p=0.5)
        stream.begin_capture()
        out = framework.scaled_dot_product_attention(query, query, query, dropout_p=0.5)
        graph = stream.end_capture()
        seen = set()
        for _ in range(3):
            graph.launch(stream)
            seen.add(out.get().tobytes())
    assert len(seen) == 3


@both_backends
def test_a_mask_of_more_than_2_to_the_31_elements(cuda, xp, backend, dtype):
    length = 2**16 + 64
    host = make(dtype, 1, length, length)
    problem = with_outputs(mapped(cuda.to_device, host), xp)
    problem.mask = xp.zeros((1, 1, length, length), bool)
    rows = xp.arange(length)
    problem.mask[0, 0, rows, length - 1 - rows] = True
    KERNELS[backend][0](problem)
    assert_close(problem.out.get(), host.value[:, ::-1], TOLERANCE[dtype])

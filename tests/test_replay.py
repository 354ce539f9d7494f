"""A repeated call skips its host code, and nothing that the host code would have noticed."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import framework
from framework import scaled_dot_product_attention as sdpa
from framework.base import registry
from framework.base.dtypes import FLOAT16, FLOAT32
from framework.base.view import NeedsDataError, Phantom
from framework.kernels.cpu.host import pool, workspace
from framework.runtime import dispatch, replay
from framework.testing import CPU, samples
from tests.support import assert_results_close, normal, qkv, reference, run


@pytest.fixture
def direct_calls(monkeypatch):
    """Lists the ops that run their host code, traced or not. Nothing has been seen yet."""
    calls, launch = [], dispatch._launch

    def noting(op, *rest):
        calls.append(op.name)
        launch(op, *rest)

    monkeypatch.setattr(dispatch, "_launch", noting)
    monkeypatch.setattr(replay, "_scripts", {})
    monkeypatch.setattr(replay, "_seen", set())
    return calls


@given(st.data(), arrays.array_shapes(max_dims=4, max_side=4))
def test_a_phantom_takes_the_views_that_numpy_does(data, shape):
    whole = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    index = data.draw(arrays.basic_indices(shape, min_dims=1, allow_newaxis=True))
    axes = data.draw(st.permutations(range(whole[index].ndim)))
    view, phantom = (x[index].transpose(*axes) for x in (whole, Phantom.of(whole, 0)))
    assert phantom.shape == view.shape
    if not view.size:
        return

    def elements(phantom):
        return np.ndarray(phantom.shape, np.int32, whole, phantom.offset, phantom.strides)

    np.testing.assert_array_equal(elements(phantom), view)
    assert phantom.flags.c_contiguous == view.flags.c_contiguous
    rows = data.draw(st.sampled_from([n for n in range(1, 65) if view.size % n == 0]))
    if np.shares_memory(reshaped := view.reshape(rows, -1), whole):
        np.testing.assert_array_equal(elements(phantom.reshape(rows, -1)), reshaped)
    else:
        with pytest.raises(NeedsDataError):
            phantom.reshape(rows, -1)


@pytest.mark.parametrize("use", [np.asarray, np.sum, bool, list, lambda x: x == 0, lambda x: x[0]])
def test_a_phantom_has_no_data(use):
    with pytest.raises((NeedsDataError, AttributeError)):
        use(Phantom.of(np.ones(3), 0))


@pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)
def test_every_op_is_replayed_on_the_cpu(op, direct_calls):
    kwargs = samples.build(op, op.samples[0], FLOAT32)
    kwargs = {name: tuple(x) if type(x) is list else x for name, x in kwargs.items()}
    for _ in range(4):
        op.function(**kwargs)
    assert direct_calls == [op.name] * 2


@pytest.mark.parametrize("queries", [1, 130])
@pytest.mark.parametrize("skipped", [0, 1], ids=["aligned", "misaligned"])
def test_tensors_that_were_one_may_differ_or_move(target, direct_calls, queries, skipped):
    inputs = qkv(1, queries, 130, 2, 2, 64, FLOAT16)
    one = target.to_device(inputs["key"])
    for _ in range(3):
        run(target, sdpa, grad=inputs["query"], **inputs | {"key": one, "value": one})
    assert len(direct_calls) == 2

    value = np.concatenate([np.zeros(skipped, FLOAT16), inputs["value"].ravel()])
    value = target.to_device(value)[skipped:].reshape(one.shape)
    found = run(target, sdpa, grad=inputs["query"], **inputs | {"value": value})
    assert len(direct_calls) == 2 + (skipped and target is not CPU)
    assert_results_close(found, reference(sdpa, inputs["query"], **inputs))


def test_host_indices_are_read_and_checked_on_every_call(direct_calls):
    inputs, lengths = qkv(2, 1, 40, 2, 2, 16), np.array([40, 7])
    for length in (7, 7, 7, 30, 30, 7):
        lengths[1] = length
        found = run(CPU, framework.attention, **inputs, kv_lens=lengths)
        assert_results_close(found, reference(framework.attention, **inputs, kv_lens=[40, length]))
    for bad, error in (([40, 41], ValueError), ([40.0, 7.0], TypeError)):
        for _ in range(3):
            framework.attention(**inputs, kv_lens=[40, 7])
            with pytest.raises(error, match="kv_lens"):
                framework.attention(**inputs, kv_lens=bad)


def test_checks_of_a_host_tensor_are_not_skipped(direct_calls):
    x, mask = normal(1, 1, 2, 16), np.ones((1, 2), np.float32)
    sparse = x, x, x, np.array([[[0, 1, 2]]]), np.array([[[0, 1]]]), mask
    write = x.copy(), x.copy(), x, x, [[0]], [1]
    for _ in range(3):
        framework.sparse_attention(*sparse)
        framework.write_kv_cache(*write)
    mask[0, 1], write[1].flags.writeable = -1, False
    with pytest.raises(ValueError, match="key_padding_mask must hold 0"):
        framework.sparse_attention(*sparse)
    with pytest.raises(ValueError, match="value_cache is read-only"):
        framework.write_kv_cache(*write)


def test_an_attribute_that_can_change_is_read_again(direct_calls):
    class Scale:
        value = 1.0

        def __float__(self):
            return self.value

    inputs, scale = qkv(1, 3, 5, 1, 1, 16), Scale()
    for scale.value in (1.0, 1.0, 1.0, 0.0):
        out = sdpa(**inputs, scale=scale)
    np.testing.assert_array_equal(out, sdpa(**inputs, scale=0.0))


def test_each_replay_draws_the_next_mask(target, direct_calls):
    inputs = {name: target.to_device(x) for name, x in qkv(1, 8, 8, 1, 1, 16).items()}
    runs = []
    for _ in range(2):
        framework.seed(1)
        runs.append([target.to_host(sdpa(**inputs, dropout_p=0.5)).tobytes() for _ in range(4)])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 4
    assert len(direct_calls) == 2


def test_a_replay_obeys_the_thread_count(direct_calls, monkeypatch, restore_threads):
    inputs, used, shared_run = qkv(1, 200, 200, 4, 4, 32), [], pool._run
    monkeypatch.setattr(pool, "_run", lambda *args: (used.append(args[2]), shared_run(*args)))
    for threads in (3, 3, 3, 2, 2, 2):
        framework.set_num_threads(threads)
        sdpa(**inputs)
    assert used == [3, 3, 3, 2, 2, 2]


def test_threads_that_share_a_script_keep_their_own_tensors(direct_calls):
    def is_right(number):
        value = np.full((1, 8, 2, 16), number, np.float32)
        return np.allclose(sdpa(value * 0, value * 0, value), number)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(is_right, range(4000)))
    finally:
        sys.setswitchinterval(interval)


def test_an_outside_kernel_runs_on_every_call(direct_calls, monkeypatch):
    ran, op = [], framework.merge_attention.op
    kernel = op.kernels.choices[0]._replace(run=f"{__name__}:outside_kernel")
    monkeypatch.setattr(sys.modules[__name__], "outside_kernel", lambda *_: ran.append(1), False)
    monkeypatch.setattr(op, "kernels", op.kernels._replace(choices=(kernel,)))
    monkeypatch.setattr(dispatch, "_plans", {})
    for _ in range(4):
        op.function(**samples.build(op, op.samples[0], FLOAT32))
    assert len(ran) == 4


def test_a_call_with_large_temporaries_is_not_replayed(direct_calls, monkeypatch):
    monkeypatch.setattr(workspace, "MOST_KEPT", 1000)
    for _ in range(4):
        framework.fused_feedforward(normal(1, 20, 16), normal(16, 64), normal(64, 16))
    assert not any(replay._scripts.values())
    assert len(direct_calls) == 4 + 1


def test_a_long_decode_gives_the_garbage_collector_nothing_to_do():
    """Once the tables are full, each step frees as many objects as it keeps, and none in cycles."""
    query, cache = normal(1, 1, 2, 16), normal(1, 4000, 1, 16)

    def decode(lengths):
        for length in lengths:
            for _layer in range(2):
                framework.attention(query, cache[:, :length], cache[:, :length])

    decode(range(1, 1200))
    gc.collect()
    gc.disable()
    try:
        counts = []
        for start in range(1200, 2400, 100):
            decode(range(start, start + 100))
            counts.append(gc.get_count()[0])  # objects made, less those freed
        assert gc.collect() == 0
    finally:
        gc.enable()
    assert max(counts) < 12_000  # Python's free lists hold about half of that

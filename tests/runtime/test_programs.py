"""A program is built once, and serves every call with its layouts, whatever their lengths."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import framework
from framework import scaled_dot_product_attention as sdpa
from framework.base import registry
from framework.base.devices import CPU as HOST
from framework.base.dtypes import FLOAT16, FLOAT32
from framework.base.view import Memory, Slot, View
from framework.kernels.cpu.host import pool
from framework.kernels.program import Call
from framework.runtime import programs
from framework.testing import CPU, samples
from tests.support import assert_results_close, normal, qkv, reference, run


@given(st.data(), arrays.array_shapes(max_dims=4, max_side=4))
def test_a_view_is_cut_as_an_array_is(data, shape):
    whole = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    index = data.draw(arrays.basic_indices(shape, min_dims=1, allow_newaxis=True))
    axes = data.draw(st.permutations(range(whole[index].ndim)))
    dense = View.dense(Memory("whole", Slot(0), HOST), shape, whole.dtype)
    array, view = (x[index].transpose(*axes) for x in (whole, dense))
    assert view.shape == array.shape
    if not array.size:
        return

    def assert_is(view, array):
        by_layout = np.ndarray(view.shape, np.int32, whole, view.offset, view.strides)
        np.testing.assert_array_equal(by_layout, array)
        np.testing.assert_array_equal(view.within(whole), array)

    assert_is(view, array)
    assert view.is_contiguous == array.flags.c_contiguous
    rows = data.draw(st.sampled_from([n for n in range(1, 65) if array.size % n == 0]))
    if np.shares_memory(reshaped := array.reshape(rows, -1), whole):
        assert_is(view.reshape(*reshaped.shape), reshaped)
    else:
        assert view.reshaped(*reshaped.shape) is None


@pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)
def test_every_op_is_built_once(op, builds):
    for _ in range(3):
        op.function(**samples.build(op, op.samples[0], FLOAT32))
    assert builds == [op.name]


@pytest.mark.parametrize("queries", [1, 130])
@pytest.mark.parametrize("skipped", [0, 1], ids=["aligned", "misaligned"])
def test_tensors_that_were_one_may_differ_or_move(target, builds, queries, skipped):
    inputs = qkv(1, queries, 130, 2, 2, 64, FLOAT16)
    one = target.to_device(inputs["key"])
    run(target, sdpa, grad=inputs["query"], **inputs | {"key": one, "value": one})

    value = np.concatenate([np.zeros(skipped, FLOAT16), inputs["value"].ravel()])
    value = target.to_device(value)[skipped:].reshape(one.shape)
    found = run(target, sdpa, grad=inputs["query"], **inputs | {"value": value})
    assert len(builds) == (4 if skipped and target is not CPU else 2)
    assert_results_close(found, reference(sdpa, inputs["query"], **inputs))


DECODES = {
    "kv_lens": lambda k, v, n: {"key": k, "value": v, "kv_lens": [n, n // 2]},
    "a longer slice": lambda k, v, n: {"key": k[:, :n], "value": v[:, :n]},
    "a longer array": lambda k, v, n: {"key": k[:, :n].copy(), "value": v[:, :n].copy()},
    "heads first": lambda k, v, n: {
        name: x[:, :n].swapaxes(1, 2).copy().swapaxes(1, 2)
        for name, x in (("key", k), ("value", v))
    },
    "a window": lambda k, v, n: {"key": k[:, :n], "value": v[:, :n], "window": (50, 0)},
    "an offset": lambda k, v, n: {"key": k[:, :n], "value": v[:, :n], "q_offset": n - 9},
    "a padding mask": lambda k, v, n: {
        "key": k[:, :n],
        "value": v[:, :n],
        "mask": k[:, None, None, :n, 0, 0] > 0,
    },
    "a bias": lambda k, v, n: {
        "key": k[:, :n],
        "value": v[:, :n],
        "mask": k[:, None, :3, :1, 0] * k[:, None, None, :n, 0, 1],
    },
    "alibi": lambda k, v, n: {
        "key": k[:, :n],
        "value": v[:, :n],
        "alibi_slopes": k[0, :4, 0, 0] / 8,
    },
}


@pytest.mark.parametrize("decode", DECODES)
def test_a_growing_cache_keeps_its_program(decode, builds, restore_threads):
    framework.set_num_threads(3)
    query, key, value = qkv(2, 3, 1300, 4, 2, 32).values()
    calls = [
        DECODES[decode](key, value, n) | {"query": query, "causal": True}
        for n in range(33, 1300, 7)
    ]
    found = [run(CPU, framework.attention, **call) for call in calls]
    assert len(builds) < len(calls) / 4
    for result, call in zip(found, calls, strict=True):
        assert_results_close(result, reference(framework.attention, **call))


@pytest.mark.parametrize("bad", ["value", "mask"])
def test_a_growing_cache_is_still_checked(bad, builds):
    inputs = qkv(1, 1, 100, 2, 2, 16) | {"mask": np.ones((1, 1, 1, 100), bool)}
    framework.attention(**inputs)
    inputs[bad] = inputs[bad][:, :99] if bad == "value" else inputs[bad][..., :99]
    with pytest.raises(ValueError, match=bad):
        framework.attention(**inputs)


def test_explain_prints_the_program():
    program = framework.explain(
        "fused_feedforward", normal(1, 20, 16), normal(16, 64), normal(64, 16)
    ).program
    assert not any(isinstance(step, Call) for step in program.steps)
    lines = str(program).splitlines()
    assert sum("CPU kernel matmul.panels:task (float32)" in line for line in lines) == 2
    assert lines[-2] == f"outputs: {20 * 16 * 4 + 16:,} bytes"  # and the random state
    assert lines[-1].startswith("scratch: ")


def test_host_indices_are_read_and_checked_on_every_call(builds):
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


def test_checks_of_a_host_tensor_are_not_skipped(builds):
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


def test_an_attribute_that_can_change_is_read_again(builds):
    class Scale:
        value = 1.0

        def __float__(self):
            return self.value

    inputs, scale = qkv(1, 3, 5, 1, 1, 16), Scale()
    for scale.value in (1.0, 1.0, 1.0, 0.0):
        out = sdpa(**inputs, scale=scale)
    np.testing.assert_array_equal(out, sdpa(**inputs, scale=0.0))


def test_each_run_draws_the_next_mask(target, builds):
    inputs = {name: target.to_device(x) for name, x in qkv(1, 8, 8, 1, 1, 16).items()}
    runs = []
    for _ in range(2):
        framework.seed(1)
        runs.append([target.to_host(sdpa(**inputs, dropout_p=0.5)).tobytes() for _ in range(4)])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 4
    assert len(builds) == 1


def test_a_kept_program_obeys_the_thread_count(builds, monkeypatch, restore_threads):
    inputs, used, shared_run = qkv(1, 200, 200, 4, 4, 32), [], pool._run
    monkeypatch.setattr(pool, "_run", lambda *args: (used.append(args[2]), shared_run(*args)))
    for threads in (3, 3, 3, 2, 2, 2):
        framework.set_num_threads(threads)
        sdpa(**inputs)
    assert used == [3, 3, 3, 2, 2, 2]


def test_threads_that_share_a_program_keep_their_own_tensors(builds):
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


def test_an_outside_kernel_runs_on_every_call(builds, monkeypatch):
    ran, op = [], framework.merge_attention.op
    kernel = op.kernels.choices[0]._replace(run=f"{__name__}:outside_kernel", builds=False)
    monkeypatch.setattr(sys.modules[__name__], "outside_kernel", lambda *_: ran.append(1), False)
    monkeypatch.setattr(op, "kernels", op.kernels._replace(choices=(kernel,)))
    for _ in range(4):
        op.function(**samples.build(op, op.samples[0], FLOAT32))
    assert len(ran) == 4


def test_a_long_decode_keeps_no_more_memory_than_a_short_one(builds):
    query, cache = normal(1, 1, 1, 1), normal(1, 6000, 1, 1)

    def kept_after(lengths):
        for length in lengths:
            framework.attention(query, cache[:, :length], cache[:, :length])
            framework.attention(query, cache, cache, kv_lens=[length])
        return tracemalloc.get_traced_memory()[0]

    kept_after(range(1, 50))
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        before, after = kept_after(range(50, 3000)), kept_after(range(3000, 6000))
        assert gc.collect() == 0
    finally:
        tracemalloc.stop()
        gc.enable()
    assert after - before < 250_000  # eight more programs


def test_the_oldest_programs_make_room(builds, monkeypatch):
    monkeypatch.setattr(programs, "MOST_ROUTINES", 3)
    for queries in (1, 2, 3, 4, 4, 3, 1):
        sdpa(**qkv(1, queries, 2, 1, 1, 8))
    assert len(builds) == 5

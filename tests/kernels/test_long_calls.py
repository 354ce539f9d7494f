"""At great lengths, errors stay within tolerance, and cost follows the visible scores."""

import time
import tracemalloc

import numpy as np
import pytest

import framework
from framework.kernels.cuda.attention.shared import hooks as cuda_hooks
from framework.testing import CPU, assert_close
from tests.support import assert_results_close, check, normal, qkv, reference, run

LONG = 2**20


def full(value, *shape):
    return np.broadcast_to(np.float32(value), shape)


@pytest.fixture
def one_thread(restore_threads):
    """So that no split of the keys shortens a sum."""
    framework.set_num_threads(1)


def assert_near(found, expected, tolerance=4e-5):
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), rtol=tolerance)


def two_kinds_of_key(length):
    """Equal scores under a query of (1, 0, ...). Values of 0.7 and 1.9 go with keys of -+0.3."""
    key, value = np.zeros((2, length, 4), np.float32)
    key[:, 0], key[0::2, 1], key[1::2, 1], value[0::2], value[1::2] = 0.2, -0.3, 0.3, 0.7, 1.9
    return key, value


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    ("backend", "rows"), [("flash", 1), ("flash", 16), ("math", 1), ("math", 3)]
)
def test_sums_over_a_million_keys(backend, rows):
    key, value = (x[None, :, None] for x in two_kinds_of_key(LONG))
    query, grad = np.tile(np.float32([1, 0, 0, 0]), (1, rows, 1, 1)), full(0.9, 1, rows, 1, 4)
    with framework.sdpa_kernel(backend):
        (out, lse), pullback = framework.vjp("attention", query, key, value, return_lse=True)
    assert_near(out, 1.3, 2e-5)
    assert_near(lse, 0.1 + np.log(LONG), 1e-6)
    grads = pullback(grad)
    assert_near(grads["query"][..., 1], 0.5 * 4 * 0.9 * 0.6 * 0.3)
    assert_near(grads["value"], 0.9 * rows / LONG)


@pytest.mark.parametrize(("backend", "threads"), [("flash", 1), ("flash", 2), ("math", 1)])
def test_sums_over_a_million_queries(restore_threads, backend, threads):
    framework.set_num_threads(threads)
    keys, rows = (128, LONG // 2) if threads > 1 else (2, LONG)
    key, value = (x[None, :, None] for x in two_kinds_of_key(keys))
    query = np.broadcast_to(np.float32([1, 0, 0, 0]), (1, rows, 1, 4))
    with framework.sdpa_kernel(backend):
        _, pullback = framework.vjp("attention", query, key, value, mask=full(0.1, keys).copy())
    grads = pullback(full(0.9, 1, rows, 1, 4))
    score_grad = np.resize([-1, 1], keys) * 4 * 0.9 * 0.6 * rows / keys
    assert_near(grads["value"], 0.9 * rows / keys)
    assert_near(grads["key"][0, :, 0, 0], 0.5 * score_grad)
    assert_near(grads["mask"], score_grad)


@pytest.mark.parametrize("is_wide", [True, False], ids=["keys", "queries"])
def test_sparse_sums_over_very_many_entries(target, is_wide):
    long = 2**15 if target.name == "emulator" else LONG
    rows, keys = (1, long) if is_wide else (long // 2, 2)
    key, value = (x[None, None] for x in two_kinds_of_key(keys))
    found = run(
        *(target, framework.sparse_attention, None, full(0.9, 1, 1, rows, 4)),
        query=np.tile(np.float32([1, 0, 0, 0]), (1, 1, rows, 1)),
        key=key,
        value=value,
        sparse_csr_offset=np.arange(rows + 1)[None, None] * keys,
        sparse_csr_columns=np.tile(np.arange(keys), (1, 1, rows)),
    )
    assert_near(found["out"], 1.3, 1e-5)
    assert_near(found["query"][..., 1], 0.5 * 4 * 0.9 * 0.6 * 0.3, 2e-5)
    assert_near(found["value"], 0.9 * rows / keys, 2e-5)


@pytest.mark.parametrize("backend", ["mem_efficient", "math"])
def test_a_fused_blocks_sums_over_a_million_tokens(target, backend):
    long = 2**11 + 1 if target.name == "emulator" else LONG + 1
    layer = {"linear1_weight": normal(4, 20), "linear2_weight": normal(20, 4), "training": False}
    layer |= {"linear1_bias": normal(20), "linear2_bias": normal(4), "ln2_scale": normal(4, seed=1)}
    x, grad = normal(1, 1, 4), normal(1, 1, 4, seed=9)
    once = reference(framework.fused_feedforward, grad, x=x, **layer)
    x, grad = (np.tile(each, (1, long, 1)) for each in (x, grad))
    found = run(target, framework.fused_feedforward, backend, grad, x=x, **layer)
    for name in once.keys() & layer.keys():
        assert_close(found[name] / long, once[name], 4e-5, name)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("rows", [2, 70])
def test_carried_sums_follow_a_rising_maximum(rows):
    rise = np.arange(9000, dtype=np.float32) // 1500 * 6
    check(CPU, framework.attention, **qkv(1, rows, 9000, 2, 1, 16), mask=rise, sinks=normal(2))


def test_sparse_carried_sums_follow_a_rising_maximum(target):
    inputs = {name: x.swapaxes(1, 2) for name, x in qkv(1, 2, 9000, 2, 1, 16).items()}
    inputs["key"] *= 1 + np.arange(9000)[:, None] // 1500 / 2
    offsets, columns = np.array([[[0, 9000, 18000]]]), np.tile(np.arange(9000), (1, 1, 2))
    pattern = {"sparse_csr_offset": offsets, "sparse_csr_columns": columns}
    check(target, framework.sparse_attention, **inputs, **pattern)


@pytest.mark.parametrize("kind", ["queries", "keys", "distances"])
def test_a_small_mask_under_a_window_takes_linear_memory(kind):
    n = 2**17
    x, line = normal(2, n, 2, 2), np.arange(2 * n) % 5 != 0
    mask = {
        "queries": line[:n, None],
        "keys": line.reshape(2, 1, n),
        "distances": np.lib.stride_tricks.sliding_window_view(line, n)[:n][::-1],
    }[kind]
    part = np.broadcast_to(mask, (2, n, n))[:, -300:, -300:]
    tail = dict.fromkeys(("query", "key", "value"), x[:, -300:])
    expected = reference(framework.attention, **tail, mask=part, window=(70, 0))["out"]
    run(CPU, framework.attention, **tail, mask=part, window=(70, 0))  # compiles
    framework.attention(x, x, x, window=(70, 0))  # grows the threads' own scratch memory
    tracemalloc.start()
    out = framework.attention(x, x, x, mask=mask, window=(70, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * out.nbytes
    assert_results_close({"out": out[:, -200:]}, {"out": expected[:, -200:]})


def documents(lengths):
    """FlashMask's rows that hide each key from the other documents."""
    ends = np.cumsum(lengths)
    return np.repeat(np.stack([ends, ends - lengths], axis=1), lengths, axis=0)[None, None]


def test_flashmask_time_grows_with_the_documents():
    def seconds(count):
        x, rows, best = normal(1, 128 * count, 1, 8), documents(np.full(count, 128)), np.inf
        for _ in range(3):
            start = time.process_time()
            out, pullback = framework.vjp("flashmask_attention", x, x, x, rows)
            pullback(out)
            best = min(best, time.process_time() - start)
        return best

    assert seconds(2000) < 30 * seconds(200)


def test_long_hidden_stretches_are_passed_over_exactly(target, monkeypatch):
    """Long on one side and then on the other, with islands of visible scores far apart."""
    monkeypatch.setattr(cuda_hooks, "_MOST_SCORES_WITHOUT_SUMMARIES", 0)
    long, size, dtype = (300_000, 16, np.float32) if target is CPU else (40_000, 64, np.float16)
    few = np.array([5, 6, long // 3, long // 2 + 31, long - 1])
    rows = np.zeros((1, 1, long, 2), np.int32)
    rows[0, 0, few, 0] = [70, 9, 70, 33, 70]
    inputs = qkv(1, 70, long, 2, 1, size, dtype)
    grad = normal(1, 70, 2, size, dtype=dtype, seed=9)
    found = run(
        target, framework.flashmask_attention, None, grad, **inputs, startend_row_indices=rows
    )
    short = {name: x if name == "query" else x[:, few] for name, x in inputs.items()}
    expected = reference(
        framework.flashmask_attention, grad, **short, startend_row_indices=rows[:, :, few]
    )
    assert_results_close(found | {name: found[name][:, few] for name in ("key", "value")}, expected)

    rows = np.tile([3, few[3], few[3] + 2, long], (1, 1, 5, 1))
    inputs = qkv(1, long, 5, 2, 1, size, dtype)
    check(target, framework.flashmask_attention, **inputs, startend_row_indices=rows)

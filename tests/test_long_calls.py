"""At great lengths, errors stay within tolerance, and cost follows the visible scores."""

import time
import tracemalloc

import numpy as np
import pytest

import framework
from framework.kernels.cuda import hooks as cuda_hooks
from framework.testing import CPU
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


@pytest.mark.parametrize(("rows", "keys"), [(1, LONG), (LONG // 2, 2)])
def test_sparse_sums_over_a_million_entries(rows, keys):
    key, value = (x[None, None] for x in two_kinds_of_key(keys))
    query = np.tile(np.float32([1, 0, 0, 0]), (1, 1, rows, 1))
    pattern = np.arange(rows + 1)[None, None] * keys, np.tile(np.arange(keys), (1, 1, rows))
    out, pullback = framework.vjp("sparse_attention", query, key, value, *pattern)
    grads = pullback(full(0.9, *out.shape))
    assert_near(out, 1.3, 2e-5)
    assert_near(grads["query"][..., 1], 0.5 * 4 * 0.9 * 0.6 * 0.3)
    assert_near(grads["value"], 0.9 * rows / keys)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("rows", [2, 70])
def test_carried_sums_follow_a_rising_maximum(rows):
    inputs, rise = qkv(1, rows, 9000, 2, 1, 16), np.arange(9000, dtype=np.float32) // 1500 * 6
    check(CPU, framework.attention, **inputs, mask=rise, sinks=normal(2))
    columns = np.tile(np.arange(9000), (1, 1, rows))
    inputs["key"] *= 1 + rise[:, None, None] / 12
    check(
        CPU,
        framework.sparse_attention,
        **{name: x.swapaxes(1, 2) for name, x in inputs.items()},
        sparse_csr_offset=np.arange(rows + 1)[None, None] * 9000,
        sparse_csr_columns=columns,
    )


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
    """Each half of the call is long on one side, with islands of visible scores far apart."""
    monkeypatch.setattr(cuda_hooks, "_MOST_SCORES_WITHOUT_SUMMARIES", 0)
    long = 300_000 if target is CPU else 20_000
    few = np.array([5, 6, long // 3, long // 2 + 31, long - 1])
    rows = np.zeros((1, 1, long, 2), np.int32)
    rows[0, 0, few, 0] = [70, 9, 70, 33, 70]
    inputs = qkv(1, 70, long, 2, 1, 16)
    grad = normal(1, 70, 2, 16, seed=9)
    found = run(
        target, framework.flashmask_attention, None, grad, **inputs, startend_row_indices=rows
    )
    short = {name: x if name == "query" else x[:, few] for name, x in inputs.items()}
    expected = reference(
        framework.flashmask_attention, grad, **short, startend_row_indices=rows[:, :, few]
    )
    assert_results_close(found | {name: found[name][:, few] for name in ("key", "value")}, expected)

    for first in few[2:4]:
        rows = np.tile([3, first, first + 2, long], (1, 1, 5, 1))
        inputs = qkv(1, long, 5, 2, 1, 16)
        check(target, framework.flashmask_attention, **inputs, startend_row_indices=rows)

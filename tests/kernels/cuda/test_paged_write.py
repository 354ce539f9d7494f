import ml_dtypes
import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT8
from framework.kernels.cuda.rowwise import paged
from framework.kernels.lowering.cache import CacheWrite, Store
from framework.runtime.adapter import run_on_arrays
from tests.emulator import no_host_sync

TABLE = np.array([[4, 1, 6], [0, 5, 2]], np.int16)


def written(cuda, dtype, size, table, kv_lens, new_lens):
    """The (page, slot) that each (sequence, token) went to."""
    labels = np.arange(1, 9).reshape(2, 4, 1, 1)
    fresh = [np.broadcast_to(labels, (2, 4, 2, n)).astype(dtype) for n in (size, 8)]
    caches = [cuda.to_device(np.zeros((7, 3, 2, n), dtype)) for n in (size, 8)]
    lengths = [None if x is None else cuda.to_device(np.array(x)) for x in (kv_lens, new_lens)]
    with no_host_sync():
        stores = map(Store, caches, map(cuda.to_device, fresh))
        run_on_arrays(paged.write, CacheWrite(*stores, table, *lengths))
    keys, values = map(cuda.to_host, caches)
    found = keys[:, :, :1, :1]
    assert (keys == found).all()
    assert (values == found).all()
    slots = np.argwhere(found[:, :, 0, 0]).tolist()
    return {divmod(int(found[page, slot, 0, 0]) - 1, 4): (page, slot) for page, slot in slots}


@pytest.mark.parametrize(("dtype", "size"), [("f2", 8), ("f2", 5), ("f4", 3), ("f8", 1)])
def test_tokens_go_to_the_end_of_their_sequence(cuda, dtype, size):
    assert written(cuda, dtype, size, TABLE, [7, 2], None) == {
        (0, 0): (1, 0),
        (0, 1): (1, 1),
        (0, 2): (1, 2),
        (0, 3): (6, 0),
        (1, 2): (0, 0),
        (1, 3): (0, 1),
    }
    assert written(cuda, dtype, size, TABLE, [7, 9], [0, 1]) == {(1, 3): (2, 2)}


@pytest.mark.parametrize(
    ("page", "length", "fresh"),
    [(7, 3, 1), (-1, 3, 1), (0, 10, 4), (0, -1, 1), (0, 3, 5), (0, 3, -1)],
)
def test_a_bad_page_or_length_touches_nothing(cuda, page, length, fresh):
    table = cuda.to_device(np.array([[4, 1, 6], [page, 5, 2]]))
    assert written(cuda, "f4", 4, table, [1, length], [1, fresh]) == {(0, 3): (4, 0)}


def hard_rows(dtype, size):
    """Ties, their neighbours, subnormals and what overflows, then rows that are not finite or 0."""
    rng, largest = np.random.default_rng(size), ml_dtypes.finfo(dtype).max
    ties = rng.integers(-(2**12), 2**12, (2, 20, 2, size)) >> rng.integers(0, 11, (2, 20, 2, size))
    nudges = 1 + rng.choice([0, 0, -1, 1], ties.shape) * float(ml_dtypes.finfo(dtype).eps)
    rows = ties * nudges * 2.0 ** rng.choice([-140, -30, -12, -4, -1, 0, 5], (2, 20, 2, 1))
    rows[:, :5, 0, 0] = np.nan, np.inf, -np.inf, largest, -largest
    rows[:, 5] = 0
    with np.errstate(over="ignore"):
        return rows.astype(dtype)


@pytest.mark.parametrize("scales", ["none", "given", "filled"])
@pytest.mark.parametrize(
    ("dtype", "stored", "size"),
    [
        (FLOAT16, (INT8, FLOAT8), 132),
        (FLOAT32, (FLOAT8, FLOAT16), 67),
        (FLOAT64, (BFLOAT16, FLOAT8), 64),
        (BFLOAT16, (FLOAT16, BFLOAT16), 8),
    ],
    ids=str,
)
def test_rows_are_converted_to_the_bits_that_math_gives(cuda, dtype, stored, size, scales):
    options = {"cu_seqlens_q": np.array([0, 9, 9, 19]), "kv_lens": np.array([9, 2, 12])}
    options["block_table"] = np.arange(12).reshape(3, 4)
    for name, kind in zip(("k_scale", "v_scale"), stored, strict=True):
        if scales == "filled":
            options[name] = np.full((12, 3, 2), -1, FLOAT32)
        elif scales == "given" or kind == INT8:
            options[name] = np.array([0.3, 2], FLOAT32)
    arrays = [*(np.ones((12, 3, 2, size), kind) for kind in stored), *hard_rows(dtype, size)]
    there = [*map(cuda.to_device, arrays)], {k: cuda.to_device(x) for k, x in options.items()}
    with no_host_sync():
        framework.write_kv_cache(*there[0], **there[1])
    with framework.sdpa_kernel("math"):
        framework.write_kv_cache(*arrays, **options)
    pairs = zip([*there[0], *there[1].values()], [*arrays, *options.values()], strict=True)
    for array, wanted in pairs:
        found, bits = cuda.to_host(array), f"u{wanted.itemsize}"
        is_same = found.view(bits) == wanted.view(bits)
        assert (is_same | (np.isnan(found) & np.isnan(wanted))).all()


@pytest.mark.parametrize("bound", [-3, 99, 2**62])
def test_a_bad_bound_leaves_out_only_the_sequences_that_it_bounds(cuda, bound):
    cache, rows = cuda.to_device(np.zeros((4, 2, 1, 4), "f4")), np.arange(1, 9, dtype="f4")
    rows = cuda.to_device(np.broadcast_to(rows[:, None, None], (8, 1, 4)).copy())
    indices = np.arange(4)[:, None], np.full(4, 2), np.array([0, 2, bound, 6, 8])
    table, lengths, bounds = map(cuda.to_device, indices)
    framework.write_kv_cache(cache, cache, rows, rows, table, lengths, cu_seqlens_q=bounds)
    assert cuda.to_host(cache)[..., 0, 0].ravel().tolist() == [1, 2, 0, 0, 0, 0, 7, 8]

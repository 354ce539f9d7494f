"""Paged caches as servers use them: shifted in place, and with old pages freed."""

import numpy as np
import pytest

import framework
from framework.testing import CPU
from tests.support import assert_results_close, normal, qkv, reference, run


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_source_that_overlaps_the_cache_is_read_as_it_was(target, step):
    """The calls share their layouts, so that those with an overlap meet a kept program."""
    n = 300
    for source, end in [(2, n), (2, n), (2, n), (0, n), (1, n), (0, n - 4), (1, n - 4)] * 2:
        for rows in (slice(4, None), slice(None, -4)):
            before = normal(4, 1, n, 2, 16 * step)
            pools = target.to_device(before)[..., ::step]
            key, value = pools[source][:, rows], pools[source ^ 1][:, rows]
            table, lengths = (target.to_device(np.array(x)) for x in ([[0]], [end]))
            framework.write_kv_cache(pools[0], pools[1], key, value, table, lengths)
            expected = before[..., ::step].copy()
            expected[:2, :, end - n + 4 : end] = expected[[source, source ^ 1], :, rows]
            np.testing.assert_array_equal(target.to_host(pools), expected)


@pytest.mark.parametrize("backend", ["mem_efficient", "math"])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("freed", [-1, 2**30, 0], ids=["negative", "huge", "reused"])
def test_pages_behind_the_window_are_neither_checked_nor_read(target, backend, queries, freed):
    inputs, lengths, left = qkv(2, queries, 208, 2, 1, 16), np.array([203, 150]), 37
    options = {"window": (left, 0), "kv_lens": lengths}
    expected = reference(framework.attention, **inputs, **options)
    for name in ("key", "value"):
        inputs[name][np.arange(208) >= lengths[:, None]] = np.nan
        spoiled = np.full((1, 8, 1, 16), np.nan, np.float32)
        inputs[name] = np.concatenate([spoiled, inputs[name].reshape(52, 8, 1, 16)])
    table, first_live = 1 + np.arange(52).reshape(2, 26), (lengths - queries - left) // 8
    table[np.arange(26) < first_live[:, None]] = freed
    inputs |= options | {"block_table": table}
    for offset in (None, lengths - queries):
        found = run(target, framework.attention, backend, **inputs, q_offset=offset)
        assert_results_close(found, expected)

    table[1, first_live[1]] = -1
    if target is CPU:
        with pytest.raises(ValueError, match="page number"):
            run(target, framework.attention, backend, **inputs)
    else:
        out = run(target, framework.attention, backend, **inputs)["out"]
        assert np.isnan(out[1, 0]).all() and np.isfinite(out[0]).all()


@pytest.mark.parametrize("backend", ["mem_efficient", "math"])
@pytest.mark.parametrize("pages", [0, 3])
def test_a_table_with_no_pages_gives_zeros(target, backend, pages):
    pool, table = normal(pages, 4, 2, 16), np.zeros((2, 0), np.int32)
    inputs = {"query": normal(2, 5, 2, 16), "key": pool, "value": pool, "block_table": table}
    out = run(target, framework.attention, backend, **inputs, kv_lens=np.zeros(2, int))["out"]
    np.testing.assert_array_equal(out, np.zeros((2, 5, 2, 16)))

"""A sequence's forward result depends neither on its neighbours nor on the thread count."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.base.dtypes import BFLOAT16, FLOAT32
from framework.testing import TOLERANCE, assert_close
from tests.support import normal, qkv, reference

pytestmark = pytest.mark.usefixtures("restore_threads")
THREADS = st.sampled_from([1, 2, 3, 16, 64])


def attend(threads, **arguments):
    framework.set_num_threads(threads)
    return framework.attention(**arguments, return_lse=True)


def assert_same_bits(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert x.shape == y.shape
        assert x.tobytes() == y.tobytes()


def paged(caches, lengths, page_size, shared):
    """Pools and a table. The first `shared` positions of every sequence are the first one's."""
    batch, keys = caches[0].shape[:2]
    pages = -(-keys // page_size)
    table = np.random.default_rng(keys).permutation(batch * pages).reshape(batch, pages)
    table[:, : shared // page_size] = table[0, : shared // page_size]
    pools = [np.full((batch * pages * page_size, *x.shape[2:]), np.nan, x.dtype) for x in caches]
    for sequence, length in enumerate(lengths):
        places = np.arange(length)
        rows = table[sequence, places // page_size] * page_size + places % page_size
        for pool, cache in zip(pools, caches, strict=True):
            pool[rows] = cache[sequence, :length]
    key, value = (pool.reshape(-1, page_size, *pool.shape[1:]) for pool in pools)
    return {"key": key, "value": value, "block_table": table, "kv_lens": lengths}


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@settings(max_examples=25)
@given(data=st.data())
def test_a_mixed_batch_gives_each_sequence_the_bits_it_has_alone(dtype, data):
    draw = data.draw
    key_heads, group = draw(st.integers(1, 5)), draw(st.sampled_from([1, 2, 3, 4, 5, 7, 12, 16]))
    queries = draw(
        st.lists(st.sampled_from([0, 1, 1, 1, 2, 4, 9, 30, 70]), min_size=1, max_size=10)
    )
    lengths = [count + draw(st.integers(0, 2600)) for count in queries]
    size, shared = draw(st.sampled_from([16, 40])), draw(st.sampled_from([0, 640]))
    options = {"causal": True, "window": draw(st.sampled_from([None, (700, 0)]))}
    if draw(st.booleans()):
        options["sinks"] = normal(key_heads * group)
    query = normal(sum(queries), key_heads * group, size, dtype=dtype) * dtype.type(3)
    caches = [
        normal(len(queries), max(lengths) + 1, key_heads, size, dtype=dtype, seed=n) for n in (1, 2)
    ]
    for cache in caches:
        cache[:, :shared] = cache[0, :shared]
    bounds, stored = (
        np.cumsum([0, *queries]),
        paged(caches, lengths, draw(st.sampled_from([1, 16, 80])), shared),
    )

    out, lse = attend(draw(THREADS), query=query, cu_seqlens_q=bounds, **stored, **options)
    for sequence, length in enumerate(lengths):
        rows = slice(*bounds[sequence : sequence + 2])
        key, value = (cache[sequence, None, :length] for cache in caches)
        alone = {"query": query[None, rows], "key": key, "value": value, **options}
        assert_same_bits((out[None, rows], lse[None, :, rows]), attend(draw(THREADS), **alone))
        assert_close(
            out[None, rows], reference(framework.attention, **alone)["out"], TOLERANCE[dtype]
        )


@pytest.mark.parametrize("queries", [1, 3, 100])
@pytest.mark.parametrize("heads_in_mask", [1, 4])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -2000.0])
def test_masks_change_no_bit_with_the_threads(queries, heads_in_mask, hidden):
    arguments, rng = qkv(2, queries, 3000, 4, 2, 16), np.random.default_rng(queries)
    runs = rng.random((2, heads_in_mask, queries, 10)) < 0.6
    runs[0, 0, 0] = True  # a row with nothing else
    arguments["mask"] = np.where(runs.repeat(300, axis=3), hidden, 0).astype(np.float32)
    expected = attend(1, **arguments)
    for threads in (2, 5, 64):
        assert_same_bits(attend(threads, **arguments), expected)
    seen = ~runs.all(axis=3, keepdims=True).swapaxes(1, 2)  # elsewhere float32 rounds the scores
    wanted = reference(framework.attention, **arguments)["out"]
    assert_close(expected[0] * seen, wanted * seen, TOLERANCE[FLOAT32])


@pytest.mark.parametrize("queries", [1, 40])
def test_the_width_of_a_padded_batch_changes_no_bit(queries):
    arguments = qkv(1, queries, 5000, 6, 2, 16)
    alone = arguments | {name: arguments[name][:, :1100] for name in ("key", "value")}
    padded = attend(2, **arguments, mask=np.arange(5000) < 1100)
    assert_same_bits(padded, attend(2, **alone))


def test_a_neighbour_s_drafts_change_no_bit_under_a_tree_mask():
    query, key = normal(5, 4, 16), normal(2, 300, 2, 16)
    given = {"query": query, "key": key, "value": key, "mask": normal(2, 1, 4, 300) > -1}
    decoding, drafting = (attend(2, **given, cu_seqlens_q=[0, 1, end])[0] for end in (2, 5))
    assert_same_bits(decoding[:1], drafting[:1])

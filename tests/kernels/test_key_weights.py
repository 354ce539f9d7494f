"""Each key's summed weight is what attention gives for values that name their key."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.base.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8
from framework.testing import CPU, TOLERANCE, assert_close
from tests.support import normal, qkv, reference, run


def inputs(*sizes, **more):
    arguments = qkv(*sizes) | more
    del arguments["value"]
    return arguments


def by_attention(query, key, **options):
    """For padded keys. With one-hot values, the output is the weights."""
    batch, keys, key_heads, _ = key.shape
    value = np.broadcast_to(np.eye(keys)[:, None], (batch, keys, key_heads, keys))
    return reference(framework.attention, query=query, key=key, value=value, **options)["out"].sum(
        1
    )


def lse_of(query, key, **options):
    with framework.sdpa_kernel("math"):
        return framework.attention(query, key, key, v_scale=1.0, return_lse=True, **options)[1]


def summed(target, **arguments):
    return run(target, framework.key_weights, **arguments)["out"]


@st.composite
def calls(draw):
    batch, queries, keys = (draw(st.integers(1, most)) for most in (2, 80, 200))
    queries = draw(st.sampled_from([1, 3, queries]))
    key_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 7, 12]))
    arguments = inputs(batch, queries, keys, key_heads * group, key_heads, 16)
    side, rng = st.none() | st.integers(0, 90), np.random.default_rng(keys)
    options = {
        "causal": st.just(True),
        "window": st.tuples(side, side),
        "q_offset": st.integers(-5, keys),
        "kv_lens": st.just(rng.integers(0, keys + 1, batch)),
        "sinks": st.just(normal(key_heads * group)),
        "scale": st.just(-0.7),
        "mask": st.sampled_from([(batch, 1, 1, keys), (key_heads * group, queries, keys)]).map(
            lambda shape: rng.random(shape) < 0.7
        ),
    }
    return arguments | draw(st.fixed_dictionaries({}, optional=options))


@settings(max_examples=30)
@given(arguments=calls(), has_lse=st.booleans())
def test_any_call(target, arguments, has_lse):
    found = summed(target, **arguments, lse=lse_of(**arguments) if has_lse else None)
    wanted = by_attention(**arguments)
    assert_close(found, wanted, TOLERANCE[FLOAT32])
    assert not found[wanted == 0].any()


@pytest.mark.parametrize(("queries", "group"), [(1, 1), (2, 2), (5, 3), (9, 12), (70, 2)])
def test_half_types_sum_in_float32(target, queries, group):
    arguments = inputs(2, queries, 150, 2 * group, 2, 64, FLOAT16, causal=True)
    found = summed(target, **arguments)
    assert found.dtype == FLOAT32
    assert_close(found, by_attention(**arguments), TOLERANCE[FLOAT16])


def test_a_mixed_batch_over_int8_pages(target):
    counts, lengths = [1, 40, 0, 2], np.array([90, 70, 9, 33])
    table = np.random.default_rng(0).permutation(24).reshape(4, 6)
    keys = np.clip(30 * normal(4, 96, 2, 32), -127, 127).astype(INT8)
    scales = np.exp(normal(4, 96, 2) / 4) / 30
    scales[np.arange(96) >= lengths[:, None]] = np.nan
    pool, pool_scales = (
        x.reshape(24, 16, *x.shape[2:])[np.argsort(table, None)] for x in (keys, scales)
    )
    bounds, query = np.cumsum([0, *counts]), normal(43, 4, 32)
    rows = {"block_table": table, "kv_lens": lengths, "cu_seqlens_q": bounds}
    found = summed(target, query=query, key=pool, k_scale=pool_scales, causal=True, **rows)
    wide = keys.astype(FLOAT64) * scales[..., None]
    for b, own in enumerate(np.split(query, bounds[1:-1])):
        wanted = by_attention(own[None], wide[b : b + 1], kv_lens=lengths[b : b + 1], causal=True)
        assert_close(found[b], wanted[0], TOLERANCE[FLOAT32])


def test_a_row_of_the_least_float_still_sums_to_one(target):
    mask = np.zeros((4, 70), FLOAT32)
    mask[1] = mask[:, 64:] = np.finfo(FLOAT32).min
    found = summed(target, **inputs(1, 4, 70, 2, 1, 16), mask=mask)
    np.testing.assert_allclose(found.sum(-1), 4, rtol=1e-5)
    np.testing.assert_allclose(found[..., 64:], 1 / 70, rtol=1e-5)


def test_a_nan_query_spoils_only_the_keys_that_it_sees(target):
    arguments = inputs(1, 70, 70, 2, 1, 16, causal=True)
    arguments["query"][0, 20, 1, 3] = np.nan
    spoiled = np.zeros((1, 2, 70), bool)
    spoiled[0, 1, :21] = True
    assert np.array_equal(np.isnan(summed(target, **arguments)), spoiled)


def test_padded_keys_may_hold_nan(target):
    arguments = inputs(1, 5, 70, 2, 1, 16, mask=np.arange(70) % 3 > 0)
    wanted = by_attention(**arguments)
    arguments["key"][:, ::3] = np.nan
    assert_close(summed(target, **arguments), wanted, TOLERANCE[FLOAT32])


@pytest.mark.parametrize("mask", [None, np.array([True, False, True])], ids=["dense", "padded"])
def test_a_long_sum_of_equal_weights_keeps_its_digits(target, mask):
    query, key = np.zeros((1, 20_000, 1, 4), FLOAT32), normal(1, 3, 1, 4)
    lse = np.full((1, 1, 20_000), np.log(3), FLOAT32)
    found = summed(target, query=query, key=key, lse=lse, mask=mask)
    np.testing.assert_allclose(found[..., ::2], 20_000 / 3, rtol=2e-6)


def test_faint_blocks_are_skipped_only_where_they_weigh_nothing(target):
    mask = np.where(np.arange(200) < 64, 0, -2000).astype(FLOAT32)
    arguments = inputs(1, 40, 200, 2, 1, 16, mask=mask)
    arguments["query"][..., 0], arguments["key"][:, 150, :, 0] = 4, 2010
    found = summed(target, **arguments)
    assert_close(found, by_attention(**arguments), 1e-3)  # scores near 2000 have few digits
    assert found[..., 150].min() > 30


@pytest.mark.parametrize("queries", [1, 100])
def test_bits_depend_on_neither_the_threads_nor_the_batch(restore_threads, queries):
    arguments = inputs(3, queries, 2500, 6, 2, 16, causal=True)
    framework.set_num_threads(1)
    whole = summed(CPU, **arguments)
    assert_close(whole, reference(framework.key_weights, **arguments)["out"], TOLERANCE[FLOAT32])
    framework.set_num_threads(5)
    assert np.array_equal(summed(CPU, **arguments), whole)
    alone = {name: arguments[name][1:2] for name in ("query", "key")}
    assert np.array_equal(summed(CPU, **arguments | alone), whole[1:2])


def test_memory_is_linear_in_the_lengths():
    def scratch(length):
        rows = np.broadcast_to(np.float32(0), (1, length, 2, 16))
        return framework.explain(framework.key_weights, rows, rows).program.scratch_bytes

    assert scratch(2**16) <= 16 * scratch(2**12) <= 2**22


def test_paddle_reads_only_the_rows_of_a_rounded_lse(target):
    arguments = inputs(2, 37, 70, 4, 2, 16)
    lse = np.full((2, 4, 128), np.nan, FLOAT32)
    lse[..., :37] = lse_of(**arguments)
    found = run(target, framework.calc_reduced_attention_scores, **arguments, softmax_lse=lse)
    assert_close(found["out"], by_attention(**arguments)[:, :, None], TOLERANCE[FLOAT32])

"""Narrow caches, and packed batches that mix prefill with decoding."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.base.devices import device_of
from framework.base.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT8
from framework.kernels.cuda.host import switches
from framework.kernels.lowering.problem import Rows
from tests import support
from tests.kernels.cuda.harness import both_backends, check, make, normal, page, run


def narrowed(problem, dtypes, gains=(1, 1)):
    """Each row gets a scale of its own. Rows of NaN keep it in their scale, and in float8."""
    for name, dtype, gain in zip(("key", "value"), dtypes, gains, strict=True):
        wide = getattr(problem, name).astype(FLOAT32)
        scale = np.abs(wide).max(axis=-1) / 127
        stored = wide / scale[..., None]
        stored = np.rint(np.nan_to_num(stored)) if dtype == INT8 else stored
        setattr(problem, name, stored.astype(dtype))
        setattr(problem, f"{name}_scale", (scale * gain).astype(FLOAT32))
    return problem


def decode(dtype, sizes=(32, 32), heads=(4, 2)):
    problem = make(dtype, 3, 2, 150, heads, sizes, right=0, offset=None)
    return page(problem, [150, 0, 77], 7)


def packed(dtype, queries, keys, heads=(4, 2), sizes=(16, 16), paged=True):
    problem = make(dtype, len(keys), 1, max(keys), heads, sizes, right=0, offset=None)
    problem.query = normal((1, sum(queries) + 2, heads[0], sizes[0]), dtype)
    problem.queries = Rows(np.array(queries), max(queries), np.cumsum(queries) - queries)
    problem.keys = Rows(np.array(keys), max(keys))
    return page(problem, keys, 16) if paged else problem


@both_backends
@pytest.mark.parametrize("sizes", [(32, 32), (16, 32), (20, 9)], ids=str)
def test_eight_bit_pages_with_nan_in_unused_slots(cuda, xp, backend, dtype, sizes):
    check(cuda, xp, backend, narrowed(decode(dtype, sizes), (INT8, FLOAT8)), None)


@pytest.mark.parametrize(
    ("backend", "dtype", "stored", "size"),
    [
        ("flash", BFLOAT16, (FLOAT8, INT8), 96),
        ("flash", FLOAT16, (BFLOAT16, INT8), 32),
        ("tiled", FLOAT64, (FLOAT8, FLOAT16), 32),
        ("tiled", FLOAT32, (BFLOAT16, INT8), 144),
    ],
    ids=str,
)
def test_prefill_over_other_storage(cuda, xp, backend, dtype, stored, size):
    problem = make(dtype, 1, 40, 100, (2, 1), (size, size), right=0, offset=None)
    problem = narrowed(problem, stored)
    if stored[0] == BFLOAT16:  # past what float16 holds
        problem.key, problem.key_scale = (
            problem.key * BFLOAT16.type(2**40),
            problem.key_scale / 2**40,
        )
    check(cuda, xp, backend, problem, None)


@both_backends
def test_every_stored_value_is_read_exactly(cuda, xp, backend, dtype):
    problem = narrowed(decode(dtype), (INT8, FLOAT8))
    problem.keys = Rows(np.array([1, 1, 1]), problem.keys.longest)
    problem.block_table[:, 0], problem.query = [0, 1, 2], problem.query[:, :1]
    problem.key_scale[...] = problem.value_scale[...] = 1
    for codes in np.resize(np.arange(256, dtype=np.uint8), (2, 3, 2, 32)):
        problem.value[:3, 0] = codes.view(FLOAT8)
        out = run(cuda, xp, backend, problem, None)["out"][:, 0, ::2]
        np.testing.assert_allclose(out, codes.view(FLOAT8).astype(FLOAT32), rtol=1e-6, atol=0)


def test_math_reads_float8_without_cupy_converting_it(cuda):
    value = np.arange(256, dtype=np.uint8).view(FLOAT8).reshape(1, 1, 1, 256)
    arguments = support.qkv(1, 1, 1, 1, 1, 8) | {"value": value}
    out = support.run(cuda, framework.attention, "math", **arguments)["out"]
    np.testing.assert_array_equal(out, value.astype(FLOAT32))


@both_backends
@pytest.mark.parametrize("gain", [1e-25, -1e25])
def test_key_scales_of_any_magnitude(cuda, xp, backend, dtype, gain):
    problem = narrowed(decode(dtype), (INT8, FLOAT8), (gain, 1))
    problem.scale /= abs(gain)
    check(cuda, xp, backend, problem, None)


@pytest.mark.parametrize("power", [-10, 10])
def test_value_scales_that_float16_cannot_hold(cuda, xp, power):
    problem = narrowed(decode(FLOAT16), (INT8, FLOAT8), (1, 2.0**power))
    check(cuda, xp, "flash", problem, None)


def test_a_huge_value_with_a_tiny_weight_counts_and_a_hidden_one_does_not(cuda, xp):
    problem = make(FLOAT16, 1, 2, 20, (4, 2), (32, 32), right=0, offset=None)
    problem.query[...], problem.key[:, 0] = 1, -4
    problem = narrowed(problem, (INT8, FLOAT8))
    problem.value_scale[:, 0] *= 1e11
    problem.keys, problem.block_table = Rows(np.array([20]), 20), np.zeros((1, 1), np.int32)
    found = check(cuda, xp, "flash", problem, None)["out"]
    problem.value_scale[:, -1] = 1e30
    assert np.array_equal(run(cuda, xp, "flash", problem, None)["out"][:, 0], found[:, 0])


@pytest.mark.parametrize("stored", [BFLOAT16, FLOAT8], ids=str)
def test_a_latent_cache(cuda, xp, launches, stored):
    problem = page(make(BFLOAT16, 2, 1, 70, (16, 1), (576, 8), offset=None), [70, 33], 16)
    pool = cuda.to_device(problem.key.astype(stored))
    problem.key = problem.key.astype(stored)
    problem.value = problem.key[..., :512]
    views = {id(problem.key): pool, id(problem.value): pool[..., :512]}
    check(
        cuda,
        xp,
        "tiled",
        problem,
        None,
        lambda x: views[id(x)] if id(x) in views else cuda.to_device(x),
    )
    assert launches == [("forward", 2 * 2)]


@both_backends
def test_short_sequences_get_low_tiles_and_split_keys(cuda, xp, launches, backend, dtype):
    problem = packed(dtype, [1, 1, 70, 0, 1, 9, 4], [300, 1, 90, 5, 0, 200, 3])
    check(cuda, xp, backend, problem, None)
    names = [name for name, _ in launches]
    assert names[:4] == ["forward", "merge_splits", "list_tiles", "forward"]


@both_backends
def test_blocks_follow_the_tokens_rather_than_the_longest(cuda, xp, launches, backend, dtype):
    problem = packed(dtype, [1] * 40 + [200], [3] * 40 + [20], (2, 1))
    problem.queries = problem.queries._replace(longest=242)
    check(cuda, xp, backend, problem, None)
    short, long = (blocks for name, blocks in launches if name == "forward")
    assert short == 41
    assert long <= 41 + 2 * 242 // 64


def test_long_sequences_run_on_hopper(cuda, xp, launches, monkeypatch):
    if device_of(xp.empty(1)).capability != 90:
        pytest.skip("not sm_90")
    monkeypatch.setenv(switches.HOPPER, "1")
    problem = packed(FLOAT16, [1, 100, 2, 30], [90, 100, 7, 40], (2, 1), (64, 64), paged=False)
    check(cuda, xp, "flash", problem, None)
    assert [name for name, _ in launches][-2:] == ["list_tiles", "hopper_forward"]


@both_backends
@pytest.mark.parametrize("side", ["queries", "keys"])
def test_a_bad_length_spoils_its_own_packed_rows(cuda, xp, backend, dtype, side):
    problem = packed(dtype, [1, 40, 30, 2], [9, 50, 30, 2])
    getattr(problem, side).lengths[1] = 2**33
    out = check(cuda, xp, backend, problem, None)["out"][0]
    assert np.isnan(out[1:41]).all()
    assert np.isfinite(np.delete(out, np.s_[1:41], 0)).all()


@both_backends
def test_overlapping_sequences_leave_no_row_at_zero(cuda, xp, backend, dtype):
    problem = packed(dtype, [70] + [0] * 15 + [10], [9] * 17)
    bounds = np.array([0, 70] * 8 + [70, 80])
    problem = dataclasses.replace(
        problem, right=None, queries=Rows(np.diff(bounds), 82, bounds[:-1])
    )
    assert (run(cuda, xp, backend, problem, None)["out"][0, :80] != 0).any(axis=-1).all()


def test_a_captured_step_follows_the_mix_of_its_batch(cuda, xp):
    rng = np.random.default_rng(0)
    pools = [np.zeros((12, 16, 2, 32), dtype) for dtype in (INT8, FLOAT8)]
    host = {name: np.full((12, 16, 2), np.nan, FLOAT32) for name in ("k_scale", "v_scale")}
    host |= {"block_table": rng.permutation(12).reshape(3, 4).astype(np.int32)}
    host |= {"kv_lens": np.zeros(3, np.int32), "cu_seqlens_q": np.zeros(4, np.int32)}
    rows = [x[0] for x in support.qkv(1, 30, 30, 4, 2, 32, FLOAT16).values()]

    def step(pools, rows, shared):
        framework.write_kv_cache(*pools, *rows[1:], **shared)
        return framework.attention(rows[0], *pools, causal=True, **shared)

    there = [[*map(cuda.to_device, arrays)] for arrays in (pools, rows)]
    shared = {name: cuda.to_device(x) for name, x in host.items()}
    step(*there, shared)
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        out = step(*there, shared)
        graph = stream.end_capture()
        for counts in ([20, 1, 9], [1, 25, 1], [1, 1, 0]):
            host["kv_lens"] += counts
            host["cu_seqlens_q"][1:] = np.cumsum(counts)
            for name in ("kv_lens", "cu_seqlens_q"):
                shared[name][...] = cuda.to_device(host[name])
            graph.launch(stream)
            with framework.sdpa_kernel("math"):
                wanted = step(pools, [x.astype(FLOAT32) for x in rows], host)
            support.assert_results_close({"out": cuda.to_host(out)}, {"out": wanted})


@st.composite
def mixed_batches(draw):
    counts = draw(st.lists(st.sampled_from([0, 1, 1, 2, 5, 17, 70]), min_size=2, max_size=5))
    lengths = [draw(st.sampled_from([0, count, count + 9, 300])) for count in counts]
    key_heads, group = draw(st.sampled_from([(1, 1), (2, 3), (1, 12), (1, 20)]))
    fields = {
        "left": st.integers(0, 100),
        "sinks": st.just(normal(key_heads * group, FLOAT32)),
        "offset": st.just(np.arange(len(counts)) * 7),
    }
    shapes = counts, [*lengths[:-1], lengths[-1] + 1], (key_heads * group, key_heads)
    return shapes, draw(st.fixed_dictionaries({}, optional=fields))


@both_backends
@settings(max_examples=12)
@given(batch=mixed_batches())
def test_any_mixed_batch(cuda, xp, backend, dtype, batch):
    shapes, fields = batch
    problem = narrowed(packed(dtype, *shapes, sizes=(32, 32)), (INT8, FLOAT8))
    check(cuda, xp, backend, dataclasses.replace(problem, **fields), None)


@both_backends
def test_gradients_of_a_ragged_batch(cuda, xp, launches, backend, dtype):
    check(cuda, xp, backend, packed(dtype, [1, 40, 0, 3], [70, 50, 4, 3], paged=False))
    assert "list_tiles" in dict(launches)

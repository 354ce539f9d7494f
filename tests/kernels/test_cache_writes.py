"""`write_kv_cache` with packed rows, narrow dtypes and scales."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.base.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT8
from framework.testing import CPU
from tests.support import normal

NARROW = [FLOAT16, BFLOAT16, INT8, FLOAT8]
BACKENDS = ["mem_efficient", "math"]
WRITTEN = ("key_cache", "value_cache", "k_scale", "v_scale")
ONE_PAGE = np.lib.stride_tricks.as_strided(np.zeros(64, INT8), (3, 4, 2, 8), (0, 16, 8, 1))


def written(target, backend, **arguments):
    """The caches and scales after the call."""
    given = {n: target.to_device(x) if type(x) is np.ndarray else x for n, x in arguments.items()}
    with framework.sdpa_kernel(backend):
        framework.write_kv_cache(**given)
    return {n: target.to_host(given[n]) for n in WRITTEN if type(arguments.get(n)) is np.ndarray}


def stored(target, backend, rows, dtype, scale):
    """`[tokens, head size]` rows as the cache holds them, and their scales."""
    cache, rows = np.zeros((1, len(rows), 1, rows.shape[1]), dtype), rows[None, :, None]
    scale = np.zeros(cache.shape[:3], FLOAT32) if scale == "rows" else scale
    pools = {"key_cache": cache, "value_cache": cache, "k_scale": scale, "v_scale": scale}
    indices = {"block_table": [[0]], "kv_lens": [cache.shape[1]]}
    found = written(target, backend, **pools, key=rows, value=rows, **indices)
    return found["key_cache"][0, :, 0].astype(FLOAT64), np.ravel(found.get("k_scale", np.nan))


def assert_same_values(found, expected):
    """To the bit, but for which NaN."""
    found, expected = found.astype(FLOAT64), expected.astype(FLOAT64)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("source", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_and_tie_goes_to_the_nearest_even(target, backend, source, dtype):
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(FLOAT64)
    is_usable = np.isfinite(values) & ((np.abs(values) > 1e-37) | (codes == 0))
    order = np.argsort(values[is_usable])
    values, is_even = values[is_usable][order], codes[is_usable][order] % 2 == 0
    pick = np.r_[0 : len(values) - 1 : 1 if dtype.itemsize == 1 else 37]
    low, high = values[pick], values[pick + 1]
    tie = (low / 2 + high / 2).astype(source)
    rows = np.stack([low, np.nextafter(tie, -np.inf), tie, np.nextafter(tie, np.inf), high], 1)
    expected = np.stack([low, low, np.where(is_even[pick], low, high), high, high], 1)
    found, _ = stored(target, backend, rows.astype(source), dtype, 1.0)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (INT8, [127, -128, 127, -128, 0]),
        (FLOAT8, [448, -448, np.nan, np.nan, np.nan]),
        (FLOAT16, [65504, -65504, np.inf, -np.inf, np.nan]),
        (BFLOAT16, [255 * 2.0**120, -255 * 2.0**120, np.inf, -np.inf, np.nan]),
    ],
    ids=str,
)
def test_finite_values_saturate_and_others_stay_visible(target, backend, dtype, expected):
    rows = np.array([[3e38, -3e38, np.inf, -np.inf, np.nan]], FLOAT32)
    np.testing.assert_array_equal(stored(target, backend, rows, dtype, 1e-3)[0], [expected])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "top", "error"), [(INT8, 127, 1 / 253), (FLOAT8, 448, 1 / 16), (FLOAT16, 1, 2**-11)]
)
def test_row_scales_follow_the_largest_magnitude(target, backend, dtype, top, error):
    rows = normal(7, 37) * np.array([1e-20, 1, 1e30, 0, 1, 1, 1], FLOAT32)[:, None]
    rows[4, 36], rows[5, 0], rows[6, 20] = np.nan, np.inf, -np.inf
    found, scales = stored(target, backend, rows, dtype, "rows")
    peaks = np.abs(rows[:4]).max(axis=1)
    np.testing.assert_array_equal(scales[:4], peaks / top)
    with np.errstate(invalid="ignore"):
        found *= scales[:, None]
    assert (np.abs(found[:4] - rows[:4]) <= error * peaks[:, None]).all()
    assert not np.isfinite(found[4:]).any()


@st.composite
def writes(draw, sources):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    batch, heads, page = (draw(st.integers(1, most)) for most in (4, 3, 5))
    source, counts = draw(st.sampled_from(sources)), rng.integers(0, 7, batch)
    lengths, pool = rng.integers(0, 4 * page + 1, batch), (4 * batch, page, heads)
    table = rng.permutation(4 * batch).reshape(batch, 4).astype(np.int32)
    table[np.arange(4) * page >= lengths[:, None]] = -1
    call = {"block_table": table, "kv_lens": lengths}
    if draw(st.booleans()):
        call["cu_seqlens_q"] = np.cumsum([draw(st.integers(0, 2)), *counts])
        rows = (call["cu_seqlens_q"][-1] + draw(st.integers(0, 2)),)
    else:
        call["new_lens"], rows = counts if draw(st.booleans()) else None, (batch, 6)
    for name in ("key", "value"):
        dtype, size = draw(st.sampled_from([source, *NARROW])), draw(st.integers(1, 40))
        call[name] = (rng.standard_normal((*rows, heads, size)) * 50).astype(source)
        call[name][rng.random(call[name].shape) < 0.003] = rng.choice([np.nan, np.inf])
        call[f"{name}_cache"] = np.ones((*pool, size), dtype, draw(st.sampled_from("CF")))
        shape = draw(st.sampled_from([(), (heads,), (pool[0], 1, 1), pool, None]))
        if shape is not None or dtype == INT8:
            call[f"{name[0]}_scale"] = rng.uniform(0.2, 2, shape or ()).astype(FLOAT32)
    return call


def token_by_token(call):
    """The same write as one padded call for each row."""
    call, bounds, counts = dict(call), call.get("cu_seqlens_q"), call.get("new_lens")
    state = {name: call[name].copy() for name in WRITTEN if name in call}
    for b, length in enumerate(call["kv_lens"]):
        if bounds is None:
            part = b, slice(0 if counts is None else 6 - counts[b], None)
        else:
            part = slice(bounds[b], bounds[b + 1])
        rows = zip(call["key"][part][::-1], call["value"][part][::-1], strict=True)
        for end, (key, value) in zip(range(length, 0, -1), rows, strict=False):
            indices = {"block_table": call["block_table"][b : b + 1], "kv_lens": [end]}
            rest = {"key": key[None, None], "value": value[None, None]}
            state = written(CPU, "math", **state, **rest, **indices)
    return state


def test_random_writes_have_the_bits_of_math(target):
    @settings(max_examples=60 if target is CPU else 15)
    @given(writes([FLOAT32, BFLOAT16]))
    def check(call):
        expected = token_by_token(call)
        for backend in BACKENDS:
            for name, found in written(target, backend, **call).items():
                assert_same_values(found, expected[name])

    check()


def int8_write():
    pools = {name: np.zeros((3, 4, 2, 8), INT8) for name in ("key_cache", "value_cache")}
    indices = {"block_table": [[2, 0], [1, -1]], "kv_lens": [6, 2], "cu_seqlens_q": [0, 3, 5]}
    scales = {"k_scale": np.zeros((3, 4, 2), FLOAT32), "v_scale": 0.1}
    return pools | indices | scales | {"key": normal(5, 2, 8), "value": normal(5, 2, 8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [0, 4, 3]}, "each step of cu_seqlens_q"),
        ({"cu_seqlens_q": [1, 3, 6]}, "cu_seqlens_q ends"),
        ({"cu_seqlens_q": [-1, 3, 4]}, "cu_seqlens_q must be from 0"),
        ({"cu_seqlens_q": [0, 5]}, "block_table must be"),
        ({"cu_seqlens_q": [0.0, 3.0, 5.0]}, "must hold integers"),
        ({"new_lens": [1, 1]}, "leave out new_lens"),
        ({"kv_lens": [6, 5]}, "page number"),
        ({"kv_lens": [9, 2]}, "kv_lens must be from 0 to 8"),
        ({"v_scale": None}, "needs v_scale"),
        ({"v_scale": "1"}, "v_scale must be a float32 array"),
        ({"v_scale": np.ones(2)}, "v_scale must be float32"),
        ({"v_scale": np.ones(3, FLOAT32)}, "v_scale must broadcast"),
        *[({"v_scale": bad}, "v_scale must be finite") for bad in (0, -1, np.nan, [1, np.inf])],
        ({"v_scale": np.array([1, 0, 1], FLOAT32)[:, None, None]}, "v_scale must be finite"),
        ({"v_scale": np.broadcast_to(np.float32(1), (3, 4, 2))}, "cannot be broadcast"),
        ({"v_scale": np.frombuffer(bytes(96), FLOAT32).reshape(3, 4, 2)}, "v_scale is read-only"),
        ({"value_cache": ONE_PAGE}, "value_cache is written, and cannot be broadcast"),
        ({"value_cache": np.zeros((3, 4, 2, 8), np.uint8)}, "value_cache is uint8"),
        ({"value": normal(5, 2, 8, dtype=FLOAT16)}, "one dtype"),
    ],
)
def test_bad_input_is_refused_before_any_row_is_written(change, message):
    call = int8_write() | change
    with pytest.raises((ValueError, TypeError), match=f"write_kv_cache: .*{message}"):
        framework.write_kv_cache(**call)
    assert not any(call[name].any() for name in ("key_cache", "value_cache", "k_scale"))


def test_given_scales_may_be_read_only_and_anything_on_other_pages():
    scale = np.array([0.1, np.nan, 0.1], FLOAT32)[:, None, None]
    scale.flags.writeable = False
    call = int8_write() | {"v_scale": scale, "cu_seqlens_q": [0, 3, 3]}
    framework.write_kv_cache(**call)
    np.testing.assert_array_equal(call["value_cache"][0, :2], np.rint(call["value"][1:3] / 0.1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_source_that_overlaps_the_scales_is_read_as_it_was(backend):
    call = int8_write()
    call["k_scale"] = normal(3, 4, 2)
    call["value"] = np.broadcast_to(call["k_scale"].reshape(12, 2, 1)[:5], (5, 2, 8))
    expected = written(CPU, backend, **call)
    with framework.sdpa_kernel(backend):
        framework.write_kv_cache(**call)
    np.testing.assert_array_equal(call["value_cache"], expected["value_cache"])


@pytest.mark.parametrize(("part", "v_scale"), [(np.s_[:5], 0), (np.s_[3:], 1), (np.s_[:0], 0)])
def test_a_latent_cache_with_row_scales_is_written_once(target, part, v_scale):
    pool = target.to_device(np.zeros((1, 4, 1, 8), INT8))
    scales = target.to_device(np.zeros((2, 1, 4, 1), FLOAT32))
    rows = target.to_device(expected := normal(1, 4, 1, 8))

    def write(part, v_scale):
        given = pool, pool[..., part], rows, rows[..., part], [[0]], [4]
        framework.write_kv_cache(*given, k_scale=scales[0], v_scale=v_scale)

    with pytest.raises(ValueError, match="Write a latent cache once"):
        write(part, scales[v_scale])
    assert not target.to_host(pool).any()
    write(np.s_[:0], 1)
    found = target.to_host(pool) * target.to_host(scales)[0, ..., None]
    np.testing.assert_allclose(found, expected, atol=abs(expected).max() / 250)

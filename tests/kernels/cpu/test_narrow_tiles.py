"""Every shape of the decoding kernel's register tiles, on every kind of stored row."""

import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOATS, INT8
from framework.testing import CPU, TOLERANCE, assert_close
from tests.support import check, normal, qkv, reference


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [3, 64, 77, 176])
def test_every_number_of_rows(dtype, size):
    for group in (*range(1, 18), 24, 31):
        arguments = qkv(1, 1, 141, 3 * group, 3, size, dtype)
        expected = reference(framework.attention, **arguments)["out"]
        assert_close(framework.attention(**arguments), expected, TOLERANCE[dtype], f"{group} rows")


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("group", range(1, 9))
def test_gradients_for_every_number_of_rows(dtype, group):
    check(CPU, framework.attention, **qkv(3, 1, 141, 3 * group, 3, 40, dtype))


@pytest.mark.parametrize("stored", [(INT8, INT8), (FLOAT8, BFLOAT16), (BFLOAT16, INT8)], ids=str)
@pytest.mark.parametrize(("size", "step"), [(3, 1), (48, 1), (77, 1), (128, 1), (40, 2)])
def test_8_bit_rows_under_bfloat16_queries(stored, size, step):
    for group in range(1, 10):
        arguments = qkv(1, 1, 141, 3 * group, 3, size * step, BFLOAT16)
        for name, dtype in zip(("key", "value"), stored, strict=True):
            arguments[name] = (arguments[name].astype(FLOAT32) * 25).astype(dtype)
        arguments = {name: x[..., ::step] for name, x in arguments.items()}
        exact = {name: arguments[name].astype(np.float64) / 32 for name in ("key", "value")}
        expected = reference(framework.attention, query=arguments["query"], **exact)["out"]
        out = framework.attention(**arguments, k_scale=1 / 32, v_scale=1 / 32)
        assert_close(out, expected, TOLERANCE[BFLOAT16], f"{group} rows")


@pytest.mark.parametrize(("dtype", "queries"), [(FLOAT32, 1), (FLOAT32, 50), (BFLOAT16, 1)])
@pytest.mark.parametrize("stored", [INT8, FLOAT8], ids=str)
def test_every_8_bit_element_reads_as_its_value(stored, dtype, queries):
    value = np.arange(256, dtype=np.uint8).view(stored).reshape(1, 1, 1, 256)
    query, key = normal(1, queries, 1, 8, dtype=dtype), np.ones((1, 1, 1, 8), stored)
    out = framework.attention(query, key, value, k_scale=0.0, v_scale=0.5).astype(FLOAT32)
    np.testing.assert_array_equal(out, np.broadcast_to(value.astype(FLOAT32) / 2, out.shape))


@pytest.mark.parametrize(("dtype", "stored"), [(FLOAT32, INT8), (BFLOAT16, INT8)], ids=str)
@pytest.mark.parametrize("queries", [1, 3, 50])
@pytest.mark.parametrize("scales", [(), (5,), (2, 300, 5), "heads first"], ids=str)
def test_each_lane_gets_its_own_key_heads_scale(dtype, stored, queries, scales):
    arguments = qkv(2, queries, 300, 15, 5, 24, dtype)
    exact = {"query": arguments["query"]}
    for name in ("key", "value"):
        shape = (2, 5, 300) if scales == "heads first" else scales
        scale = np.asarray(0.01 + 0.03 * abs(normal(*shape, seed=len(name))), FLOAT32)
        scale = scale.swapaxes(1, 2) if scales == "heads first" else scale
        arguments[name] = (arguments[name].astype(FLOAT32) * 25).astype(stored)
        arguments[f"{name[0]}_scale"] = scale
        exact[name] = arguments[name].astype(np.float64) * scale[..., None]
    expected = reference(framework.attention, **exact, causal=True)["out"]
    assert_close(framework.attention(**arguments, causal=True), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize(("queries", "key_heads"), [(1, 9), (4, 9), (3, 20)])
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_cache_that_is_streamed(dtype, queries, key_heads, heads_first):
    arguments = qkv(3, queries, 1301, 4 * key_heads, key_heads, 72, dtype)
    for name in ("key", "value") if heads_first else ():
        arguments[name] = arguments[name].swapaxes(1, 2).copy().swapaxes(1, 2)
    arguments |= {"causal": True, "kv_lens": np.array([1301, 77, 642])}
    expected = reference(framework.attention, **arguments)["out"]
    assert_close(framework.attention(**arguments), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_an_infinite_last_value_stays_infinite(dtype):
    arguments = qkv(1, 1, 7, 2, 1, 16, dtype)
    arguments["value"][0, -1] = np.inf
    assert np.isposinf(framework.attention(**arguments).astype(FLOAT32)).all()


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("queries", [1, 2])
def test_a_latent_caches_value_lies_within_its_key(dtype, queries):
    cache, query = normal(2, 700, 1, 576, dtype=dtype), normal(2, queries, 16, 576, dtype=dtype)
    arguments = {"query": query, "key": cache, "value": cache[..., :512], "causal": True}
    expected = reference(framework.attention, **arguments)["out"]
    assert_close(framework.attention(**arguments), expected, TOLERANCE[dtype])

"""Packed queries over paged, padded and packed keys, in narrow caches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.base.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT8
from framework.testing import CPU, TOLERANCE, assert_close
from tests.support import assert_results_close, normal, qkv, reference, run

BACKENDS = ["mem_efficient", "math"]
SIZE = 16


def optional(strategy):
    return st.none() | strategy


def in_storage(rng, dtype, scales, shape):
    """Stored rows, their scale, and the float64 values that they stand for."""
    spread = 30 if dtype == INT8 else 1
    rows = np.clip(rng.standard_normal(shape) * spread, -127, 127).astype(dtype)
    scale_shape = {"none": (), "number": (), "heads": shape[-2:-1], "rows": shape[:-1]}[scales]
    scale = np.asarray(rng.uniform(0.5, 1.5, scale_shape) / spread, FLOAT32)
    if scales == "none" and dtype != INT8:
        return rows, None, rows.astype(FLOAT64)
    return rows, scale if scale.ndim else float(scale), rows.astype(FLOAT64) * scale[..., None]


@st.composite
def mixed_batches(draw, layouts, storages):
    """A call, and for each of its sequences the query rows and where its keys are stored."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    batch, key_heads = draw(st.integers(1, 4)), draw(st.integers(1, 2))
    heads, layout = key_heads * draw(st.sampled_from([1, 4])), draw(st.sampled_from(layouts))
    queries = rng.choice([0, 1, 1, 3, 20, 70], batch)
    keys = rng.choice([0, 2, 9, 65, 80], batch)
    starts = np.cumsum([draw(st.integers(0, 2)), *queries])
    call = {"query": rng.standard_normal((starts[-1] + 2, heads, SIZE), FLOAT32)}
    call |= {"cu_seqlens_q": starts.astype(np.int32), "return_lse": True}
    if layout == "packed":
        bounds = call["cu_seqlens_k"] = np.cumsum([1, *keys])
        stored = (bounds[-1] + 1,)
        places = [np.arange(*bounds[b : b + 2]) for b in range(batch)]
    elif layout == "padded":
        stored, call["kv_lens"] = (batch, 81), keys
        places = [(b, np.arange(keys[b])) for b in range(batch)]
    else:
        page = draw(st.sampled_from([1, 7, 16]))
        width = 80 // page + 2
        stored, table = (batch * width, page), rng.permutation(batch * width).reshape(batch, width)
        places = [(table[b, np.arange(n) // page], np.arange(n) % page) for b, n in enumerate(keys)]
        table[np.arange(width) * page >= keys[:, None]] = -1
        call |= {"block_table": table.astype(np.int32), "kv_lens": keys}
    unused, values = np.ones(stored, bool), {}
    for place in places:
        unused[place] = False
    for name, (dtype, scales) in zip(("key", "value"), draw(storages), strict=True):
        rows, scale, values[name] = in_storage(rng, dtype, scales, (*stored, key_heads, SIZE))
        rows[unused] = 127 if dtype == INT8 else np.nan
        if scales == "rows":
            scale[unused] = np.nan
        call |= {name: rows, f"{name[0]}_scale": scale}

    call["causal"], call["window"] = draw(st.booleans()), draw(optional(st.just((9, 2))))
    call["q_offset"] = draw(optional(st.sampled_from([3, rng.integers(-2, 30, batch)])))
    if heads >= 4 and draw(st.booleans()):
        call["sinks"] = rng.standard_normal(heads, FLOAT32)
    if heads >= 4 and draw(st.booleans()):
        call |= {"softcap": 3.0, "alibi_slopes": rng.uniform(0, 0.05, heads).astype(FLOAT32)}
    if draw(st.booleans()):
        more = draw(st.sampled_from([0, 100]))
        columns = 81 if layout == "padded" else keys.max() + more
        rows = draw(st.sampled_from([1, queries.max() + more]))
        mask = rng.standard_normal((draw(st.sampled_from([1, batch])), 1, rows, columns), FLOAT32)
        call["mask"] = mask > -1 if draw(st.booleans()) else mask
    return call, values, places


def each_sequence(call, values, places):
    """Yields the rows of a sequence's queries, and a plain float64 call for it alone."""
    for b, place in enumerate(places):
        rows = slice(*call["cu_seqlens_q"][b : b + 2])
        alone = {name: call.get(name) for name in ("causal", "window", "softcap", "return_lse")}
        alone |= {n: call[n].astype(FLOAT64) for n in ("sinks", "alibi_slopes") if n in call}
        alone["query"] = call["query"][None, rows].astype(FLOAT64)
        alone |= {name: stored[place][None] for name, stored in values.items()}
        if (offset := call["q_offset"]) is not None:
            alone["q_offset"] = int(np.broadcast_to(offset, len(places))[b])
        if (mask := call.get("mask")) is not None:
            alone["mask"] = mask[
                b % len(mask), :, : rows.stop - rows.start, : alone["key"].shape[1]
            ]
        yield rows, alone


def on(target, call):
    return {n: target.to_device(x) if type(x) is np.ndarray else x for n, x in call.items()}


SCALES = st.sampled_from(["none", "number", "heads", "rows"])
PLAIN = st.just([(FLOAT32, "none")] * 2)
STORAGES = {
    "float32": PLAIN,
    "int8": st.tuples(*[st.tuples(st.just(INT8), SCALES)] * 2),
    "mixed": st.tuples(st.tuples(st.just(FLOAT8), SCALES), st.tuples(st.just(BFLOAT16), SCALES)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_mixed_batch_gives_each_sequence_its_own_result(target, backend, storage):
    @settings(max_examples=40 if target is CPU else 8)
    @given(mixed_batches(["paged", "padded", "packed"], STORAGES[storage]))
    def check(batch):
        call = batch[0]
        with framework.sdpa_kernel(backend):
            found = map(target.to_host, framework.attention(**on(target, call)))
        out, lse = np.zeros(call["query"].shape), np.zeros(call["query"].shape[1::-1])
        for rows, alone in each_sequence(*batch):
            with framework.sdpa_kernel("math"):
                (out[rows],), (lse[:, rows],) = framework.attention(**alone)
        for result, expected in zip(found, (out, lse), strict=True):
            assert_close(result, expected, TOLERANCE[FLOAT32])

    check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mixed_batch_has_each_sequences_own_gradients(target, backend):
    @settings(max_examples=40 if target is CPU else 8)
    @given(mixed_batches(["padded", "packed"], PLAIN))
    def check(batch):
        call, _, places = batch
        out_grad, lse_grad = normal(*call["query"].shape), normal(*call["query"].shape[1::-1])
        with framework.sdpa_kernel(backend):
            pullback = framework.vjp(framework.attention, **on(target, call))[1]
        found = pullback((target.to_device(out_grad), target.to_device(lse_grad)))
        expected = {name: np.zeros(grad.shape) for name, grad in found.items()}
        for b, (rows, alone) in enumerate(each_sequence(*batch)):
            with framework.sdpa_kernel("math"):
                pullback = framework.vjp(framework.attention, **alone)[1]
            for name, grad in pullback((out_grad[None, rows], lse_grad[None, :, rows])).items():
                where = {"query": rows, "key": places[b], "value": places[b]}.get(name, ...)
                if name == "mask":
                    where = b % len(call["mask"]), *map(slice, grad.shape)
                expected[name][where] += grad.reshape(expected[name][where].shape)
        for name, grad in found.items():
            assert_close(target.to_host(grad), expected[name], 2 * TOLERANCE[FLOAT32], name, 1)

    check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_padded_queries_over_packed_keys(target, backend):
    inputs, lengths = qkv(3, 5, 70, 4, 2, SIZE), np.array([70, 0, 9])
    grad, used = normal(3, 5, 4, SIZE), np.arange(70) < lengths[:, None]
    expected = reference(framework.attention, grad, **inputs, kv_lens=lengths, causal=True)
    for name in ("key", "value"):
        inputs[name], expected[name] = inputs[name][used], expected[name][used]
    inputs |= {"cu_seqlens_k": np.cumsum([0, *lengths]), "causal": True}
    assert_results_close(run(target, framework.attention, backend, grad, **inputs), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("query", "stored"), [(FLOAT32, BFLOAT16), (BFLOAT16, FLOAT16)], ids=str)
def test_half_keys_get_gradients_in_their_own_dtype(target, backend, query, stored):
    inputs = qkv(2, 5, 70, 4, 2, SIZE, stored) | {"query": normal(2, 5, 4, SIZE, dtype=query)}
    scale, grad = np.abs(normal(2, 70, 2)), normal(2, 5, 4, SIZE, dtype=query)
    values = inputs | {"value": inputs["value"].astype(FLOAT64) * scale[..., None]}
    expected = reference(framework.attention, grad, **values, kv_lens=[70, 30])
    expected["value"] *= scale[..., None]
    scale[1, 30:] = np.nan
    found = run(
        target, framework.attention, backend, grad, **inputs, kv_lens=[70, 30], v_scale=scale
    )
    for name, result in found.items():
        assert result.dtype == (stored if name in ("key", "value") else query)
        assert_close(result, expected[name], 2 * TOLERANCE[result.dtype], name)


@pytest.mark.parametrize("dtype", [INT8, FLOAT8], ids=str)
def test_quantised_keys_have_no_gradients(dtype):
    inputs = qkv(1, 2, 3, 1, 1, 4) | {"value": np.ones((1, 3, 1, 4), dtype), "v_scale": 1}
    with framework.sdpa_kernel("math"), pytest.raises(ValueError, match=f"value is {dtype} has no"):
        framework.vjp(framework.attention, **inputs)[1](inputs["query"])


def paged_call():
    indices = {"cu_seqlens_q": [0, 3, 4], "block_table": [[2, 0], [1, -1]], "kv_lens": [6, 2]}
    return indices | {
        "query": normal(4, 2, 8),
        "key": normal(3, 4, 2, 8),
        "value": normal(3, 4, 2, 8),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [0, 3, 2]}, "each step of cu_seqlens_q"),
        ({"cu_seqlens_q": [0, 3, 5]}, "cu_seqlens_q ends"),
        ({"cu_seqlens_q": []}, "prefix sums"),
        ({"cu_seqlens_k": [0, 6, 8]}, "leave out kv_lens"),
        ({"query": normal(1, 4, 2, 8)}, r"with cu_seqlens_q, query must be \[tokens"),
        ({"kv_lens": [6, 5]}, "page number"),
        ({"mask": np.ones((2, 1, 3, 5), bool)}, "kv_lens .* the mask's columns"),
        ({"mask": np.ones((2, 1, 2, 6), bool)}, "cu_seqlens_q .* the mask's rows"),
        ({"mask": np.ones((3, 1, 3, 6), bool)}, "mask must broadcast"),
        ({"key": normal(3, 4, 2, 8, dtype=FLOAT64)}, "query is float32, key is float64"),
        ({"k_scale": np.ones((3, 4), FLOAT32)}, "k_scale must broadcast"),
        ({"k_scale": np.ones(2, FLOAT16)}, "k_scale must be float32"),
    ],
)
def test_bad_input_is_refused(change, message):
    with framework.sdpa_kernel("math"), pytest.raises((ValueError, TypeError)) as refusal:
        framework.attention(**paged_call() | change)
    assert refusal.match(message.replace("* the", r"*\(the"))


def test_a_window_frees_pages_by_each_sequences_own_first_query():
    call = paged_call() | {"window": (1, 0), "kv_lens": [8, 6], "block_table": [[-1, 0], [-1, 1]]}
    with framework.sdpa_kernel("math"):
        assert np.isfinite(framework.attention(**call)).all()
        with pytest.raises(ValueError, match="page number"):
            framework.attention(**call | {"cu_seqlens_q": [0, 2, 4]})
        idle = {"cu_seqlens_q": [0, 3, 3], "block_table": [[-1, 0], [-1, -1]]}
        assert np.isfinite(framework.attention(**call | idle)).all()


@pytest.mark.parametrize("scales", ["number", "heads", "rows"])
def test_a_growing_cache_and_new_scales_share_one_program(target, builds, scales):
    rng, query = np.random.default_rng(0), normal(2, 1, 4, SIZE)
    for length in range(17, 33, 3):
        rows, scale, values = in_storage(rng, INT8, scales, (2, length, 2, SIZE))
        call = {"query": query, "key": rows, "value": rows, "k_scale": scale, "v_scale": scale}
        found, count = run(target, framework.attention, **call), len(builds)
        assert_results_close(
            found, reference(framework.attention, query=query, key=values, value=values)
        )
        del builds[count:]
    assert builds == ["attention"]


def test_layers_share_the_work_on_their_indices(builds):
    """But indices that change in place, under the same program, are seen."""
    call = {
        name: np.asarray(x, np.int32) if type(x) is list else x for name, x in paged_call().items()
    }
    steps = framework.explain(framework.attention, **call).program.steps
    in_python = [str(step) for step in steps if str(step).startswith("Python")]
    assert in_python and all(step.endswith("if the indices have changed") for step in in_python)
    for name, index, value in [("kv_lens", 0, 6), ("kv_lens", 0, 5), ("block_table", (1, 0), 2)]:
        call[name][index] = value
        for _ in range(2):
            found = run(CPU, framework.attention, **call)
            assert_results_close(found, reference(framework.attention, **call))
    assert len(builds) <= 3  # ours, the reference's, and the explanation's


def test_variants_borrow_the_serving_arguments():
    ops = framework.define("""
- op : near
  args : (Tensor query, Tensor key, Tensor value, IntArray cu_seqlens_q = None,
          IntArray block_table = None, IntArray kv_lens = None, FloatArray k_scale = None)
  keep : i - 2 <= j <= i
- op : own
  args : (Tensor query, Tensor key, Tensor value, IntArray cu_seqlens_q, float k_scale)
  score : score * k_scale
  keep : j < cu_seqlens_q[b]
""")
    call, dense = (
        paged_call() | {"key": np.ones((3, 4, 2, 8), INT8), "k_scale": 0.1},
        qkv(2, 3, 5, 2, 2, 8),
    )
    with framework.sdpa_kernel("math"):
        assert_close(ops.near(**call), framework.attention(**call, window=(2, 0)), 2e-5)
        expected = framework.attention(**dense, kv_lens=[4, 2], scale=2 * 8**-0.5)
        assert_close(ops.own(**dense, cu_seqlens_q=[4, 2], k_scale=2), expected, 2e-5)

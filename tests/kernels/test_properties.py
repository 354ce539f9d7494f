"""Random combinations of features agree with float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from framework.base.registry import lookup
from framework.testing import CPU, Case
from framework.testing.checks import check_forward, check_gradients

pytestmark = pytest.mark.usefixtures("restore_threads")


def optional(strategy):
    return st.none() | strategy


@st.composite
def masks(draw, scores):
    shape = [draw(st.sampled_from([1, size])) for size in scores[:3]] + [scores[3]]
    kind = draw(st.sampled_from(["bool", "hidden", "dense"]))
    if kind == "bool":
        return {"shape": shape, "dtype": "bool", "hidden": draw(st.sampled_from([0, 0.3, 0.99]))}
    return {"shape": shape, "hidden": 0.4 * (kind == "hidden")}


@st.composite
def attention_samples(draw, longest, sizes):
    batch, key_heads = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    heads = key_heads * draw(st.sampled_from([1, 2, 3, 4]))
    queries = draw(st.integers(1, 5) | st.integers(6, longest))
    keys, (size, value_size) = draw(st.integers(8, 2 * longest)), draw(sizes)
    stored = [batch, keys]
    sample = {
        "causal": draw(st.booleans()),
        "window": draw(optional(st.tuples(*[optional(st.integers(4, longest))] * 2))),
        "kv_lens": draw(optional(st.lists(st.integers(0, keys), min_size=batch, max_size=batch))),
        "q_offset": draw(optional(st.integers(-3, keys))),
        "dropout_p": draw(st.sampled_from([0.0, 0.0, 0.2])),
        "return_lse": draw(st.booleans()),
    }
    # A gradient of one or two numbers can be near 0 by chance, and has no useful relative error.
    if heads >= 4 and draw(st.booleans()):
        sample["sinks"] = [heads]
    if heads >= 4 and draw(st.booleans()):
        sample |= {"softcap": 3.0, "alibi_slopes": {"shape": [heads], "scale": 0.02}}
    if draw(st.integers(0, 3)) == 0:
        page_size = draw(st.sampled_from([1, 5, 16, 100]))
        pages = -(-keys // page_size)
        table = np.random.default_rng(keys).permutation(batch * pages).reshape(batch, pages)
        sample |= {"block_table": table.tolist(), "kv_lens": sample["kv_lens"] or [keys] * batch}
        stored, keys = [batch * pages, page_size], pages * page_size
    return sample | {
        "query": [batch, queries, heads, size],
        "key": [*stored, key_heads, size],
        "value": [*stored, key_heads, value_size],
        "mask": draw(optional(masks((batch, heads, queries, keys)))),
    }


def check_sample(op, sample, target, backend, dtype):
    case = Case(lookup(op), sample, "random", target, backend, dtype)
    check_forward(case)
    check_gradients(case)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@settings(max_examples=60)
@given(data=st.data(), threads=st.sampled_from([1, 2, 3, 7]))
def test_attention_on_the_cpu(dtype, data, threads):
    framework.set_num_threads(threads)
    sizes = st.sampled_from([(64, 64), (16, 16), (7, 21), (80, 40), (136, 128)])
    sample = data.draw(attention_samples(200, sizes))
    check_sample(framework.attention, sample, CPU, "flash", dtype)


@pytest.mark.parametrize(
    "target", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("flash", FLOAT16), ("flash", BFLOAT16), ("mem_efficient", FLOAT32)],
    ids=str,
)
@settings(max_examples=20)
@given(data=st.data())
def test_attention_in_cuda(target, backend, dtype, data):
    sample = data.draw(attention_samples(70, st.sampled_from([(16, 16), (7, 21)])))
    check_sample(framework.attention, sample, target, backend, dtype)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 150)), min_size=1, max_size=6),
    causal=st.booleans(),
    threads=st.sampled_from([1, 2, 5]),
)
def test_packed_sequences_equal_separate_calls(lengths, causal, threads):
    framework.set_num_threads(threads)
    rng = np.random.default_rng(0)
    q_ends, k_ends = (np.cumsum([0, *side]) for side in zip(*lengths, strict=True))
    q, grad = rng.standard_normal((2, q_ends[-1], 4, 24))
    k, v = rng.standard_normal((2, k_ends[-1], 2, 24))
    (out, _), pullback = framework.vjp(
        framework.flash_attn_unpadded, q, k, v, q_ends, k_ends, 150, 150, 0.2, causal=causal
    )
    grads = pullback(grad)
    for n in range(len(lengths)):
        rows, keys = slice(*q_ends[n : n + 2]), slice(*k_ends[n : n + 2])
        alone, pull = framework.vjp(
            framework.scaled_dot_product_attention,
            *(q[rows], k[keys], v[keys]),
            is_causal=causal,
            scale=0.2,
            backend="math",
        )
        np.testing.assert_allclose(out[rows], alone, atol=1e-12)
        for name, expected in pull(grad[rows]).items():
            np.testing.assert_allclose(
                grads[name][rows if name == "query" else keys], expected, atol=1e-11
            )


@settings(max_examples=30)
@given(
    layout=st.sampled_from([(True, 1), (True, 2), (False, 2), (False, 4)]),
    length=st.integers(1, 300),
    index_heads=st.sampled_from([1, 2, 4]),
    smooth=st.booleans(),
    blocks=st.booleans(),
)
def test_flashmask_equals_its_dense_mask(layout, length, index_heads, smooth, blocks):
    (causal, count), rng = layout, np.random.default_rng(length)
    q, (k, v) = rng.standard_normal((2, length, 4, 8)), rng.standard_normal((2, 2, length, 2, 8))
    indices = rng.integers(0, length + 1, (2, index_heads, length, count))
    indices = np.sort(indices, axis=2) if smooth else indices
    i, j = np.ogrid[:length, :length]
    a, *rest = np.moveaxis(np.repeat(indices, 4 // index_heads, axis=1)[:, :, None], -1, 0)
    hidden = {
        (True, 1): lambda: i >= a,
        (True, 2): lambda: (i >= a) & (i < rest[0]),
        (False, 2): lambda: (i >= a) | (i < rest[0]),
        (False, 4): lambda: ((i >= a) & (i < rest[0])) | ((i >= rest[1]) & (i < rest[2])),
    }[layout]()
    block_mask = rng.integers(0, 2, (2, 4, *[-(-length // 128)] * 2)) if blocks else None
    keep = ~hidden & (block_mask[:, :, i // 128, j // 128] != 0 if blocks else True)
    out, pullback = framework.vjp(
        framework.flashmask_attention, q, k, v, indices, causal=causal, block_mask=block_mask
    )
    expected, dense = framework.vjp(
        framework.scaled_dot_product_attention, q, k, v, keep, is_causal=causal, backend="math"
    )
    np.testing.assert_allclose(out, expected, atol=1e-12)
    for name, grad in dense(q).items():
        np.testing.assert_allclose(pullback(q)[name], grad, atol=1e-11)

"""Products on int16 keep their bound on any data, and every other rule."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from framework.base.hooks import BoundHook, Hook, Program
from framework.kernels.cpu.host.compiler import processor
from framework.kernels.cpu.matmul.launch import matmul
from framework.kernels.hook_slope import steepest_slope
from framework.runtime.adapter import run_on_arrays
from framework.testing import CPU, assert_close
from framework.testing.compare import relative_error
from tests.kernels.cpu.test_product import LAYOUTS
from tests.kernels.test_stray_writes import Fences
from tests.support import check, normal, python, qkv, reference, run

pytestmark = pytest.mark.skipif(
    not processor().instructions.multiplies_int16, reason="needs AVX2 or AVX-512"
)
UNIT_NORMAL, ANY_DATA = 5e-4, 1e-3
seeds = st.integers(0, 2**16)


def high(inputs, grad=None, **options):
    with framework.precision("high"):
        return run(CPU, framework.attention, None, grad, **inputs, **options)


def assert_within(bound, inputs, grad=None, **options):
    with np.errstate(all="ignore"):
        expected = reference(framework.attention, grad, **inputs, **options)
    for name, found in high(inputs, grad, **options).items():
        assert_close(found, expected[name], bound * (1 if name == "out" else 2), name)


def products(op, *args, **kwargs):
    return " ".join(framework.explain(op, *args, **kwargs).program.notes)


def masks(rng, queries, keys):
    shape = (2, 1, queries, keys)
    return [
        {},
        {"causal": True},
        {"window": (int(rng.integers(1, 90)), 3), "dropout_p": 0.2},
        {"mask": rng.random(shape) < 0.7},
        {"mask": rng.random((2, 1, 1, keys)) < 0.7},
        {"mask": np.where(rng.random(shape) < 0.5, rng.normal(size=shape), -1e30).astype("f4")},
        {"kv_lens": [keys, keys // 2], "causal": True},
    ]


@settings(max_examples=40)
@given(st.integers(20, 200), st.integers(8, 200), st.integers(24, 256), st.integers(24, 130), seeds)
def test_any_shape_mask_and_layout(queries, keys, size, value_size, seed):
    rng, inputs = np.random.default_rng(seed), qkv(2, queries, keys, 4, 2, size)
    inputs["value"] = normal(2, keys, 2, value_size)
    layout = [np.asarray, np.asfortranarray, lambda x: x[:, ::-1]][seed % 3]
    inputs = {name: layout(x) for name, x in inputs.items()}
    options = rng.choice(masks(rng, queries, keys))
    assert_within(UNIT_NORMAL, inputs, normal(2, queries, 4, value_size), **options)


def test_the_default_is_exact_and_high_is_not():
    inputs = qkv(1, 70, 90, 2, 1, 64)
    expected = reference(framework.attention, **inputs)["out"]
    assert relative_error(framework.attention(**inputs), expected) < 2e-6
    assert 2e-5 < relative_error(high(inputs)["out"], expected) < 2e-4


def test_pages_sinks_and_a_score_expression():
    inputs = qkv(1, 70, 150, 4, 2, 64)
    extras = {"softcap": 3.0, "alibi_slopes": np.float32([0.5, 0.1, 0.01, 0]), "sinks": normal(4)}
    assert_within(UNIT_NORMAL, inputs, **extras)
    pools = {name: inputs[name].reshape(15, 10, 2, 64) for name in ("key", "value")}
    table = np.random.default_rng(0).permutation(15)[None]
    assert_within(UNIT_NORMAL, inputs | pools, block_table=table, kv_lens=[143], **extras)


def test_a_narrow_caches_scales_count():
    inputs = qkv(1, 70, 90, 2, 1, 40)
    cache = {name: (inputs[name] * 30).clip(-127, 127).astype(np.int8) for name in ("key", "value")}
    assert_within(UNIT_NORMAL, inputs | cache, k_scale=1 / 30, v_scale=-0.5, causal=True)
    # Small products that their scale makes large.
    inputs["query"] /= 100
    assert_within(2e-4, inputs | cache, k_scale=200.0, v_scale=1.0)


def test_gradients_that_may_cancel_are_exact():
    inputs, grad = qkv(1, 300, 150, 2, 2, 64) | {"sinks": normal(2)}, normal(1, 300, 2, 64)
    expected = reference(framework.attention, grad, **inputs)
    assert_close(high(inputs, grad)["sinks"], expected["sinks"], 4e-5)


def with_outliers(rng, x):
    return x * np.where(rng.random(x.shape[-1]) < 0.04, 10 ** rng.uniform(1, 3), 1)


SPOILERS = [
    with_outliers,
    lambda rng, x: x * 10 ** rng.uniform(-3, 1, (*x.shape[:-1], 1)),  # rows of many sizes
    lambda rng, x: x * rng.uniform(2, 12),  # sharp rows
    lambda rng, x: x * (rng.random((*x.shape[:-1], 1)) < 0.5),  # rows of zeros
    lambda rng, x: x + 3 * rng.normal(size=x.shape[-1]),  # a common part
    lambda rng, x: np.sign(x),  # the largest sums that a peak allows
    lambda rng, x: rng.standard_t(2, x.shape),
]


@settings(max_examples=80)
@given(st.sampled_from(SPOILERS), st.sampled_from(["query", "key", "value"]), seeds)
def test_the_bound_holds_on_awkward_data(spoil, name, seed):
    rng, inputs = np.random.default_rng(seed), qkv(1, 80, 140, 2, 1, (64, 128, 256)[seed % 3])
    inputs[name] = spoil(rng, inputs[name]).astype(np.float32)
    assert_within(ANY_DATA, inputs, causal=seed % 2 == 0)


@pytest.mark.parametrize("power", [-30, -20, -10, 10, 20, 30])
def test_magnitudes_do_not_matter(power):
    inputs, grad, size = qkv(1, 70, 90, 2, 1, 64), normal(1, 70, 2, 64), np.float32(10.0**power)
    query, key, value = inputs.values()
    assert_within(UNIT_NORMAL, inputs | {"query": query * size, "key": key / size}, grad)
    assert_within(UNIT_NORMAL, inputs | {"value": value * size}, grad)
    assert_within(UNIT_NORMAL, inputs, grad * size)


@pytest.mark.parametrize("size", [24, 64, 256])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integer_sums_fit(size, sign):
    """Parallel rows make the largest scores, and equal weights of peak values the largest sums."""
    ones = np.ones((1, 64, 1, size), np.float32)
    inputs = {"query": ones / 8, "key": sign * ones, "value": sign * ones}
    inputs["value"][..., 16:] = 0
    with framework.precision("high"):
        (out, lse), pullback = framework.vjp("attention", **inputs, return_lse=True)
    assert_close(out, inputs["value"], UNIT_NORMAL)
    assert_close(lse, np.full(lse.shape, sign * size**0.5 / 8 + math.log(64)), UNIT_NORMAL)
    assert_close(pullback(inputs["value"])["value"], inputs["value"], UNIT_NORMAL)


def test_sharp_rows_keep_their_small_gradients():
    inputs = qkv(1, 200, 200, 2, 2, 64)
    assert_within(ANY_DATA, inputs, normal(1, 200, 2, 64), scale=4.0)


ONE_CHANNEL = np.float32([1000] + [1] * 63)
CANCELLING = {
    "a common key": {"key": lambda x: x + 100},
    "a common value": {"value": lambda x: x + 100},
    "an unused outlier": {"value": lambda x: x * ONE_CHANNEL, "grad": lambda x: x / ONE_CHANNEL},
}


def spoilt(kind, dtype=np.float32):
    tensors = qkv(2, 150, 200, 2, 1, 64) | {"grad": normal(2, 150, 2, 64, seed=7)}
    change = CANCELLING[kind].get
    tensors = {name: change(name, np.asarray)(x).astype(dtype) for name, x in tensors.items()}
    return tensors, tensors.pop("grad")


@pytest.mark.parametrize("kind", CANCELLING)
def test_gradients_keep_their_bound_where_large_parts_cancel(kind):
    inputs, grad = spoilt(kind)
    plain = qkv(2, 150, 200, 2, 1, 64)
    before = high(plain, grad)
    for options in masks(np.random.default_rng(0), 150, 200):
        expected = reference(framework.attention, grad, **inputs, **options)
        found = high(inputs, grad, **options)
        for name in inputs:
            assert_close(found[name], expected[name], 2 * ANY_DATA, name)
    np.testing.assert_equal(high(plain, grad), before)
    exact = reference(framework.attention, grad, **plain)
    assert relative_error(before["key"], exact["key"]) > 2e-5  # it needed no second try


def test_float16_gradients_keep_their_tolerance_beside_an_outlier():
    inputs, grad = spoilt("an unused outlier", np.float16)
    expected = reference(framework.attention, grad, **inputs)
    for name, found in run(CPU, framework.attention, None, grad, **inputs).items():
        assert_close(found, expected[name], 3e-3, name)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_what_is_not_finite_spreads_as_in_float32(name, bad):
    inputs, grad = qkv(2, 70, 140, 2, 2, 64), normal(2, 70, 2, 64)
    inputs[name][0, 66, 1, 5] = bad
    found, exact = high(inputs, grad), run(CPU, framework.attention, None, grad, **inputs)
    assert not np.isfinite(found["out"]).all()
    assert_close(found["out"], exact["out"], UNIT_NORMAL)
    for each in inputs:
        np.testing.assert_array_equal(np.isfinite(found[each]), np.isfinite(exact[each]))


@settings(max_examples=30)
@given(st.integers(1, 149), st.sampled_from([0, 1e-36, 7, 1e3, 1e20, 3e37]), st.integers(0, 2))
def test_later_tokens_change_no_bit(cut, size, kind):
    inputs = qkv(1, 150, 150, 2, 1, 64)
    inputs["key"] *= np.linspace(1, 12, 150, dtype="f4")[:, None, None]  # some scores are exact
    options = [{"causal": True}, {"window": (40, 0)}, {"mask": np.tri(150, dtype=bool)}][kind]
    expected = high(inputs, **options)["out"]
    for x in inputs.values():
        x[:, cut:] = np.sign(x[:, cut:]) * size
    np.testing.assert_array_equal(high(inputs, **options)["out"][:, :cut], expected[:, :cut])


@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e38])
def test_padding_changes_no_bit(junk):
    inputs, grad = qkv(2, 70, 150, 2, 1, 64), normal(2, 70, 2, 64)
    options = {"mask": normal(2, 1, 1, 150) > -0.5, "kv_lens": [150, 77]}
    expected = high(inputs, grad, **options)
    for name in ("key", "value"):
        inputs[name][~options["mask"][:, 0, 0]] = inputs[name][1, 77:] = junk
    np.testing.assert_equal(high(inputs, grad, **options), expected)


def test_bits_depend_on_neither_the_batch_nor_the_threads(restore_threads):
    inputs = qkv(8, 600, 100, 2, 1, 64)
    inputs["key"][:, ::7] *= 20
    expected = high(inputs)["out"][3:4]
    framework.set_num_threads(1)
    np.testing.assert_array_equal(high({n: x[3:4] for n, x in inputs.items()})["out"], expected)


def test_float16_takes_them_by_default():
    inputs = qkv(1, 70, 90, 2, 1, 64, np.float16)
    assert "int16" in products("attention", **inputs)
    check(CPU, framework.attention, **inputs, causal=True)


def test_avx2_takes_them_for_bfloat16():
    code = """
import framework
from framework.base.dtypes import BFLOAT16
from framework.testing import CPU
from tests.support import check, qkv
inputs = qkv(1, 70, 90, 4, 2, 40, BFLOAT16)
inputs['key'][0, 9] *= 100
check(CPU, framework.attention, **inputs, causal=True)
print(*framework.explain('attention', **inputs).program.notes)
"""
    assert "products: int16" in python("-c", code, FRAMEWORK_CPU="avx2").stdout


@pytest.mark.parametrize(
    ("level", "shape", "text"),
    [
        ("highest", (70, 64), 'float32, because the precision is "highest"'),
        ("high", (70, 64), "products: int16"),
        ("high", (1, 64), "float32, because a key head has few query rows"),
        ("high", (70, 8), "float32, because int16 is for head sizes"),
        ("high", (70, 264), "float32, because int16 is for head sizes"),
    ],
)
def test_explain_names_the_products(level, shape, text):
    with framework.precision(level):
        assert text in products("attention", **qkv(1, shape[0], 90, 2, 2, shape[1]))


@pytest.mark.parametrize(
    ("expression", "slope"),
    [
        ("score - at(tensor0, h) * real(absolute(i - j))", 1),
        ("real0 * tanh(score * (real(1) / real0))", 1),
        ("where(i < j, -score * real0, maximum(score, t0) / real(2))", 50),
        ("score + t0", 3),
        ("score * at(tensor0, h)", math.inf),
        ("where(t0 > 0, score, 1)", math.inf),
        ("real0 / score", math.inf),
        ("score * score", math.inf),
        ("floor(score)", math.inf),
    ],
)
def test_a_score_expressions_slope(expression, slope):
    score = Program((("t0", "score * real(2)"),), (expression,))
    hook = BoundHook(Hook(("c",), (), (), score, None, (), None, None), (-50.0,), (), ())
    assert steepest_slope(hook) == pytest.approx(slope)


def product(a, b, left="rows", right="rows"):
    fences = Fences()
    out = fences.empty((a.shape[0], b.shape[1]), a.dtype)
    with framework.precision("high"):
        run_on_arrays(matmul, LAYOUTS[left](fences, a), LAYOUTS[right](fences, b), out)
    fences.check()
    return out


def assert_each_row_within(bound, a, b, *layouts):
    with np.errstate(all="ignore"):
        expected = a.astype(np.float64) @ b.astype(np.float64)
    assert max(map(relative_error, product(a, b, *layouts), expected)) <= bound


@settings(max_examples=40)
@given(
    st.integers(65, 150),
    st.integers(32, 700) | st.sampled_from([64, 256, 512, 8500]),
    st.integers(64, 200),
    st.tuples(*[st.sampled_from([*LAYOUTS])] * 2),
)
def test_matrix_products_of_any_shape_and_layout(rows, depth, columns, layouts):
    a, b = normal(rows, depth, seed=1), normal(depth, columns, seed=2)
    assert_each_row_within(UNIT_NORMAL, a, b, *layouts)


def test_matrix_products_are_rounded_and_need_no_second_try():
    a, b = normal(1100, 384), normal(384, 128)
    errors = [*map(relative_error, product(a, b), a.astype(np.float64) @ b)]
    assert min(errors) > 2e-5 and max(errors) < 3e-4


@settings(max_examples=40)
@given(st.sampled_from(SPOILERS), st.sampled_from(SPOILERS), st.integers(-30, 30), seeds)
def test_matrix_products_of_awkward_data(left, right, power, seed):
    rng = np.random.default_rng(seed)
    a, b = left(rng, normal(70, 300)), right(rng, normal(100, 300)).T
    # A channel's scale may move from one factor to the other.
    channels = 10 ** (rng.uniform(-3, 3, 300) * (seed % 2))
    a, b = a * channels * 10.0 ** (power / 2), b / channels[:, None] * 10.0 ** (power / 3)
    assert_each_row_within(ANY_DATA, a.astype(np.float32), b.astype(np.float32))


def test_a_bad_row_of_a_matrix_product_changes_no_other():
    a, b = normal(70, 300), normal(300, 100)
    expected, others = product(a, b), np.r_[:5, 9:70]
    a[5, 7], a[6, 280], a[7], a[8] = np.nan, np.inf, 0, a[8] * 1e35
    np.testing.assert_array_equal(product(a, b)[others], expected[others])
    b[3, 70] = -np.inf
    assert_each_row_within(ANY_DATA, a, b)

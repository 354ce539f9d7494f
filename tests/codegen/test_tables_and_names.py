"""Named values, bool tables, membership, the row `r`, and the periodic and logistic functions."""

import numpy as np
import pytest

import framework
from framework.base.dtypes import FLOAT32, FLOAT64
from framework.testing import CPU
from tests.codegen.test_expressions import assert_bad_rows, dense, spec
from tests.support import ROOT, assert_results_close, check, normal, qkv, reference, run


def example(name):
    module = framework.define((ROOT / f"examples/variants/{name}.yaml").read_text("utf-8"))
    return getattr(module, module.__all__[0])


def on_math(text, **inputs):
    return run(CPU, framework.define(text).mine, "math", **inputs)


WAVES = spec(
    "Tensor sin, Tensor cos, BoolArray allowed, float log2 = 3",
    let="\n    d : abs(i - j) + 1\n    angle : sin[h] * d + score\n    gate : sigmoid(cos[h] * d)",
    score="[score / 2, 'sin(angle) * gate + cos(angle) + log2(score**2 + log2) + int(log2(d))']",
    keep="allowed[r // 64, j // 64] and d not in allowed[0]",
)


def test_functions_and_their_gradients_agree_with_differences(target):
    op, allowed = framework.define(WAVES).mine, np.array([[1, 0, 1], [0, 1, 1]], bool)
    inputs = qkv(1, 70, 150, 2, 2, 16) | {"sin": normal(2) / 8, "cos": np.float32([0.1, -2])}
    found, grad = check(target, op, **inputs, allowed=allowed), normal(1, 70, 2, 16, seed=9)

    def attend(query, key, value, sin, cos):
        h, r, j = np.ogrid[:2, :70, :150]
        d, score = abs(r + 80 - j) + 1, np.einsum("bihd,bjhd->bhij", query, key) / 8
        angle = sin[h] * d + score
        score = np.sin(angle) / (1 + np.exp(-cos[h] * d)) + np.cos(angle) + np.log2(score**2 + 3)
        weights = np.exp(score + np.frexp(d)[1]) * (allowed[r // 64, j // 64] & (d != 1))
        return np.einsum("bhij,bjhd->bihd", weights / weights.sum(3, keepdims=True), value)

    wide = {name: x.astype(float) for name, x in inputs.items()}
    assert_results_close({"out": found["out"]}, {"out": attend(**wide)})
    for name in ("query", "sin", "cos"):
        step = 1e-7 * normal(*wide[name].shape, dtype=float, seed=5)
        rise = attend(**wide | {name: wide[name] + step}) - attend(
            **wide | {name: wide[name] - step}
        )
        assert (found[name] * step).sum() == pytest.approx((rise * grad).sum() / 2, rel=1e-3)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_angles_of_any_size_keep_their_accuracy(dtype):
    op = framework.define(spec("Tensor t", score="sin(t[j]) + 2 * cos(t[j])")).mine
    inputs = qkv(1, 20, 300, 1, 1, 16, dtype)
    angles = (normal(300) * 10.0 ** np.linspace(-3, 15, 300)).astype(dtype)
    assert_results_close(run(CPU, op, **inputs, t=angles), reference(op, **inputs, t=angles))


def chosen_mask(chosen, queries, keys, block, rows):
    lists = chosen[:, :, np.arange(queries) // rows, None, :]
    return (lists == (np.arange(keys) // block)[:, None]).any(axis=4)


@pytest.mark.parametrize(
    ("queries", "block", "rows", "count"), [(130, 64, 64, 2), (70, 24, 1, 19), (2, 32, 1, 3)]
)
def test_chosen_blocks_equal_their_dense_mask(target, queries, block, rows, count):
    inputs, grad = qkv(2, queries, 330, 2, 1, 16), normal(2, queries, 2, 16, seed=9)
    shape = (2, 2, -(-queries // rows), count)
    chosen = np.random.default_rng(0).integers(-1, 330 // block + count, shape)
    op, wrt = example("top_k_blocks"), ["query", "key", "value"]
    found = run(target, op, None, grad, **inputs, chosen=chosen, block=block, rows=rows)
    mask = chosen_mask(chosen, queries, 330, block, rows)
    assert_results_close(found, reference(framework.attention, grad, wrt, **inputs, mask=mask))


def test_blocks_that_no_row_chose_are_never_read(target):
    """NaN would spoil a tile that was computed and then masked. The block lies between two."""
    inputs, chosen = qkv(1, 70, 640, 1, 1, 16), np.tile([4, -1, 0], (1, 1, 70, 1))
    inputs["value"][:, 128:512] = np.nan
    found = run(target, example("top_k_blocks"), **inputs, chosen=chosen, block=128)
    assert np.isfinite(found["out"]).all()


def test_a_row_with_no_list_is_a_bad_index():
    inputs, chosen = qkv(1, 70, 70, 1, 1, 16), np.zeros((1, 1, 9, 1), int)
    assert_bad_rows(CPU, example("top_k_blocks"), "math", 0, "chosen.* 9", **inputs, chosen=chosen)
    with pytest.raises(ValueError, match="indexed by r on axis 0, so that size must be 70 or more"):
        on_math(spec("IntArray t", keep="j in t[r]"), **inputs, t=chosen[0, 0])


def test_decoding_with_chosen_blocks_builds_one_program(builds):
    op, inputs = example("top_k_blocks"), qkv(1, 1, 256, 2, 1, 16)
    for length in range(200, 204):
        key, value = (inputs[name][:, :length] for name in ("key", "value"))
        op(inputs["query"], key, value, np.array([[[[0, 3]], [[1, 2]]]]))
    assert builds == ["top_k_block_attention"]


def test_neighbourhoods_keep_their_size_at_the_edges():
    inputs, (y, x) = qkv(1, 42, 42, 1, 1, 8), np.divmod(np.arange(42), 7)
    near = [abs(np.clip(z, 1, n - 2)[:, None] - z) <= 1 for z, n in ((y, 6), (x, 7))]
    assert ((near[0] & near[1]).sum(axis=1) == 9).all()
    found = run(CPU, example("neighbourhood_2d"), "math", **inputs, height=6, width=7, radius=1)
    assert_results_close(found, dense(inputs, near[0] & near[1]))


def test_an_argument_called_r_keeps_its_meaning():
    inputs = qkv(1, 9, 9, 1, 1, 8)
    found = on_math(spec("int r", keep="abs(i - j) <= r"), **inputs, r=2)
    assert_results_close(found, reference(framework.attention, **inputs, window=2))


def test_a_named_value_is_read_only_where_it_is_used():
    text = spec(
        "Tensor t, float gain = None",
        let="{bias : 't[j]', scaled : score * gain}",
        score="[scaled, score + (bias if j < 4 else 0)]",
    )
    inputs, table = qkv(1, 3, 9, 1, 1, 8), normal(4)
    assert_results_close(on_math(text, **inputs, t=table), dense(inputs, np.pad(table, (0, 5))))


def test_doubling_names_cost_their_count():
    names = "".join(f"\n    x{n + 1} : max(x{n}, x{n})" for n in range(31))
    text, inputs = spec(let=f"\n    x0 : score{names}", score="x31"), qkv(1, 3, 9, 1, 1, 8)
    assert_results_close(on_math(text, **inputs), dense(inputs, None))


@pytest.mark.parametrize(
    ("args", "keys", "message"),
    [
        ("", {"let": "\n    x : y\n    y : 1", "score": "x"}, "4: .*'y' is used before"),
        ("", {"let": "{x : x + 1}", "score": "x"}, "3: .*'x' is used before"),
        ("", {"let": "{i : 1}", "score": "i"}, "3: 'i' is already"),
        ("int n", {"let": "{n : 1}", "score": "n"}, "3: 'n' is already"),
        ("", {"let": "{x : 1}", "score": "'x[0]'"}, "4: .*named value"),
        ("", {"let": "x = 1", "score": "x"}, "3: expected `key : value`"),
        ("", {"let": "{x : 1}"}, "3: .*neither"),
        ("Tensor t", {"keep": "t[j]"}, "3: .*BoolArray"),
        ("Tensor t", {"keep": "j in t"}, "3: .*searches an IntArray"),
        ("IntArray t", {"keep": "j / 2 in t"}, "3: .*must be an integer"),
        ("IntArray t", {"keep": "j in t[b, h, r, 0]"}, "3: .*up to 3 indices"),
        ("IntArray t", {"keep": "j in t[b] and t[b] > 0"}, "3: .*different numbers"),
        ("IntArray t", {"keep": "0 < j in t"}, "3: .*chain"),
    ],
    ids=str,
)
def test_misuse_is_refused_with_its_line(args, keys, message):
    with pytest.raises(ValueError, match=f"<spec>:{message}"):
        framework.define(spec(args, **keys))

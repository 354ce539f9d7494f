"""Expressions at their edges: attention's own tensors, bad indices, wrap-around and great depth."""

import numpy as np
import pytest

import framework
from codegen.parse import parse
from codegen.source import SpecError
from framework.testing import CPU
from tests.support import assert_results_close, check, normal, qkv, reference, run

BACKENDS = ("mem_efficient", "math")


def spec(args="", **expressions):
    lines = [f"  {key} : {text}" for key, text in expressions.items()]
    first = f"- op : mine\n  args : (Tensor query, Tensor key, Tensor value, {args})"
    return "\n".join([first, *lines, ""])


def dense(inputs, mask, grad=None):
    return reference(framework.attention, grad, **inputs, mask=mask)


@pytest.mark.parametrize("backend", BACKENDS)
def test_attentions_own_tensors_get_the_sum_of_both_uses(generate, target, backend):
    text = (
        "score + key[b, j, h, 0] * query[b, i, h, 1] + value[b, j, h, 2] * sinks[h]"
        " + mask[i, j] / 2"
    )
    op = generate(spec("Tensor mask = None, Tensor sinks = None", score=text)).mine
    inputs = qkv(2, 70, 70, 2, 2, 16) | {"mask": normal(70, 70), "sinks": normal(2)}
    grad = normal(2, 70, 2, 16, seed=9)

    q0, k0, v0 = (
        inputs[name][..., n].transpose(0, 2, 1).astype(float)
        for name, n in (("query", 1), ("key", 0), ("value", 2))
    )
    sinks = inputs["sinks"][:, None]
    bias = q0[..., None] * k0[:, :, None] + (v0 * sinks)[:, :, None] + 1.5 * inputs["mask"]
    expected = reference(framework.attention, grad, **inputs | {"mask": bias})
    scores = expected["mask"]
    expected["query"][..., 1] += np.einsum("bhij,bhj->bih", scores, k0)
    expected["key"][..., 0] += np.einsum("bhij,bhi->bjh", scores, q0)
    expected["value"][..., 2] += np.einsum("bhij,h->bjh", scores, inputs["sinks"])
    expected["sinks"] += np.einsum("bhij,bhj->h", scores, v0)
    expected["mask"] = 1.5 * scores.sum(axis=(0, 1))

    assert_results_close(run(target, op, backend, grad, **inputs), expected)
    only = run(target, op, backend, grad, ["key"], **inputs)
    assert_results_close(only, {name: expected[name] for name in ("out", "key")})


WINDOWS = spec(
    "Tensor table, int reach = 6, bool causal = false, Tensor mask = None, IntArray kv_lens = None",
    score="score + table[i // 7 - j // 7 + reach, i % 7 - j % 7 + 6]",
)


def assert_bad_rows(target, op, backend, rows, match, **inputs):
    """An error on the host, each time. On a GPU, NaN in exactly the `rows` of `[B, Sq]`."""
    for _ in range(3):
        if target is CPU:
            with pytest.raises(ValueError, match=match):
                run(target, op, backend, **inputs)
        else:
            out = run(target, op, backend, **inputs)["out"]
            assert (np.isnan(out) == np.asarray(rows)[..., None, None]).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_table_that_is_too_small_is_a_bad_index(generate, target, backend):
    op, inputs, (i, j) = generate(WINDOWS).mine, qkv(1, 49, 49, 2, 2, 16), np.ogrid[:49, :49]
    down, across, table = i // 7 - j // 7 + 6, i % 7 - j % 7 + 6, normal(13, 13)
    found = run(target, op, backend, **inputs, table=table)
    assert_results_close(found, dense(inputs, table[down, across]))

    match = r"mine: table has shape \(7, 7\).* axis 1 .* gives 7 at b=0, h=0, i=1, j=0.*min\(max"
    assert_bad_rows(target, op, backend, np.arange(49) > 0, match, **inputs, table=table[:7, :7])


def test_only_visible_keys_can_have_bad_indices(generate, target):
    op, inputs, (i, j) = generate(WINDOWS).mine, qkv(1, 49, 49, 2, 2, 16), np.ogrid[:49, :49]
    inputs |= {"table": normal(7, 13), "reach": 0}
    bias = inputs["table"][i // 7 - j // 7, i % 7 - j % 7 + 6]
    expected = dense(qkv(1, 49, 49, 2, 2, 16), np.where(j <= i, bias, -np.inf))["out"]
    found = check(target, op, **inputs, causal=True)
    assert_results_close({"out": found["out"]}, {"out": expected})
    assert_bad_rows(target, op, None, np.arange(49) < 42, "gives -1", **inputs)
    if target is CPU:
        assert_results_close(run(target, op, **inputs, mask=j <= i), {"out": expected})
        inputs["query"][0, 3] = np.nan  # which is no index's fault
        out = op(**inputs, causal=True)
        assert np.isnan(out).any(axis=(0, 2, 3)).nonzero()[0].tolist() == [3]


def test_a_bad_index_in_keep_shows_even_where_it_would_hide(generate, target):
    op = generate(spec("IntArray ids, IntArray seen", keep="seen[ids[j]] == i % 2")).mine
    inputs, ids, seen = qkv(1, 20, 200, 1, 1, 16), np.arange(200) // 64, np.array([0, 1, 7, 7])
    mask = seen[ids] == np.arange(180, 200)[:, None] % 2
    assert_results_close(run(target, op, **inputs, ids=ids, seen=seen), dense(inputs, mask))
    assert_bad_rows(target, op, None, True, "seen .* gives 3", **inputs, ids=ids, seen=seen[:3])


@pytest.mark.parametrize(
    ("expressions", "is_bad"),
    [
        ({"score": "score + c[h, -1]"}, True),
        ({"score": "score + c[h + 1, 0]"}, True),
        ({"score": "score + c[h, int(score * 99)]"}, True),
        ({"score": "score + c[h, min(max(int(score * 99), 0), 3)]"}, False),
        ({"score": "score + (c[h, j] if j < 4 else 0)"}, False),
        ({"score": "score + where(j < 5, c[h, j], 0)"}, True),
        ({"score": "score + c[h, j]", "keep": "j < 4"}, False),
        ({"score": "score + c[h, j]", "keep": "j < 4 and score < 99"}, False),
        ({"keep": "j > 3 or c[h, j] > 0"}, False),
        ({"keep": "c[h, j + 0] > 0 or j > 3"}, True),
        ({"keep": "not (c[h, j + 0] > 0 or j > 3)"}, False),
    ],
    ids=str,
)
def test_an_index_counts_in_the_branch_that_is_taken(generate, expressions, is_bad):
    op, inputs = generate(spec("Tensor c", **expressions)).mine, qkv(1, 3, 9, 2, 2, 8)
    if is_bad:
        assert_bad_rows(CPU, op, "math", True, "c has shape", **inputs, c=normal(2, 4))
    else:
        assert np.isfinite(run(CPU, op, "math", **inputs, c=normal(2, 4))["out"]).all()


def test_integers_wrap_around_alike_in_tiles_and_in_elements(generate, target):
    keep = (
        "(i * 1000003 + j) * 2862933555777941757 > 0 and j + n + n < 0"
        " or where(j % 9 == 0, 100000, 0) * 100000 == 10000000000"
    )
    op, (i, j) = generate(spec("int n", keep=keep)).mine, np.ogrid[:200, :200]
    inputs, n = qkv(1, 200, 200, 1, 1, 16), 2**62 - 20
    mask = ((i * 1000003 + j) * 2862933555777941757 > 0) & (j + n + n < 0) | (j % 9 == 0)
    for backend in BACKENDS:
        assert_results_close(run(target, op, backend, **inputs, n=n), dense(inputs, mask))


def nested(function, depth, inner="score"):
    return f"{function}(" * depth + inner + ")" * depth


def test_specs_at_the_limits_run(generate, target):
    steps = [nested("abs", 22), *[nested("tanh", 20)] * 6]
    chain = "<=".join(["0", *["j"] * 239, "i"])
    op = generate(spec(score=f"[{', '.join(steps)}]", keep=chain)).mine
    inputs, grad = qkv(1, 20, 20, 1, 1, 16), normal(1, 20, 1, 16, seed=9)
    found = run(target, op, None, grad, **inputs)
    assert_results_close(found, reference(op, grad, **inputs))

    q, k, v = (x[0, :, 0].astype(float) for x in inputs.values())
    score, slope = abs(q @ k.T / 4), np.sign(q @ k.T) / 4
    for _ in range(120):
        score = np.tanh(score)
        slope *= 1 - score**2
    weights = np.tril(np.exp(score))
    weights /= weights.sum(axis=1, keepdims=True)
    products = grad[0, :, 0] @ v.T
    score_grad = weights * (products - (weights * products).sum(axis=1, keepdims=True)) * slope
    expected = {"out": weights @ v, "query": score_grad @ k}
    assert_results_close({name: found[name][0, :, 0] for name in expected}, expected)


@pytest.mark.parametrize(
    "name", ["out", "lse", "softmax_state", "seed_offset", "fixed_seed_offset"]
)
def test_a_name_that_attention_takes_is_refused(tmp_path, name):
    path = tmp_path / "spec.yaml"
    path.write_text(spec(f"float {name}, float dropout_p", score=f"score * {name}"))
    with pytest.raises(SpecError, match=rf"spec.yaml:2: the name '{name}' is taken.*rename"):
        parse(path)


def test_the_sign_of_an_earlier_calls_zero_does_not_matter(generate):
    inputs, outs = qkv(1, 3, 4, 2, 2, 8), []
    for zeros in ((0.0, -0.0), (-0.0,)):
        op = generate(spec("float z", score="score * tanh(1 / z)")).mine
        outs.append([run(CPU, op, "math", **inputs, z=zero)["out"] for zero in zeros][-1])
    np.testing.assert_array_equal(*outs)


def test_a_step_may_drop_the_ones_before_it(generate):
    steps = "['score + a[h]', 'c[h] * j']"
    op, inputs = (
        generate(spec("Tensor a, Tensor c = None", score=steps)).mine,
        qkv(1, 3, 4, 2, 2, 8),
    )
    found = check(CPU, op, "math", **inputs, a=normal(2), c=normal(2, seed=1))
    assert found["c"].all() and not found["a"].any()

"""Score and keep expressions, from YAML to every backend."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import framework
from codegen.parse import parse
from codegen.source import SpecError
from framework import scaled_dot_product_attention as sdpa
from framework.base.devices import CPU
from framework.base.dtypes import FLOAT16, FLOAT32, FLOAT64
from framework.base.hooks import BoundHook
from framework.kernels import guards
from framework.kernels.lowering.problem import Problem
from framework.kernels.math.hooks import ArrayHook
from framework.testing import opcheck
from tests.support import ROOT, assert_results_close, check, normal, qkv, reference

EXAMPLES = ROOT / "examples/variants"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_examples_are_short_and_pass_opcheck(generate, path, target):
    assert len(path.read_text().splitlines()) < 25
    module = generate(path.read_bytes())
    dtypes = [FLOAT32, FLOAT64] if target.name == "cpu" else [FLOAT16]
    assert opcheck(getattr(module, module.__all__[0]), [target], dtypes)


def test_examples_equal_their_dense_masks(generate):
    module = generate(b"\n".join(path.read_bytes() for path in EXAMPLES.glob("*.yaml")))
    inputs, (i, j) = qkv(2, 300, 300, 2, 2, 16), np.ogrid[:300, :300]
    bias, prefix = normal(2, 65), np.array([100, 7])
    document = np.array([np.arange(300) // 130, np.arange(300) % 2]) + 2**40
    for op, extra, mask in [
        (
            module.relative_bias_attention,
            {"bias": bias, "reach": 32},
            bias[:, np.clip(j - i, -32, 32) + 32],
        ),
        (
            module.prefix_lm_attention,
            {"prefix_length": prefix},
            (j <= i) | (j < prefix[:, None, None, None]),
        ),
        (
            module.document_attention,
            {"document": document},
            (document[:, i] == document[:, j])[:, None],
        ),
    ]:
        assert_results_close(
            {"out": op(**inputs, **extra)}, reference(sdpa, **inputs, attn_mask=mask)
        )


def test_hidden_tiles_are_never_read(generate):
    """NaN would spoil a tile that was computed and then masked."""
    op = generate((EXAMPLES / "document_mask.yaml").read_bytes()).document_attention
    inputs = qkv(1, 256, 256, 1, 1, 16)
    inputs["value"][:, 128:] = np.nan
    assert np.isfinite(op(**inputs, document=[np.arange(256) // 128])[:, :128]).all()


EVERYTHING = """
- op : everything
  args : (Tensor query, Tensor key, Tensor value, Tensor table, IntArray codes, Tensor gate,
          float gain = 0.5, int period = 7, bool flip = true)
  score :
    - tanh(score) * table[h, (j * 3 - i) % period] + sqrt(abs(score) + 1) / exp(gain)
    - max(score, -0.25) + log(1 + min(i, j)) * 2 ** (-(h + 1) / 2) + floor(j / 4) * 0.125
    - (score ** 2 if flip and codes[j // 2] > 1 else -score) + table[0, int(i / 8) - 1]
  keep :
    - (i - j) // -3 != 2 and gate[b, j] > -1 and j % 0 == 0
    - score < 9
"""


def test_every_construct_agrees_with_numpy(generate, target):
    op = generate(EVERYTHING).everything
    inputs = qkv(2, 70, 80, 2, 1, 16)
    table, codes, gate = normal(2, 9), np.arange(40) % 4, normal(2, 80)
    found = check(target, op, **inputs, table=table, codes=codes, gate=gate)
    assert list(found) == ["out", "query", "key", "value", "table"]

    q, k, v = (x.astype(float) for x in inputs.values())
    h, i, j = np.ogrid[:2, 10:80, :80]
    s = np.einsum("bihd,bjd->bhij", q, k[:, :, 0]) / 4
    s = np.tanh(s) * table[h, (j * 3 - i) % 7] + np.sqrt(abs(s) + 1) / np.exp(0.5)
    s = np.maximum(s, -0.25) + np.log(1 + np.minimum(i, j)) * 2 ** (-(h + 1) / 2) + j // 4 * 0.125
    s = np.where(codes[j // 2] > 1, s**2, -s) + table[0, i // 8 - 1]
    weights = np.exp(
        np.where(((i - j) // -3 != 2) & (gate[:, None, None] > -1) & (s < 9), s, -np.inf)
    )
    expected = np.einsum("bhij,bjd->bihd", weights / weights.sum(3, keepdims=True), v[:, :, 0])
    assert_results_close({"out": found["out"]}, {"out": expected})


INTEGERS = st.recursive(
    st.sampled_from(
        ["i", "j", "h", "n", "3", "-2", "0", str(2**62 - 1), "n * 2862933555777941757"]
    ),
    lambda x: (
        st.builds("({} {} {})".format, x, st.sampled_from(["+", "-", "*", "//", "%"]), x)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), x, x)
        | st.builds(str.format, st.sampled_from(["abs({})", "t[{}]", "int({} / 2)"]), x)
        | st.builds("({} if {} < j else {})".format, x, x, x)
    ),
    max_leaves=5,
)
CONDITIONS = st.recursive(
    st.builds(
        "{} {} {}".format,
        INTEGERS,
        st.sampled_from(["<", "<=", "==", "!=", ">"]),
        INTEGERS | st.just("2.5"),
    )
    | st.builds(str.format, st.sampled_from(["{} in t", "{} not in t", "t[{}]"]), INTEGERS),
    lambda x: st.builds("({} {} {})".format, x, st.sampled_from(["and", "or", "and not"]), x),
    max_leaves=3,
)


def hook_of(tmp_path_factory, keep):
    path = tmp_path_factory.getbasetemp() / "bounds.yaml"
    args = "(Tensor query, Tensor key, Tensor value, IntArray t, int n)"
    path.write_text(f"- op : mine\n  args : {args}\n  keep : {keep}\n")
    try:
        return parse(path)[0].variant.hooks[0][1]
    except SpecError as error:
        assume("within +-2**62" not in str(error))  # two literals, folded
        raise


@settings(max_examples=150)
@given(condition=CONDITIONS, n=st.integers(-4, 4), data=st.data())
def test_tile_bounds_never_contradict_the_expression(tmp_path_factory, condition, n, data):
    code = hook_of(tmp_path_factory, f"({condition}) and t[0] + n < 99")
    table = np.array([3, -1, 0, 0, 7, 2, 2, -5])
    ends = {v: sorted(data.draw(st.tuples(*[st.integers(-6, 12)] * 2))) for v in "hij"}
    grids = np.ix_(*(range(low, high + 1) for low, high in ends.values()))
    hook = ArrayHook(
        BoundHook(code, (), (n,), (table,)), CPU, FLOAT64, **dict(zip("hij", grids, strict=True))
    )

    def box(tensor, low, high):
        return tensor[np.clip(low, 0, 7) : np.clip(high, 0, 7) + 1]

    corners = {
        f"{v}_{side}": end for v in ends for side, end in zip(("lo", "hi"), ends[v], strict=True)
    }
    with np.errstate(all="ignore"):
        kept = np.asarray(hook.run(code.keep)[0])
        some, every = hook.run(
            code.bounds,
            lowest=lambda *a: box(*a).min(),
            highest=lambda *a: box(*a).max(),
            some_among=lambda t, low, high: ((low <= t) & (t <= high)).any(),
            all_among=lambda t, low, high: (
                len({x for x in t if low <= x <= high}) == int(high) - int(low) + 1
            ),
            **corners,
        )
    assert some or not kept.any()
    assert not every or kept.all()


@settings(max_examples=100)
@given(index=INTEGERS, n=st.integers(-4, 4), offset=st.integers(-2, 3))
def test_indices_go_unchecked_only_if_none_is_bad(tmp_path_factory, index, n, offset):
    code = hook_of(tmp_path_factory, f"t[{index}] + n < 99")
    x, table = np.zeros((1, 3, 2, 1)), np.array([3, -1, 0, 0, 7, 2, 2, -5])
    problem = Problem(x, x, x, x, 1.0, offset=offset, hook=BoundHook(code, (), (n,), (table,)))
    assume(code.guard is not None)
    grids = dict(zip("hij", np.ix_(range(2), range(offset, offset + 3), range(3)), strict=True))
    with np.errstate(all="ignore"):
        bad = ArrayHook(problem.hook, CPU, FLOAT64, **grids).run(code.guard.fault)[0]
    assert guards.guarded(problem) is not problem or not np.any(bad)


def test_the_examples_run_unchecked(generate, monkeypatch):
    module = generate(b"\n".join(path.read_bytes() for path in EXAMPLES.glob("*.yaml")))
    monkeypatch.setattr(guards, "_checking", pytest.fail)
    inputs = qkv(2, 5, 9, 2, 2, 8)
    with framework.sdpa_kernel("math"):
        module.relative_bias_attention(**inputs, bias=normal(2, 5), reach=2)
        module.document_attention(**inputs, document=np.zeros((2, 9), int))
        framework.flashmask_attention(*inputs.values(), np.zeros((1, 1, 9, 4), int))


def test_an_outside_op_works_with_the_public_tools(generate):
    op = generate((EXAMPLES / "prefix_lm.yaml").read_bytes()).prefix_lm_attention
    meta = framework.MetaTensor((None, 8, 2, 264), "float16")
    assert framework.infer_meta(op, meta, meta, meta, [3]) == meta
    assert framework.explain(op, meta, meta, meta, [3]).backend == "mem_efficient"

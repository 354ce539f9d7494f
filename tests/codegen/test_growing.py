"""`kernel.growing`: one program for a cache of many lengths, only where that is right."""

import re

import numpy as np
import pytest

import framework
from codegen.parse import parse
from codegen.source import SpecError
from framework.runtime import programs
from framework.testing import assert_close
from tests.support import ROOT

VARIANT = "- op : mine\n  args : (Tensor query, Tensor key, Tensor value{})\n  score : {}\n"
CLAMPED, TABLE = "score + t[min(i - j, 9)] + t[min(i - 90, 9)]", np.arange(10.0) % 3
SPEC = """\
- op : pooled
  args : (Tensor query, Tensor key)
  output : Tensor(out)
  infer_meta : {func : pooling.infer}
  kernel :
    growing : {key : 1}
    func : {device : cpu, run : pooling.forward}
"""
SOURCE = """\
def infer(query, key):
    return query
def forward(query, key, out):
    out[...] = query + key.sum(axis=1, keepdims=True)
"""


@pytest.fixture
def builds(monkeypatch):
    """The requests for which a program has been built."""
    found, built = [], programs.built
    monkeypatch.setattr(programs, "built", lambda *args: found.append(args) or built(*args))
    return found


def steps(lengths):
    rng = np.random.default_rng(0)
    for length in lengths:
        yield [rng.standard_normal((1, n, 2, 16), np.float32) for n in (1, length, length)]


def parsed(tmp_path, text):
    (tmp_path / "spec.yaml").write_text(text, "utf-8")
    return parse(tmp_path / "spec.yaml")


def test_a_variant_keeps_its_program_as_the_cache_grows(generate, builds):
    op = generate(VARIANT.format(", Tensor t", CLAMPED)).mine
    calls = [(*step, TABLE) for step in steps(range(97, 103))]
    found = [op(*call) for call in calls]
    assert len(builds) == 1
    with framework.sdpa_kernel("math"):
        for call, out in zip(calls, found, strict=True):
            assert_close(out, op(*call), 2e-6)


def test_an_index_that_is_bad_only_for_shorter_caches_is_found(generate):
    op = generate(VARIANT.format(", Tensor t", CLAMPED)).mine
    good, bad = steps([91, 90])
    assert op.op.growing
    assert np.isfinite(op(*good, TABLE)).all()
    with pytest.raises(ValueError, match="-1"):
        op(*bad, TABLE)


@pytest.mark.parametrize(
    ("args", "score", "growing"),
    [
        ("", "score * 2", {"key": 1, "value": 1}),
        (", Tensor t, Tensor mask = None", "score + t[h]", {"key": 1, "value": 1, "mask": 3}),
        (", Tensor t", "score + t[j]", {}),
        (", Tensor t", "score + t[b, i]", {}),
        ("", "score + key[b, 0, 0, 0]", {}),
    ],
)
def test_what_a_variant_inherits(tmp_path, args, score, growing):
    assert dict(parsed(tmp_path, VARIANT.format(args, score))[0].growing) == growing


def test_an_outside_kernel_gets_each_length(generate, beside, builds):
    beside("pooling", SOURCE)
    op = generate(SPEC).pooled
    for query, key, _ in steps(range(97, 103)):
        np.testing.assert_array_equal(op(query, key), query + key.sum(axis=1, keepdims=True))
    assert len(builds) == 1


def test_a_kernel_that_builds_hands_a_growing_view_to_another_op(generate, beside, builds):
    forward = (
        "def forward(program, query, key, out):\n"
        "    program.op('attention', 'flash', query=query, key=key, value=key, out=out)\n"
    )
    beside("pooling", SOURCE[: SOURCE.index("def forward")] + forward)
    op = generate(SPEC.replace("forward}", "forward, builds : true}")).pooled
    found = [op(query, key) for query, key, _ in steps(range(97, 103))]
    assert len(builds) == 1
    with framework.sdpa_kernel("math"):
        for (query, key, _), out in zip(steps(range(97, 103)), found, strict=True):
            assert_close(out, framework.attention(query, key, key), 2e-6)


def test_an_output_that_grows_is_refused(generate, beside):
    beside("pooling", SOURCE.replace("return query", "return key"))
    with pytest.raises(ValueError, match="pooled: the shape of out depends on an axis in `growi"):
        generate(SPEC).pooled(*next(steps([97]))[:2])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{key : 1, value : 1}", "{kye : 1}", "did you mean 'key'"),
        ("{key : 1, value : 1}", "{fixed_seed_offset : 0}", "unknown key"),
        ("{key : 1, value : 1}", "{key : 4}", "from 0 to 3; found 4"),
        ("{key : 1, value : 1}", "{key : one}", "expected int"),
        ("{key : 1, value : 1}", "{query : 1}", "it is the data_type"),
        ("{key : 1, value : 1}", "{key : 2, value : 2}", "what grows is {'key': 1, 'value': 1}"),
        (", attn_mask : 3}", "}", "'attn_mask': 3}"),
        ("alibi_slopes[h]", "alibi_slopes[j]", "'alibi_slopes' is checked against"),
        (
            "attention.variable_length\n",
            "attention.variable_length\n    growing : {key : 2}\n",
            "exact",
        ),
    ],
)
def test_faults(tmp_path, old, new, cause):
    spec = (ROOT / "ops.yaml").read_text("utf-8")
    with pytest.raises(SpecError, match=rf"spec\.yaml:\d+: .*{re.escape(cause)}"):
        parsed(tmp_path, spec.replace(old, new))

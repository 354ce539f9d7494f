"""What users wrote for 0.2.0, or copied from it. The samples are that version's own files."""

import runpy
import sys

import numpy as np
import pytest

import framework
from codegen import emit_python
from codegen.parse import parse
from framework import generated
from framework.testing import CPU, Case, assert_close, opcheck
from tests.support import ROOT

RELEASED = ROOT / "tests/samples/0.2.0"
SPEC = (RELEASED / "ops.yaml").read_text("utf-8")


def paths(op):
    sides = [op.kernels, *([op.backward.kernels] if op.backward else [])]
    return op.kernels.lower, [{kernel.run for kernel in side.choices} for side in sides]


def test_every_op_of_the_released_spec_runs_as_the_built_in_one(generate):
    ops = generate(SPEC)
    assert len(ops.__all__) == 15
    for name in ops.__all__:
        old, new = getattr(ops, name).op, getattr(framework, name).op
        assert paths(old) == paths(new)
        for backend in ("flash", "math"):
            theirs, ours = (
                Case(op, old.samples[0], name, CPU, backend, np.dtype("float32"))
                for op in (old, new)
            )
            np.testing.assert_equal(theirs.forward(ours.kwargs()), ours.forward(ours.kwargs()))
            if old.backward:
                given = ours.kwargs(), theirs.output_grads()
                np.testing.assert_equal(theirs.backward(*given), ours.backward(*given))


def test_full_paths_are_renamed_too(tmp_path):
    full = SPEC.replace("run : ", "run : framework.kernels.")
    (tmp_path / "full.yaml").write_text(full.replace("lower : ", "lower : framework.kernels."))
    assert parse(tmp_path / "full.yaml") == parse(RELEASED / "ops.yaml")


def test_the_released_outside_package_runs(generate, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    before = set(sys.modules)
    try:
        ops = generate((RELEASED / "linear_attention/ops.yaml").read_bytes())
        assert opcheck(ops.linear_attention, [CPU], ["float64"]) == 3
        assert RELEASED in type(RELEASED)(sys.modules["linear_attention"].__file__).parents
    finally:
        for name in set(sys.modules) - before:
            if name.startswith("linear_attention"):
                del sys.modules[name]


HEADS_FIRST = """\
- op : heads_first
  args : (Tensor query, Tensor key, Tensor value)
  output : Tensor(out), Tensor(state)
  intermediate : state
  infer_meta : {func : lowering.infer}
  kernel :
    lower : lowering.sdpa
    func :
      - {device : cpu, backend : flash, run : cpu.attention.forward}
      - {device : cpu, backend : math, run : math.attention.forward}
  backward : heads_first_grad
  samples : [{query : [2, 2, 37, 16], key : [2, 2, 43, 16], value : [2, 2, 43, 16]}]
- backward_op : heads_first_grad
  forward : heads_first
  output : Tensor(query_grad), Tensor(key_grad), Tensor(value_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func :
      - {device : cpu, backend : flash, run : cpu.attention.backward}
      - {device : cpu, backend : math, run : math.attention.backward}
"""
LOWERING = """\
import numpy as np
from framework import MetaTensor
from framework.dtypes import ACCUMULATOR
from framework.kernels.lowering import Problem

def infer(q, k, v):
    return q, MetaTensor((*q.shape[:3], 2), ACCUMULATOR[q.dtype])

def sdpa(q, k, v, out, state):
    return Problem(*(np.swapaxes(x, 1, 2) for x in (q, k, v, out)), 0.25, state)
"""


def test_an_outside_lowering_gets_arrays_and_comes_before_an_earlier_name(generate, beside):
    beside("lowering", LOWERING)
    op = generate(HEADS_FIRST).heads_first
    assert opcheck(op, [CPU], ["float32"]) == 2
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 2, 16), np.float32)
    found = op(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)
    assert_close(found, framework.attention(q, k, v), 2e-6)


def test_an_outside_lowering_may_build(generate, beside):
    source = LOWERING.replace("sdpa(q", "sdpa(program, q").replace("np.swapaxes(x, ", "x.swapaxes(")
    beside("lowering", source)
    op = generate(HEADS_FIRST.replace("lowering.sdpa", "{func : lowering.sdpa, builds : true}"))
    assert opcheck(op.heads_first, [CPU], ["float32"]) == 2
    query = np.ones((1, 2, 9, 16), np.float32)
    assert "Python" not in str(framework.explain(op.heads_first, query, query, query).program)


def test_an_outside_kernel_gets_arrays_from_a_built_in_lowering(generate, beside):
    beside("mine", "def forward(problem):\n    problem.out[...] = problem.value.mean(1)[:, None]\n")
    ops = generate(SPEC.replace("cpu.attention.forward", "mine.forward"))
    for length in (40, 41):
        q, v = np.zeros((1, 1, 2, 8)), np.random.default_rng(0).standard_normal((1, length, 2, 8))
        found = ops.attention(q, v, v, q_offset=length - 1)
        np.testing.assert_array_equal(found, v.mean(1)[:, None])


def test_a_module_of_0_2_0_asks_to_be_generated_again():
    with pytest.raises(ImportError, match=r"format 1.*generate it again with `python -m framework"):
        runpy.run_path(str(RELEASED / "prefix_lm.py.txt"))


def test_a_module_in_any_other_format_does_too(generate, monkeypatch):
    monkeypatch.setattr(emit_python, "FORMAT", generated.FORMAT + 1)
    with pytest.raises(ImportError, match=r"generated_\d+ was generated by another version"):
        generate((ROOT / "examples/variants/prefix_lm.yaml").read_bytes())

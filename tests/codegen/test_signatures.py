"""A spec's calls, against the signatures of the functions that it names."""

import re

import numpy as np
import pytest

from codegen.parse import parse
from codegen.source import SpecError
from tests.support import ROOT

SPEC = """\
- op : scaled
  args : (Tensor x, float gain = 2.0, float shift = 1.0, str name = None)
  output : Tensor(out)
  infer_meta : {func : mine.infer, param : [x]}
  kernel :
    func : {device : cpu, run : mine.forward}
  backward : scaled_grad
- backward_op : scaled_grad
  forward : scaled
  args : (Tensor out_grad, float gain)
  output : Tensor(x_grad)
  infer_meta : {func : gradient.like_inputs}
  kernel :
    func : {device : cpu, run : mine.backward}
"""
SOURCE = """\
def infer(x):
    return x
def forward(x, gain, shift, out):
    out[...] = x * gain + shift
def backward(out_grad, gain, x_grad):
    x_grad[...] = out_grad * gain
"""
FORWARD = SOURCE[SOURCE.index("def forward") : SOURCE.index("def backward")]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("param : [x]", "param : [x, gain]", 4, "mine.infer would get 2 arguments, not 1"),
        ("def infer(x)", "def infer(x, *, mode)", 4, "would get no 'mode'"),
        ("(x, gain, shift, out)", "(x, gain, shift, out, more)", 6, "would get no 'more'"),
        ("(x, gain, shift, out)", "(x, shift, gain, out)", 6, "would get 'gain' as 'shift'"),
        ("(x, gain, shift, out)", "(x, gain, out, shift=0)", 6, "would get 'shift' as 'out'"),
        ("forward}\n", "forward}\n    param : [x, shift, gain]\n", 6, "'shift' as 'gain'"),
        ("forward}\n", "forward}\n    calls_ops : true\n", 6, "has no parameter 'backend'"),
        ("forward}\n", "forward}\n    lower : mine.infer\n", 7, "would get 4 arguments, not 1"),
        ("forward}", "forward, builds : true}", 6, "called with (program, x, gain, shift, out)"),
        ("mine.forward", "cpu.merge.forward", 6, "would get no 'out'"),
        ("mine.forward", "math.merge.forward, builds : true", 6, "leave out `builds`"),
        ("(out_grad, gain, x_grad)", "(gain, out_grad, x_grad)", 14, "'out_grad' as 'gain'"),
        (
            "  backward :",
            "  unpack : {arg : x, func : mine.backward, into : (bool on)}\n  backward :",
            7,
            "would get no 'gain'",
        ),
    ],
)
def test_a_call_that_would_fail_or_cross_names_is_refused(tmp_path, beside, old, new, line, cause):
    beside("mine", SOURCE.replace(old, new))
    (tmp_path / "spec.yaml").write_text(SPEC.replace(old, new))
    with pytest.raises(SpecError, match=rf"spec\.yaml:{line}: .*{re.escape(cause)}"):
        parse(tmp_path / "spec.yaml")


def test_a_swap_in_the_built_in_spec_is_refused(tmp_path):
    spec = (ROOT / "ops.yaml").read_text("utf-8")
    swapped = spec.replace("dropout_p, training, scale,", "training, dropout_p, scale,", 1)
    (tmp_path / "spec.yaml").write_text(swapped, "utf-8")
    with pytest.raises(SpecError, match=r"paddle\.sdpa would get 'training' as 'dropout_p'"):
        parse(tmp_path / "spec.yaml")


@pytest.mark.parametrize(
    "forward",
    [
        "def forward(a, b, c, d):\n    d[...] = a * b + c\n",
        "def forward(a, x, b, result):\n    result[...] = a * x + b\n",
        "def forward(x, shift, gain, out, /):\n    out[...] = x * shift + gain\n",
        "def forward(x, *rest, unused=0):\n    rest[2][...] = x * rest[0] + rest[1]\n",
        "def forward(x, gain, shift, out, more=0):\n    out[...] = x * gain + shift + more\n",
        FORWARD + "real = forward\n@(lambda _: real)\ndef forward(): ...\n",
        FORWARD + "real = forward\ndef forward(): ...\nif True:\n    forward = real\n",
    ],
    ids=["names", "one name", "by position", "star", "default", "decorated", "bound again"],
)
def test_a_call_that_works_is_accepted(generate, beside, forward):
    beside("mine", SOURCE.replace(FORWARD, forward))
    np.testing.assert_array_equal(generate(SPEC).scaled(np.arange(3.0)), [1, 3, 5])


def test_an_argument_may_be_passed_twice(generate, beside):
    beside("mine", SOURCE.replace(FORWARD, "def forward(a, b, c, d):\n    d[...] = a * b + c\n"))
    op = generate(SPEC.replace("forward}\n", "forward}\n    param : [x, x, shift]\n")).scaled
    np.testing.assert_array_equal(op(np.arange(3.0)), [1, 2, 5])


def test_a_module_is_read_and_not_imported(tmp_path, beside):
    beside("mine", "import not_generated_yet\n" + SOURCE)
    (tmp_path / "spec.yaml").write_text(SPEC)
    assert parse(tmp_path / "spec.yaml")[0].infer_meta.path == "mine:infer"


def test_a_module_of_the_library_hides_no_users_module(tmp_path, beside):
    beside("program", SOURCE)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/spec.yaml").write_text(SPEC.replace("mine.", "program."))
    assert parse(tmp_path / "elsewhere/spec.yaml")[0].kernels.choices[0].run == "program:forward"

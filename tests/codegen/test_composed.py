"""Ops whose kernels add the steps of other ops to their program."""

import numpy as np
import pytest

import framework
from framework.kernels.program import Call
from framework.testing import assert_close, opcheck
from tests.support import ROOT

EXAMPLE = ROOT / "examples/composed"


@pytest.fixture
def prefix_attention(generate, beside):
    beside("prefix", (EXAMPLE / "prefix.py").read_text("utf-8"))
    return generate((EXAMPLE / "ops.yaml").read_bytes()).prefix_attention


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def test_the_example_is_one_list_of_launches(prefix_attention):
    args = normal((2, 5, 4, 16), *[(2, 70, 2, 16)] * 2, *[(2, 9, 2, 16)] * 2)
    program = framework.explain(prefix_attention, *args).program
    assert len(program.steps) == 3
    assert not any(isinstance(step, Call) for step in program.steps)
    assert "Python" not in str(program)
    key, value = (np.concatenate(args[first::2], axis=1) for first in (1, 2))
    with framework.sdpa_kernel("math"):
        expected = framework.attention(args[0], key, value, causal=True, return_lse=True)
    for pair in zip(prefix_attention(*args), expected, strict=True):
        assert_close(*pair, 2e-6)


def test_the_example_passes_opcheck(prefix_attention, target):
    assert opcheck(prefix_attention, [target], ["float32"]) >= 5


SPEC = """\
- op : outer
  args : (Tensor x, IntArray bounds = None)
  output : Tensor(out), Tensor(seed_offset)
  intermediate : seed_offset
  infer_meta : {func : inner.infer, param : [x]}
  kernel :
    func : {device : cpu, run : inner.forward, builds : true}
"""
SOURCE = """\
from framework import MetaTensor
def infer(x):
    return x, MetaTensor([2], "int64")
def forward(program, x, bounds, out, seed_offset):
    qkv = dict(query=x, key=x, value=x)
    {}
"""


@pytest.fixture
def outer(generate, beside):
    def outer(line):
        beside("inner", SOURCE.format(line))
        return generate(SPEC).outer

    return outer


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("op('attention', 'math', **qkv, casual=True)", TypeError, "is named 'casual'"),
        ("op('attention', 'math', **qkv, kv_lens=[3])", TypeError, "kv_lens must be a view"),
        ("op('attention', 'math', **qkv, out=out[:, 1:])", ValueError, r"\(1, 4, 4, 8\), got"),
        ("op('attention', 'math', **qkv, dropout_p=0.5)", ValueError, "give it a seed_offset"),
        ("op_backward('attention', 'math', **qkv, out=out)", ValueError, "forward's softmax_state"),
        (
            "op('fused_bias_dropout_residual_layer_norm', 'math', x=x, residual=x, "
            "out=out.swapaxes(1, 2))",
            ValueError,
            "out must be contiguous",
        ),
    ],
)
def test_a_call_that_kernels_cannot_take_is_refused(outer, call, error, cause):
    with pytest.raises(error, match=cause):
        outer(f"program.{call}")(*normal((1, 4, 4, 8)))


def test_an_inner_op_drops_by_the_outer_ops_seed(outer):
    op = outer(
        "program.op('attention', 'math', **qkv, dropout_p=0.5, out=out, seed_offset=seed_offset)"
    )
    (x,) = normal((1, 4, 4, 8))
    framework.seed(3)
    found = op(x)
    framework.seed(3)
    with framework.sdpa_kernel("math"):
        np.testing.assert_array_equal(found, framework.attention(x, x, x, dropout_p=0.5))


def test_an_inner_ops_zeroed_output_is_zeroed(outer):
    op = outer(
        "program.copy(out, 7); program.op('flash_attn_unpadded', 'flash', **qkv, out=out, scale=1, "
        "cu_seqlens_q=bounds, cu_seqlens_k=bounds, max_seqlen_q=4, max_seqlen_k=4)"
    )
    (x,), bounds = normal((6, 2, 8)), [0, 1, 4]
    expected, _ = framework.flash_attn_unpadded(x, x, x, bounds, bounds, 4, 4, 1)
    assert not expected[4:].any()
    np.testing.assert_array_equal(op(x, bounds), expected)

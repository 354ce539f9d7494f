"""Hooks over several tiles, and every primitive that their programs may use."""

import numpy as np
import pytest

from framework.base import registry
from framework.base.dtypes import FLOAT32, FLOAT64
from framework.base.hooks import BoundHook, Hook, HookTensor, Program
from tests.kernels.cuda.harness import both_backends, check, dropout, make, normal, run

_BUCKET = "minimum(floordiv(absolute((i - j)), int0), 9)"
RELATIVE_BIAS = Hook(
    reals=(),
    ints=("width",),
    tensors=(HookTensor("table", True, ("h", "")),),
    score=Program((("t0", _BUCKET),), ("(score + at(tensor0, h, t0))",)),
    score_grad=Program((("t0", _BUCKET),), ("grad", "grad", "h", "t0")),
    scatters=(0,),
    keep=None,
    bounds=None,
)

DOCUMENTS = Hook(
    reals=(),
    ints=(),
    tensors=(HookTensor("ids", False, ("b", "")),),
    score=None,
    score_grad=None,
    scatters=(),
    keep=Program((), ("(at(tensor0, b, i) == at(tensor0, b, j))",)),
    bounds=Program(
        (
            ("t0", "lowest(tensor0, b, b, i_lo, i_hi)"),
            ("t1", "highest(tensor0, b, b, i_lo, i_hi)"),
            ("t2", "lowest(tensor0, b, b, j_lo, j_hi)"),
            ("t3", "highest(tensor0, b, b, j_lo, j_hi)"),
        ),
        ("both((t0 <= t3), (t2 <= t1))", "both((t1 <= t2), (t3 <= t0))"),
    ),
)

_STEPS = (
    ("t0", "((i - j) * int0)"),
    ("t1", "(mod(t0, (h - 1)) + mod(floordiv(t0, (2 - h)), 5) + mod((j - i), 3))"),
    ("t2", "trunc(where((j == 3), (infinity() - infinity()), (real((i - j)) * real0)))"),
    (
        "t3",
        "(exp(minimum(score, 1)) + log(sqrt((1 + absolute(score)))) + floor((real(j) / real(8))))",
    ),
    (
        "t4",
        "(at(tensor0, (t2 + 2)) + at(tensor1) + where(either((j < 2), false), 0, maximum(0, t3)))",
    ),
    ("t5", "where((trunc(infinity()) == trunc(real(1e30))), tanh(real(t1)), 7)"),
)
EVERY_PRIMITIVE = Hook(
    reals=("factor",),
    ints=("stride",),
    tensors=(HookTensor("table", True, ("",)), HookTensor("scalar", True, ())),
    score=Program(_STEPS, ("(t3 + t4 + t5)",)),
    score_grad=None,
    scatters=(),
    keep=Program((), ("both(true, negate((mod((i + j + b), 4) == 0)))",)),
    bounds=None,
)


@both_backends
def test_softcap_and_alibi_with_everything_else(cuda, xp, backend, dtype):
    hook = registry.lookup("attention").variant.bind(
        softcap=2.0, alibi_slopes=np.array([0.5, 0.1, 0.02, 0], FLOAT32)
    )
    mask = normal((1, 1, 70, 130), FLOAT32)
    mask[..., 7] = -np.inf
    problem = make(dtype, 2, 70, 130, (4, 2), hook=hook, mask=mask, left=90, right=0, offset=None)
    problem.dropout, problem.sinks = dropout(0.2), normal(4, FLOAT32)
    found = check(cuda, xp, backend, problem, ["mask", "sinks", "alibi_slopes"])
    assert not found["value"][:, 7].any(), "the cap must not bring a hidden key back"


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_scatter_to_computed_indices(cuda, xp, dtype):
    hook = BoundHook(RELATIVE_BIAS, (), (6,), (normal((2, 8), dtype),))
    problem = make(dtype, 2, 70, 130, (2, 1), hook=hook)
    first = check(cuda, xp, "tiled", problem, ["table"])["table"]
    assert first.tobytes() == run(cuda, xp, "tiled", problem, ["table"])["table"].tobytes()


@both_backends
def test_bounds_skip_tiles(cuda, xp, backend, dtype):
    ids = np.repeat([0, 1, 2, 3], [128, 128, 30, 14])[None].astype(np.int32)
    problem = make(dtype, 1, 300, 300, hook=BoundHook(DOCUMENTS, (), (), (ids,)))
    clean = check(cuda, xp, backend, problem)
    problem.value[:, 256:] = np.nan
    found = run(cuda, xp, backend, problem)
    assert all(np.array_equal(found[n][:, :256], clean[n][:, :256]) for n in ("out", "key"))


def test_every_primitive(cuda, xp):
    tensors = (normal(6, FLOAT64), np.array(0.5))
    hook = BoundHook(EVERY_PRIMITIVE, (0.37,), (2**33 + 1,), tensors)
    check(cuda, xp, "tiled", make(FLOAT64, 2, 20, 40, (4, 2), hook=hook, offset=-3), None)

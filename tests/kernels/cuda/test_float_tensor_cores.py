"""float32 and float64 on tensor cores keep the accuracy and the special values of plain cores."""

import numpy as np
import pytest

from framework.base.devices import Device, device_of
from framework.base.dtypes import FLOAT32, FLOAT64
from framework.kernels.cuda.attention import launch as attention
from framework.kernels.cuda.host import switches
from framework.kernels.cuda.host.runtime import Kernel, Unit
from framework.runtime.building import OpBuilder
from framework.testing import assert_close
from tests.emulator import EMULATOR
from tests.kernels.cuda.harness import check, dropout, expected, launch_block, make, normal, run

both_dtypes = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)


@pytest.fixture
def dtype():
    return FLOAT32


@pytest.fixture
def switched_on(monkeypatch, xp, dtype):
    if device_of(xp.zeros(1)).capability not in attention.FLOAT_CAPABILITIES[dtype]:
        pytest.skip(f"this GPU keeps {dtype} on plain cores")
    monkeypatch.setenv(switches.UNPROVEN, "1")
    monkeypatch.setenv(switches.HOPPER, "1")  # which must leave these calls alone


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (FLOAT32, (64, 40)),
        (FLOAT32, (130, 90)),
        (FLOAT64, (64, 40)),
        (FLOAT64, (24, 100)),
        (FLOAT64, (70, 130)),
    ],
    ids=str,
)
def test_head_sizes(cuda, xp, switched_on, dtype, sizes):
    check(cuda, xp, "tiled", make(dtype, 1, 70, 70, (2, 1), sizes, right=0))


def test_few_rows_with_a_mask_and_dropout(cuda, xp, switched_on, dtype):
    mask = normal((1, 1, 7, 150), FLOAT32)
    mask[..., 32:70] = -np.inf
    problem = make(dtype, 1, 7, 150, (2, 1), mask=mask, dropout=dropout(0.3))
    check(cuda, xp, "tiled", problem, ["mask"])


@both_dtypes
def test_the_switch_changes_only_the_rounding(cuda, xp, switched_on, monkeypatch, dtype):
    problem = make(dtype, 1, 70, 40, sizes=(64, 40))
    on = check(cuda, xp, "tiled", problem, None)["out"]
    monkeypatch.setenv(switches.UNPROVEN, "0")
    assert not np.array_equal(check(cuda, xp, "tiled", problem, None)["out"], on)


@pytest.mark.parametrize(
    ("capability", "dtypes"), [(75, []), (80, [FLOAT32]), (86, []), (90, [FLOAT32, FLOAT64])]
)
def test_only_fast_tensor_cores_are_used(emulated, monkeypatch, capability, dtypes):
    monkeypatch.setenv(switches.UNPROVEN, "1")
    monkeypatch.setattr(Device, "capability", capability)
    problems = [make(dtype, 1, 1, 1) for dtype in (FLOAT32, FLOAT64)]
    program = OpBuilder(device_of(emulated.zeros(1)), 1, 0)
    chosen = [p.query.dtype for p in problems if attention._tiles_on_tensor_cores(program, p)]
    assert chosen == dtypes


def test_a_long_sum_is_not_biased(cuda, xp, switched_on):
    """Terms of one sign show a bias best. It grows with length, hence a tenth of the tolerance."""
    problem = make(FLOAT32, 1, 7, 8192)
    problem.value += 4
    found = run(cuda, xp, "tiled", problem, None)["out"]
    assert_close(found, expected(problem, None)["out"], 2e-6, "out")


def test_backward_meets_the_same_scores_as_forward(cuda, xp, switched_on):
    """These scores' last place is worth thousands, so any other rounding ruins a weight."""
    problem = make(FLOAT32, 1, 512, 8, sizes=(32, 8))
    problem.query, problem.key = problem.query * 1e5, problem.key * 1e5
    assert_close(run(cuda, xp, "tiled", problem)["value"], expected(problem)["value"], 4e-5, "dV")


def test_infinities_nan_and_the_largest_floats(cuda, xp, switched_on):
    largest = np.finfo(FLOAT32).max
    problem = make(FLOAT32, 5, 70, 40)
    problem.query[..., 0] = 1  # whose low part is zero
    problem.key[0, 3, 0, 0] = -np.inf
    problem.value[1, 3, 0, :2] = np.inf, -np.inf
    problem.value.view(np.uint32)[2, 3, 0, 0] = 0x7F800001  # a NaN only by its last bit
    problem.query[3, ..., 1], problem.key[3, :, 0, 1] = 0, largest
    problem.query[4, ..., 1], problem.key[4, 3, 0, 1] = 2.0**-125, -largest
    with np.errstate(invalid="ignore"):
        wanted = expected(problem, None)["out"]
    found, is_finite = run(cuda, xp, "tiled", problem, None)["out"], np.isfinite(wanted)
    assert is_finite[[0, 3, 4]].all() and (~is_finite).sum() == 3 * 70
    assert np.array_equal(found[~is_finite], wanted[~is_finite], equal_nan=True)
    assert_close(found[is_finite], wanted[is_finite], 2e-5, "out")


# C += A B, for row-major matrices.
ONE_PRODUCT = """
struct Params { const Real *a, *b; Real* c; };

extern "C" __global__ void multiply(const Params p) {
  const int r = lane_index() / 4, t = lane_index() % 4;
  const Real *left = p.a + 8 * r + t, *right = p.b + 8 * t + r;
  Real* out = p.c + 8 * r + 2 * t;
  const Real a[4] = {left[0], left[64], left[4], left[68]}, b[2] = {right[0], right[32]};
  Real c[4] = {out[0], out[1], out[64], out[65]};
  mma(c, a, b);
  out[0] = c[0], out[1] = c[1], out[64] = c[2], out[65] = c[3];
}
"""


def multiply(target, dtype, *matrices):
    a, b, c = (target.to_device(np.array(x, dtype)) for x in matrices)
    unit = Unit("multiply.cu", (("Real", dtype),), (("multiply.cu", ONE_PRODUCT),))
    launch_block(Kernel(unit, "multiply", 32), c, *(x.data.ptr for x in (a, b, c)))
    return target.to_host(c)


@both_dtypes
def test_one_product(cuda, switched_on, dtype):
    """On a GPU, this is where a misread layout shows first."""
    a, b, c = (np.random.default_rng(n).integers(-9, 9, (r, 8)) for n, r in enumerate((16, 8, 16)))
    assert np.array_equal(multiply(cuda, dtype, a, b, c), a @ b + c)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_emulator_cuts_operands_and_sums_toward_zero(emulated, sign):
    ones = np.full((16, 8), sign)
    almost_next_tf32, almost_last_place = 1 + 0.9 * 2**-10, 0.75 * 2**-23
    assert (multiply(EMULATOR, FLOAT32, ones * almost_next_tf32, np.eye(8), 0 * ones) == sign).all()
    assert (multiply(EMULATOR, FLOAT32, ones * almost_last_place, np.eye(8), ones) == sign).all()

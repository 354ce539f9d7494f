"""How close a result must be to float64."""

import numpy as np

from framework.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Tensor

# Relative error in the 2-norm, for unit-normal inputs. Gradients get twice this.
TOLERANCE = {FLOAT16: 3e-3, BFLOAT16: 2e-2, FLOAT32: 2e-5, FLOAT64: 1e-10}


def _norm(x: Tensor) -> float:
    return float(np.square(x).sum()) ** 0.5  # BLAS would leave its threads spinning


def relative_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """Infinite unless both are non-finite in the same way. `floor` is the least divisor."""
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not (
        np.array_equal(actual[~finite], expected[~finite], equal_nan=True)
        and np.isfinite(actual[finite]).all()
    ):
        return float("inf")
    error = _norm(actual[finite] - expected[finite])
    scale = max(_norm(expected[finite]), floor)
    return error and (error / scale if scale else float("inf"))


def assert_close(
    actual: Tensor, expected: Tensor, tolerance: float, label: str = "result", floor: float = 0.0
) -> None:
    error = relative_error(actual, expected, floor)
    if not error <= tolerance:
        raise AssertionError(f"{label}: relative error {error:.3g} is above {tolerance:.3g}")

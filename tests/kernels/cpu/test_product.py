"""The CPU's matrix product, on every layout and on sizes that fit no tile."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from framework.base.dtypes import FLOATS
from framework.kernels.cpu.matmul.launch import matmul
from framework.runtime.adapter import run_on_arrays
from framework.testing import TOLERANCE, assert_close
from tests.kernels.test_stray_writes import Fences
from tests.support import normal

LAYOUTS = {
    "rows": lambda fences, x: fences.copy(x),
    "columns": lambda fences, x: fences.copy(x.T).T,
    "gapped": lambda fences, x: fences.copy(x.repeat(2, 1)[::-1])[::-1, 1::2],
}
sizes, layouts = (
    st.integers(1, 150) | st.sampled_from([1, 4, 7, 16, 64]),
    st.sampled_from([*LAYOUTS]),
)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@settings(max_examples=60)
@given(st.tuples(sizes, sizes, sizes), layouts, layouts, st.booleans())
@example((1100, 33, 70), "rows", "rows", False)
@example((24, 2051, 130), "columns", "columns", True)
@example((1, 1001, 700), "rows", "rows", False)
@example((16, 523, 1301), "gapped", "rows", False)
@example((3, 9001, 70), "rows", "rows", False)
@example((13, 1001, 701), "rows", "columns", False)
@example((52, 1100, 1100), "rows", "rows", False)
def test_products_are_right_and_stay_in_bounds(dtype, shape, left, right, transposed):
    (rows, depth, columns), fences = shape, Fences()
    a, b = normal(rows, depth, dtype=dtype, seed=1), normal(depth, columns, dtype=dtype, seed=2)
    out = (
        fences.empty((columns, rows), dtype).T
        if transposed
        else fences.empty((rows, columns), dtype)
    )
    run_on_arrays(matmul, LAYOUTS[left](fences, a), LAYOUTS[right](fences, b), out)
    fences.check()
    expected = a.astype(np.float64) @ b.astype(np.float64)
    assert_close(out, expected, TOLERANCE[dtype], floor=(depth * out.size) ** 0.5 / 2)

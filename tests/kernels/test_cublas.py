import itertools
import sys

import numpy as np
import pytest

from framework.base.dtypes import FLOATS
from framework.kernels.cuda.host import blas
from framework.runtime.adapter import run_on_arrays
from framework.testing import TOLERANCE, assert_close

# Each gives a view with the shape of `x`, of twice as much memory or less.
LAYOUTS = (
    lambda xp, x: xp.array(x),
    lambda xp, x: xp.array(np.ascontiguousarray(x.swapaxes(-1, -2))).swapaxes(-1, -2),
    lambda xp, x: xp.array(np.concatenate([x, x], -1))[..., x.shape[-1] :],
    lambda xp, x: xp.array(x.repeat(2, -1))[..., ::2],
    lambda xp, x: xp.array(x[::-1])[::-1],
    lambda xp, x: xp.broadcast_to(xp.array(x[..., :1, :]), x.shape),
)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "sizes", [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1), (1, 1, 1), (5, 0, 3), (2, 3, 5, 7, 3)]
)
@pytest.mark.parametrize(
    "target", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_products_of_any_layouts(target, dtype, sizes):
    xp = sys.modules["cupy"]
    (*batch, rows, inner, columns), rng = sizes, np.random.default_rng(0)
    hosts = [
        rng.standard_normal((*batch, *shape)).astype(dtype)
        for shape in ((rows, inner), (inner, columns))
    ]
    for number, layouts in enumerate(itertools.product(LAYOUTS[: 6 if inner else 1], repeat=2)):
        a, b = (layout(xp, x) for layout, x in zip(layouts, hosts, strict=True))
        out = xp.empty((*batch, rows, columns), dtype)
        if number % 2 and not batch:
            out = xp.empty((columns, rows), dtype).T
        if batch or number % 4 == 2:
            blas.matmul_arrays(a, b, out)
        else:
            run_on_arrays(blas.matmul, a, b, out)
        expected = a.get().astype(float) @ b.get().astype(float)
        assert_close(target.to_host(out), expected, TOLERANCE[dtype])

"""A call's answer does not depend on earlier calls whose arguments were equal but not alike."""

import numpy as np
import pytest

import framework
from tests.support import qkv


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("op", "name", "good", "bad"),
    [
        (framework.scaled_dot_product_attention, "is_causal", True, 1.0),
        (framework.attention, "causal", 0, np.float32(0)),
        (framework.attention, "window", 2, 2.0),
        (framework.attention, "window", (2, None), (2.0, None)),
        (framework.attention, "scale", 1.0, 1 + 0j),
        (framework.attention, "kv_lens", [1], [1.0]),
        (framework.scaled_dot_product_attention, "backend", framework.SDPBackend.MATH, 0),
    ],
    ids=["bool", "numpy-float", "int", "tuple", "complex", "list", "enum"],
)
def test_an_equal_value_of_a_refused_type_stays_refused(library, op, name, good, bad):
    inputs = [pytest.importorskip(library).asarray(x) for x in qkv(1, 3, 3, 1, 1, 8).values()]
    for _ in range(2):  # before there is a program, and with one
        with pytest.raises(TypeError, match=name):
            op(*inputs, **{name: bad})
        op(*inputs, **{name: good})

"""The registry-driven suite. A new entry in ops.yaml is tested here with no new code."""

import pytest

from framework.base import registry
from framework.base.dtypes import BFLOAT16, FLOATS
from framework.testing import opcheck


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)
def test_opcheck(op, dtype, target):
    shares_kernels = op.name != "attention" and ".lowering.attention:" in (op.kernels.lower or "")
    if target.name == "emulator" and dtype == BFLOAT16 and shares_kernels:
        pytest.skip("its builds repeat float16's, and `attention` checks them in bfloat16")
    assert opcheck(op.function, [target], [dtype]) > 0


@pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)
def test_entry_has_docs_and_a_bad_call(op):
    assert op.function.__doc__
    assert op.function.__name__ == op.name
    assert any("raises" in sample for sample in op.samples)

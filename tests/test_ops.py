"""The registry-driven suite. A new entry in ops.yaml is tested here with no new code."""

import pytest

from framework.base import registry
from framework.base.dtypes import FLOATS
from framework.testing import opcheck


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)
def test_opcheck(op, dtype, target):
    assert opcheck(op.function, [target], [dtype]) > 0


@pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)
def test_entry_has_docs_and_a_bad_call(op):
    assert op.function.__doc__
    assert op.function.__name__ == op.name
    assert any("raises" in sample for sample in op.samples)

"""The host's side of a launch."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from framework.devices import device_of
from framework.dtypes import FLOAT32
from framework.kernels.cuda import arguments, runtime, seed


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
@example(1, 2**31 - 1)
@example(2**30 + 1, 2**31 - 1)
def test_a_divisor_is_exact(value, x):
    _, multiplier, shift = arguments.divisor(value)
    assert multiplier < 2**32
    for dividend in (x, max(x - x % value - 1, 0)):
        assert dividend * multiplier >> shift == dividend // value


@pytest.mark.parametrize("value", [0.1, -3e38, 1e39, -1e300, 1e-50, np.inf])
def test_a_real_rounds_as_numpy_does(value):
    with np.errstate(over="ignore"):
        assert arguments.real(value, FLOAT32) == np.float32(value).view(np.uint32)


def test_grids_of_no_blocks_and_of_too_many(cuda, xp):
    words = xp.zeros(2, np.int64)
    kernel = runtime.load(device_of(words), seed.UNIT, "fill_seed", 1)
    argument = runtime.pack((words.data.ptr, 5, 6, False))
    kernel.launch(0, argument)
    with pytest.raises(ValueError, match="blocks"):
        kernel.launch(2**31, argument)
    assert not cuda.to_host(words).any()


def test_editing_an_included_header_changes_the_cached_kernel(cuda, xp):
    source = """#include "answer.cuh"
    extern "C" __global__ void answer(i64* out) { *out = kAnswer; }"""
    out = xp.zeros(1, np.int64)
    for answer in (1, 2):
        files = (("answer.cu", source), ("answer.cuh", f"constexpr int kAnswer = {answer};"))
        kernel = runtime.load(device_of(out), runtime.Unit("answer.cu", (), files), "answer", 1)
        kernel.launch(1, runtime.pack((out.data.ptr,)))
        assert cuda.to_host(out)[0] == answer

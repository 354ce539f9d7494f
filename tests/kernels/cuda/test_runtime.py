"""The host's side of a launch."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from framework.base.devices import Device, device_of
from framework.base.dtypes import FLOAT32
from framework.kernels.cuda.host import arguments, runtime, seed, structs
from framework.kernels.cuda.host.launch import launch_kernel
from framework.runtime.adapter import run_on_arrays
from tests.kernels.cuda.harness import launch_block


class Gained(structs.Struct):
    gain: structs.Real


class Nested(structs.Struct):
    first: structs.I64
    second: seed.SeedParams


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
@example(1, 2**31 - 1)
@example(2**30 + 1, 2**31 - 1)
def test_a_divisor_is_exact(value, x):
    divisor = arguments.divisor(value)
    multiplier, shift = divisor.multiplier, divisor.shift
    assert multiplier < 2**32
    for dividend in (x, max(x - x % value - 1, 0)):
        assert dividend * multiplier >> shift == dividend // value


@pytest.mark.parametrize("value", [0.1, -3e38, 1e39, -1e300, 1e-50, np.inf])
def test_a_real_rounds_as_numpy_does(value):
    with np.errstate(over="ignore"):
        assert structs.real_word(value, FLOAT32) == np.float32(value).view(np.uint32)


def test_grids_of_no_blocks_and_of_too_many(cuda, xp):
    words = xp.zeros(2, np.int64)

    def fill(program, words, blocks):
        given = seed.SeedParams(seed_offset=words, seed=5, offset=6, in_graph=False)
        launch_kernel(program, seed.KERNEL, blocks, given)

    run_on_arrays(fill, words, 0)
    with pytest.raises(ValueError, match="blocks"):
        run_on_arrays(fill, words, 2**31)
    assert not cuda.to_host(words).any()


def test_editing_an_included_header_changes_the_cached_kernel(cuda, xp):
    source = """#include "answer.cuh"
    extern "C" __global__ void answer(i64* out) { *out = kAnswer; }"""
    out = xp.zeros(1, np.int64)
    for answer in (1, 2):
        files = (("answer.cu", source), ("answer.cuh", f"constexpr int kAnswer = {answer};"))
        kernel = runtime.Kernel(runtime.Unit("answer.cu", (), files), "answer", 1)
        launch_block(kernel, out, out.data.ptr)
        assert cuda.to_host(out)[0] == answer


def test_a_gpu_newer_than_nvrtc_runs_ptx(emulated, monkeypatch):
    monkeypatch.setattr(Device, "capability", 130)
    monkeypatch.setattr(emulated.cuda.Device, "compute_capability", "130")
    words = emulated.zeros(2, np.int64)
    monkeypatch.setattr(runtime, "load", runtime.load.__wrapped__)
    seed.fill(words, 5, 6)
    assert words.tolist() == [5, 6]


def test_a_gpu_older_than_nvrtc_is_refused(emulated, monkeypatch):
    monkeypatch.setattr(Device, "capability", 61)
    with pytest.raises(RuntimeError, match=r"compute capability 6\.1.*7\.5"):
        runtime.image(device_of(emulated.zeros(1)), seed.KERNEL.unit)


def test_nvrtc_makes_ptx_for_a_gpu_that_it_does_not_know():
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    architecture = runtime.architecture_for(nvrtc, 990)
    ptx, _ = runtime.compile_unit(nvrtc, seed.KERNEL.unit, architecture)
    assert f".target sm_{max(nvrtc.getSupportedArchs())}\n".encode() in ptx
    assert b".entry fill_seed" in ptx


@pytest.mark.parametrize(
    ("source", "is_sound"),
    [
        ("RECORD(SeedParams);", True),
        ("struct SeedParams { i64 stray; MEMBERS(SeedParams); };", False),
        ("struct Real { double x[2]; }; RECORD(Gained);", False),
        ("struct alignas(16) SeedParams { MEMBERS(SeedParams); }; RECORD(Nested);", False),
    ],
    ids=["sound", "a stray member", "a wide number", "a gap"],
)
def test_a_struct_that_lies_otherwise_than_its_words_does_not_compile(source, is_sound):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    unit = runtime.Unit("struct.cu", generated=(("struct.cu", source),))
    with nullcontext() if is_sound else pytest.raises(RuntimeError, match="static assertion"):
        assert runtime.compile_unit(nvrtc, unit, "sm_80")[0]

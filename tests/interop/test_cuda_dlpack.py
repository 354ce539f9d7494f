"""GPU arrays of JAX, and of any other library that has only DLPack to order its work with ours."""

import os

import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT32
from framework.runtime import programs
from framework.testing import TOLERANCE, assert_close
from tests.emulator import arrays, memory, streams
from tests.interop.gpu_calls import Step, each_sample, normal, on_a_real_gpu, on_the_emulator

SHAPE = (2, 9, 2, 8)


def attend(x):
    return framework.attention(x, x, x, causal=True)


class Foreign:
    """An emulated array of a library that has its own stream and its own pool."""

    stream, pool = streams.Stream(), memory.MemoryPool()

    def __init__(self, array):
        self.array = array

    @classmethod
    def of(cls, host):
        with cls.stream, memory.using_allocator(cls.pool.malloc):
            return cls(arrays.array(host))

    @classmethod
    def from_dlpack(cls, array):
        with cls.stream:
            return cls(arrays.from_dlpack(array))

    def copy(self):
        with self.stream, memory.using_allocator(self.pool.malloc):
            return Foreign(self.array.copy())

    def get(self):
        with self.stream:
            return arrays.to_host(self.array)

    def __array_namespace__(self):
        return Foreign

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


@on_the_emulator
@each_sample(1)
def test_foreign_arrays_match_numpy(gpu, op, sample):
    step = Step(op, sample, 0)
    if any(output.inplace in sample for output in op.outputs):
        with pytest.raises(TypeError, match="cannot write into"):
            step.run(*step.inputs(Foreign.of))
    else:
        step.check(step.run(*step.inputs(Foreign.of)), Foreign.get)


@on_the_emulator
def test_a_temporary_foreign_input_outlives_the_kernel(gpu, monkeypatch):
    def run_late(*args):
        streams.current_queue().stall()
        return run(*args)

    run, host = programs.run, normal(*SHAPE)
    expected = attend(host)
    monkeypatch.setattr(programs, "run", run_late)
    monkeypatch.setattr(Foreign, "from_dlpack", Foreign)  # whose stream has yet to ask for it
    out = attend(Foreign.of(host))
    streams.synchronize_device()
    assert_close(out.get(), expected, TOLERANCE[FLOAT32])


@on_the_emulator
def test_a_dropped_result_is_not_reused_while_its_library_reads_it(gpu):
    first, second = normal(2, *SHAPE)
    x, y = Foreign.of(first), Foreign.of(second)
    y.__dlpack__ = y.array.__dlpack__  # it has long been ready, so no stream is made to wait
    block = memory.default_pool.malloc(first.nbytes)
    with memory.using_allocator(lambda size: block):  # a pool with one block, for both results
        out = attend(x)
        Foreign.stream.queue.stall()
        copy = out.copy()
        del out
        other = attend(y)
    assert_close(copy.get(), attend(first), TOLERANCE[FLOAT32])
    assert_close(other.get(), attend(second), TOLERANCE[FLOAT32])


@on_the_emulator
def test_foreign_arrays_on_the_second_gpu_leave_the_first_alone(gpu, monkeypatch):
    with streams.Device(1):
        monkeypatch.setattr(Foreign, "stream", streams.Stream())
        x = Foreign.of(host := normal(*SHAPE))
    monkeypatch.setattr(streams, "contexts", {1})
    out = attend(x)
    assert streams.contexts == {1}
    with streams.Device(1):
        assert_close(out.get(), attend(host), TOLERANCE[FLOAT32])


@pytest.fixture
def jax(gpu):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    return module


def from_jax(array):
    assert [device.platform for device in array.devices()] == ["gpu"]
    return np.asarray(array)


@on_a_real_gpu
@each_sample(1)
def test_repeated_calls_on_jax_arrays(jax, op, sample):
    with jax.enable_x64(True):
        for step in (Step(op, sample, seed) for seed in range(3)):
            if op.outputs[0].inplace:
                with pytest.raises(TypeError, match="cannot write into"):
                    step.run(*step.inputs(jax.numpy.array))
            else:
                step.check(step.run(*step.inputs(jax.numpy.array)), from_jax)


@on_a_real_gpu
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_a_temporary_jax_input_outlives_the_kernel(jax, cupy, dtype):
    host = normal(*SHAPE).astype(dtype)
    source, busy = jax.numpy.array(host), cupy.ones(2**26, np.float32)
    for _ in range(3):
        with cupy.cuda.Stream(non_blocking=True):
            for _ in range(200):
                busy *= 1.0001
            out = attend(source * 1)
        usurpers = [source * 0 for _ in range(32)]
        jax.block_until_ready(usurpers)
        assert_close(from_jax(out), attend(host.astype(float)), TOLERANCE[dtype])

"""The stand-in for CuPy refuses and records what CuPy does. Most of these tests run on both."""

import numpy as np
import pytest

from framework.base.dtypes import FLOAT8
from tests.emulator import EmulatorError, streams


def test_a_graph_records_array_operations_and_fills(xp):
    with xp.cuda.Stream(non_blocking=True) as stream:
        x = xp.arange(3)
        stream.begin_capture()
        total = xp.zeros(3, x.dtype)
        x += 1
        doubled = 2 * x
        total += doubled
        graph = stream.end_capture()
        assert x.tolist() == [0, 1, 2]
        for _ in range(2):
            graph.launch(stream)
        assert (x.tolist(), total.tolist()) == ([2, 3, 4], [4, 6, 8])


def test_a_graph_refuses_cublas_and_copies_from_the_host(xp):
    with xp.cuda.Stream(non_blocking=True) as stream:
        x = xp.ones((4, 4), np.float32)
        assert (x @ x).get().max() == 4
        stream.begin_capture()
        try:
            with pytest.raises(NotImplementedError, match="cuBLAS"):
                x @ x
            with pytest.raises(RuntimeError, match="H2D"):
                xp.asarray(np.arange(3))
        finally:
            stream.end_capture()


def test_the_pool_reuses_a_freed_block_on_its_own_stream_alone(xp):
    with xp.cuda.using_allocator(xp.cuda.MemoryPool().malloc), xp.cuda.Stream(non_blocking=True):
        address = xp.empty(2**19, np.uint8).data.ptr
        with xp.cuda.Stream(non_blocking=True):
            assert xp.empty(2**19, np.uint8).data.ptr != address
        assert xp.empty(2**19 - 1, np.uint8).data.ptr == address


def test_leaving_a_stream_forgets_the_one_in_use(xp):
    xp.cuda.Stream().use()
    with xp.cuda.Stream():
        pass
    assert xp.cuda.get_current_stream().ptr == 0


def test_an_outside_allocator_gives_the_memory(xp):
    block = xp.zeros(4, np.int64)
    memory = xp.cuda.UnownedMemory(block.data.ptr, block.nbytes, block, block.device.id)
    values = xp.arange(4)
    with xp.cuda.using_allocator(lambda size: xp.cuda.MemoryPointer(memory, 0)):
        assert (values + 1).data.mem is memory
    assert block.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "bfloat16"])
def test_dlpack_shares_memory_and_keeps_it_alive(xp, dtype):
    host = np.arange(12).reshape(3, 4).astype(dtype)
    array = xp.array(host)
    address, taken = array.data.ptr, xp.from_dlpack(array.T[1:])
    del array
    xp.zeros(host.shape, host.dtype)
    assert taken.data.ptr == address + host.itemsize
    assert np.array_equal(taken.get(), host.T[1:])
    with pytest.raises(TypeError):
        xp.from_dlpack(np.zeros(3))


def test_float8_is_only_a_view(xp):
    held = xp.arange(8, dtype=np.uint8).view(FLOAT8)
    assert held[2:].view(np.uint8).tolist() == [2, 3, 4, 5, 6, 7]
    with pytest.raises(ValueError, match="Unsupported dtype"):
        xp.zeros(3, FLOAT8)
    with pytest.raises((ValueError, TypeError)):
        held.astype(np.float32)


def test_a_graph_that_uses_a_freed_array_fails(emulated):
    with emulated.cuda.Stream() as stream:
        x = emulated.arange(3)
        stream.begin_capture()
        out = (x + 1) * 2
        graph = stream.end_capture()
        with pytest.raises(EmulatorError, match="freed memory"):
            graph.launch(stream)
    assert out.shape == (3,)


def test_a_stalled_stream_runs_only_when_it_is_awaited(emulated):
    x, stream = emulated.zeros(2, np.int64), emulated.cuda.Stream()
    stream.queue.stall()
    with stream:
        x += 1
    assert x.tolist() == [0, 0]
    stream.synchronize()
    assert x.tolist() == [1, 1]


def test_devices_keep_their_arrays_apart(emulated, monkeypatch):
    monkeypatch.setattr(streams, "contexts", set())
    with emulated.cuda.Device(1):
        x = emulated.arange(3)
        assert (x.device.id, streams.contexts) == (1, {1})
    assert streams.contexts == {0, 1}
    with pytest.raises(ValueError, match="on device 1"):
        x + 1

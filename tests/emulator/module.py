"""The stand-in `cupy` module, and the context in which it is the one that code finds."""

import contextlib
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from framework.kernels.cuda.host import libraries as real_libraries
from tests.emulator import arrays, compiler, driver, libraries, memory, streams

# These describe dtypes and shapes, so they give what NumPy gives.
_HOST_FUNCTIONS = {"result_type", "promote_types", "can_cast", "issubdtype", "broadcast_shapes"}
_OWN = ("ndarray", "array", "asarray", "asnumpy", "empty", "empty_like", "zeros", "from_dlpack")


def _from_numpy(name):
    if name.startswith("_"):
        raise AttributeError(name)
    member = getattr(np, name)
    if isinstance(member, type) or not callable(member) or name in _HOST_FUNCTIONS:
        return member
    return arrays.on_device(member)


cupy = ModuleType("cupy")
vars(cupy).update(
    {name: getattr(arrays, name) for name in _OWN},
    get_default_memory_pool=lambda: memory.default_pool,
    RawModule=driver.RawModule,
    RawKernel=driver.RawKernel,
    lib=SimpleNamespace(
        stride_tricks=SimpleNamespace(as_strided=arrays.on_device(np.lib.stride_tricks.as_strided))
    ),
    cuda=SimpleNamespace(
        nvrtc=compiler,
        runtime=SimpleNamespace(
            getDevice=streams.get_device,
            setDevice=streams.set_device,
            deviceSynchronize=streams.synchronize_device,
        ),
        Device=streams.Device,
        Stream=streams.Stream,
        get_current_stream=streams.get_current_stream,
        MemoryPool=memory.MemoryPool,
        MemoryPointer=memory.MemoryPointer,
        UnownedMemory=memory.UnownedMemory,
        get_allocator=memory.get_allocator,
        using_allocator=memory.using_allocator,
    ),
    __getattr__=_from_numpy,
)


@contextlib.contextmanager
def emulating():
    before = sys.modules.get("cupy")
    sys.modules["cupy"] = cupy
    real = real_libraries.driver, real_libraries.cublas
    real_libraries.driver, real_libraries.cublas = libraries.driver, libraries.cublas
    try:
        yield cupy
    finally:
        real_libraries.driver, real_libraries.cublas = real
        if before is None:
            del sys.modules["cupy"]
        else:
            sys.modules["cupy"] = before

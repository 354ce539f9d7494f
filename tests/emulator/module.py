"""The stand-in `cupy` module, and the context in which it is the one that code finds."""

import contextlib
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from framework.kernels.cuda import tensor_maps
from tests.emulator import arrays, compiler, driver

# These describe dtypes and shapes, so they give what NumPy gives.
_HOST_FUNCTIONS = {"result_type", "promote_types", "can_cast", "issubdtype", "broadcast_shapes"}


def _from_numpy(name):
    if name.startswith("_"):
        raise AttributeError(name)
    member = getattr(np, name)
    if isinstance(member, type) or not callable(member) or name in _HOST_FUNCTIONS:
        return member
    return arrays.on_device(member)


cupy = ModuleType("cupy")
vars(cupy).update(
    {name: getattr(arrays, name) for name in ("ndarray", "array", "asarray", "asnumpy")},
    empty=arrays.empty,
    empty_like=arrays.empty_like,
    RawModule=driver.RawModule,
    RawKernel=driver.RawKernel,
    lib=SimpleNamespace(
        stride_tricks=SimpleNamespace(as_strided=arrays.on_device(np.lib.stride_tricks.as_strided))
    ),
    cuda=SimpleNamespace(
        nvrtc=compiler,
        Device=driver.Device,
        Stream=driver.Stream,
        get_current_stream=driver.get_current_stream,
    ),
    __getattr__=_from_numpy,
)


@contextlib.contextmanager
def emulating():
    before = sys.modules.get("cupy")
    sys.modules["cupy"] = cupy
    real_driver, tensor_maps.driver = tensor_maps.driver, compiler.machine
    try:
        yield cupy
    finally:
        tensor_maps.driver = real_driver
        if before is None:
            del sys.modules["cupy"]
        else:
            sys.modules["cupy"] = before

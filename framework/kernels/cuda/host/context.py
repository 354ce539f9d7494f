"""Makes a GPU or a stream current for a while.

CuPy's `with` blocks would not do. On the way out they forget what `use()` or another library had
chosen, and fall back to the default stream, or to GPU 0, on which that creates a context.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from framework.kernels.cuda.host import graphs, libraries

Result = TypeVar("Result")


def _has_context(ordinal: int) -> bool:
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    state = ctypes.byref(flags), ctypes.byref(is_active)
    libraries.call(libraries.driver(), "cuDevicePrimaryCtxGetState", ordinal, *state)
    return bool(is_active.value)


class OnDevice:
    """Work goes to this GPU. If it is being captured, the graph keeps what it allocates."""

    __slots__ = ("_before", "_cuda", "_keeping", "_ordinal")

    def __init__(self, cuda: Any, ordinal: int) -> None:
        self._cuda, self._ordinal = cuda, ordinal

    def __enter__(self) -> None:
        cuda = self._cuda
        self._before, self._keeping = cuda.runtime.getDevice(), None
        cuda.runtime.setDevice(self._ordinal)  # which also gives a new thread the context
        if graphs.is_capturing(cuda) and not isinstance(cuda.get_allocator(), graphs.Allocator):
            self._keeping = cuda.using_allocator(graphs.Keeper(cuda))
            self._keeping.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._keeping is not None:
            self._keeping.__exit__(None, None, None)
        # A GPU that nothing has used was only current by default, and a context is costly.
        if self._before != self._ordinal and _has_context(self._before):
            self._cuda.runtime.setDevice(self._before)


def on_stream(cuda: Any, stream: Any, function: Callable[[], Result]) -> Result:
    """Call `function` with a CuPy stream of the current GPU as the current one."""
    before = cuda.get_current_stream()
    if before.ptr == stream.ptr:
        return function()
    try:
        stream.use()
        return function()
    finally:
        before.use()

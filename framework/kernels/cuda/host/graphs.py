"""Keeps the memory that a captured call allocates for as long as its CUDA graph lives.

CuPy's pool knows nothing of graphs: it would hand a temporary to someone else between replays.
"""

import ctypes
import threading
from typing import Any

from framework.kernels.cuda.host import libraries

_NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 1, 1  # from the enumerations in cuda.h

# CUDA tells of a graph's end by calling a C function, on its own thread and at any time, so no
# Python may run there. Releasing one of the interpreter's plain locks needs none.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release, _free_lock = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyThread_release_lock", "PyThread_free_lock")
)

# By capture: a lock that is held while the graph lives, and the graph's memory.
_graphs: dict[int, tuple[int, list[Any]]] = {}
_graphs_lock = threading.RLock()


def is_capturing(cuda: Any) -> bool:
    """Whether work on the current stream is being recorded into a graph."""
    stream = cuda.get_current_stream()
    return stream.ptr != 0 and stream.is_capturing()


def _lock_held_by(graph: ctypes.c_void_p) -> int:
    lock, holder, driver = _new_lock(), ctypes.c_void_p(), libraries.driver()
    _acquire(lock, False)
    at_end = ctypes.c_void_p(lock), _release
    libraries.call(
        driver, "cuUserObjectCreate", ctypes.byref(holder), *at_end, 1, _NO_DESTRUCTOR_SYNC
    )
    libraries.call(driver, "cuGraphRetainUserObject", graph, holder, 1, _MOVE_REFERENCE)
    return lock


def _free_dead_graphs() -> None:
    for capture, (lock, _) in list(_graphs.items()):
        if _acquire(lock, False):
            del _graphs[capture]
            _release(lock)
            _free_lock(lock)


def _memory_of_graph(stream: int) -> list[Any]:
    status, capture, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    libraries.call(
        *(libraries.driver(), "cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream)),
        *(*map(ctypes.byref, (status, capture, graph)), None, None),
    )
    with _graphs_lock:
        if capture.value not in _graphs:
            _free_dead_graphs()
            _graphs[capture.value] = _lock_held_by(graph), []
        return _graphs[capture.value][1]


class Allocator:
    """A CuPy allocator whose memory stays with a graph that is captured with it."""


class Keeper(Allocator):
    """The current allocator, for the capture that is under way on the current stream."""

    def __init__(self, cuda: Any) -> None:
        self._allocate, self._stream = cuda.get_allocator(), cuda.get_current_stream().ptr

    def __call__(self, size: int) -> Any:
        kept = _memory_of_graph(self._stream)
        kept.append(pointer := self._allocate(size))
        return pointer

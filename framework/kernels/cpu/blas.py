"""Keeps BLAS to one thread while ours call it. Its own would spin on their cores afterwards."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import threadpoolctl

# The limit is the process's, so the first caller to arrive sets it and the last to leave lifts it.
_lock = threading.Lock()
_callers = 0
_limited: list[tuple[Any, int]] = []  # each library, with the threads that it had


@functools.cache
def _libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _restore() -> None:
    while _limited:
        library, threads = _limited.pop()
        library.set_num_threads(threads)


@contextmanager
def single_threaded() -> Iterator[None]:
    global _callers
    try:
        with _lock:
            _callers += 1
            for library in _libraries() if _callers == 1 else ():
                _limited.append((library, library.get_num_threads()))
                library.set_num_threads(1)
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _restore()


def _after_fork() -> None:
    """The callers were other threads, which the child does not have."""
    global _lock, _callers
    _lock, _callers = threading.Lock(), 0
    _restore()


os.register_at_fork(after_in_child=_after_fork)

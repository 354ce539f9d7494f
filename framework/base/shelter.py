"""Work that a signal handler must neither cut short nor enter a second time.

Python runs handlers on the main thread alone, so such work moves to another thread.
"""

import _thread
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_POLL_SECONDS = 0.05  # a signal that lands on another thread does not end a wait


def takes_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def sheltered(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`. If a signal handler raises, the wait ends and the work goes on."""
    if not takes_signals():
        return function(*args)
    finished, results, failures = threading.Lock(), [], []
    finished.acquire()

    def work() -> None:
        try:
            results.append(function(*args))
        except BaseException as error:
            failures.append(error)
        finally:
            finished.release()

    # `Thread.start` and `Event.wait` are Python code, which Ctrl-C can leave holding a lock.
    _thread.start_new_thread(work, ())
    while not finished.acquire(timeout=_POLL_SECONDS):
        pass
    if failures:
        raise failures.pop()
    return results[0]

"""`accelerate`: the attention of unchanged PyTorch and Paddle code, on our kernels.

A host is a context manager that diverts its library's attention while it is entered. It hands each
call to `take`, or adds 1 to `left[reason]` and lets its library run it.
"""

import atexit
import collections
import functools
import pkgutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

from framework.interop.import_hook import when_imported
from framework.runtime.adapter import Result
from framework.runtime.selection import PRECISIONS, precision_name, under

# By the library's module. A host is imported only once its library is.
HOSTS = {
    "torch": "framework.interop.torch.switch:host",
    "paddle": "framework.interop.paddle.switch:host",
}

left: collections.defaultdict[str, int] = collections.defaultdict(int)
_taken = 0
_handles: list["Switch"] = []  # those that are on, oldest first
_installed = ExitStack()
_lock = threading.RLock()
atexit.register(_installed.close)  # while the libraries are still whole


class _Counts(NamedTuple):
    taken: int
    left: collections.Counter[str]


def _counts() -> _Counts:
    return _Counts(_taken, collections.Counter(left.copy()))


def at_its_precision(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call `function` at a lower precision, if the newest switch allows one."""
    for newest in _handles[-1:]:  # another thread may undo it meanwhile
        if newest.precision != PRECISIONS[0]:
            with under(level=newest.precision):
                return function(*args, **kwargs)
    return function(*args, **kwargs)


def take(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Likewise, and count the call as taken."""
    global _taken
    result = at_its_precision(function, *args, **kwargs)
    _taken += 1
    return result


def _enter(path: str) -> None:
    # Not by `resolve`, whose thread would wait for ever for the import that this is a part of.
    host = pkgutil.resolve_name(path)
    with _lock:
        if _handles:  # the switch may have been undone while the library was being imported
            _installed.enter_context(host())


class Switch:
    """What `accelerate` returns. It counts the calls that are made until it is undone."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self._start = _counts()
        self._end: _Counts | None = None

    @property
    def taken(self) -> int:
        """How many calls ran on our kernels."""
        return (self._end or _counts()).taken - self._start.taken

    @property
    def left(self) -> dict[str, int]:
        """How many calls stayed with their library for each reason, the commonest first."""
        return dict(((self._end or _counts()).left - self._start.left).most_common())

    def undo(self) -> None:
        """Turn this switch off. The libraries are as they were once every switch is off."""
        with _lock:
            if self in _handles:
                self._end = _counts()
                _handles.remove(self)
                if not _handles:
                    _installed.close()

    def __enter__(self) -> Self:
        if self._end is not None:
            raise RuntimeError("accelerate: this switch has been undone; call accelerate() again")
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        state, reasons = "on" if self._end is None else "undone", self.left
        return (
            f"framework.accelerate(precision={self.precision!r}), {state}: "
            f"{self.taken} taken, {sum(reasons.values())} left"
        ) + "".join(f"\n  {count} left: {reason}" for reason, count in reasons.items())


def accelerate(*, precision: str = "highest") -> Switch:
    """Run the attention inside PyTorch and Paddle code on our kernels, in the whole process.

    The libraries may be imported before or after. `precision` is as in `framework.precision`, for
    the calls that are taken. The result has `undo()`, `taken` and `left`, and is a context manager.
    """
    switch = Switch(precision_name(precision))
    with _lock, ExitStack() as on_error:
        _handles.append(switch)
        on_error.callback(switch.undo)
        if len(_handles) == 1:
            for library, path in HOSTS.items():
                _installed.callback(when_imported(library, functools.partial(_enter, path)))
        on_error.pop_all()
    return switch

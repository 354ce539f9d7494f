"""Keeps timings off a busy machine, where peers that wait at barriers lose the most."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

_SAMPLE = 0.15  # seconds
_MOST_LOAD = 0.25  # of one core
_PATIENCE = 120  # seconds
_MOST_ATTEMPTS = 4
_IDLE_FIELDS = (3, 4)  # in /proc/stat: idle, and waiting for a disk


class BusyError(RuntimeError):
    pass


def _others_seconds() -> float:
    """The time so far that our cores gave to other processes, and to other virtual machines."""
    ours, ticks = {f"cpu{core}" for core in os.sched_getaffinity(0)}, 0
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            ticks += sum(int(x) for n, x in enumerate(fields[:8]) if n not in _IDLE_FIELDS)
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def load() -> float:
    """How many of our cores are busy with other work."""
    before = _others_seconds()
    time.sleep(_SAMPLE)
    return (_others_seconds() - before) / _SAMPLE


def wait() -> None:
    """Until the machine is idle."""
    deadline, is_announced = time.monotonic() + _PATIENCE, False
    while (busy := load()) > _MOST_LOAD:
        if time.monotonic() > deadline:
            raise BusyError(f"other work has kept {busy:.1f} cores busy for {_PATIENCE} s")
        if not is_announced:
            print(f"Waiting: other work keeps {busy:.1f} cores busy.", file=sys.stderr)
            is_announced = True


def undisturbed(measure: Callable[[], Result]) -> Result:
    """What `measure` gives in a run that both starts and ends on an idle machine."""
    for _ in range(_MOST_ATTEMPTS):
        wait()
        result = measure()
        if load() <= _MOST_LOAD:
            return result
    raise BusyError(f"other work began during each of {_MOST_ATTEMPTS} attempts at one case")

"""Runs a kernel's tasks on several threads: safely from any thread, after fork, and under signals.

Tasks are claimed from a counter, so any number of threads, down to the caller alone, finishes a
job, and what a task computes never depends on who runs it.
"""

import contextlib
import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from framework.base.shelter import sheltered, takes_signals
from framework.base.system import SYSTEM, address_of
from framework.kernels.cpu.host import compiler, limits, openmp, workspace
from framework.kernels.cpu.host.openmp import OpenMpTeam
from framework.kernels.cpu.host.records import (
    CANCELLED,
    Launch,
)
from framework.kernels.cpu.host.workspace import Block

# The board's cells, as workers.py uses them. Each worker adds a pair (asleep, lock).
SEATS, FINISHED, FUNCTION, ARGUMENT, HELPERS, ACQUIRE, RELEASE, YIELD, WORKERS = range(9)
FIRST_WORKER = WORKERS + 1

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_current_cpu = SYSTEM.current_core
_yield = SYSTEM.yield_function()
_callable = functools.cache(_Entry)


def _native(name: str) -> Callable[[Any], None]:
    return _callable(compiler.kernel(f"host.workers:{name}", None, compiler.Build()))


class _Workers:
    """Threads that live in native code: they spin briefly after a job, then sleep on a lock."""

    def __init__(self) -> None:
        self.turn, self._growing = threading.RLock(), threading.Lock()
        self.threads: list[threading.Thread] = []
        self.leader_cpu = -1
        self.board = np.zeros(FIRST_WORKER + 2 * limits.MAX_THREADS, np.int64)
        self.cells, self.address = self.board.data, self.board.ctypes.data
        self.lead: Callable[[int], None] | None = None

    def _grow(self, count: int) -> None:
        serve, self.lead = _native("serve"), _native("lead")
        api = ctypes.pythonapi
        self.cells[ACQUIRE] = address_of(api.PyThread_acquire_lock)
        self.cells[RELEASE] = address_of(api.PyThread_release_lock)
        self.cells[YIELD] = _yield
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
        with self._growing:  # an interrupted call may have left this running
            while len(self.threads) < count:
                self.cells[FIRST_WORKER + 2 * len(self.threads) + 1] = new_lock()
                # The thread holds the board as an array, so that it outlives this module.
                thread = threading.Thread(target=serve, args=(self.board.ctypes,), daemon=True)
                thread.start()
                self.threads.append(thread)
                self.leader_cpu = -1

    def _keep_off(self, cpu: int) -> None:
        """In a virtual machine, Linux often wakes a worker on its waker's core, to wait there."""
        others = limits.allowed_cores() - {cpu}
        for thread in self.threads if others else ():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread.native_id or 0, others)
        self.leader_cpu = cpu

    def run(self, entry: int, argument: int, threads: int) -> None:
        """For the holder of `turn`."""
        if len(self.threads) < threads - 1:
            sheltered(self._grow, threads - 1)
        if _current_cpu is not None and (cpu := _current_cpu()) != self.leader_cpu:
            self._keep_off(cpu)
        cells = self.cells
        cells[FUNCTION], cells[ARGUMENT], cells[HELPERS] = entry, argument, threads - 1
        self.lead(self.address)  # type: ignore[misc]


class _Caller(threading.local):
    has_turn = False  # a call that finds this set comes from a signal handler


_workers, _caller = _Workers(), _Caller()
_scratch = workspace.Kept()
_pack_launch = struct.Struct(f"{len(Launch._fields)}q").pack_into


def _after_fork() -> None:
    global _workers
    _workers = _Workers()


SYSTEM.at_fork(after_in_child=_after_fork)


def _alone(entry: int, argument: int, threads: int) -> None:
    _callable(entry)(argument)


def _interruptibly(run: Callable[..., None], entry: int, job: Block, threads: int) -> None:
    """Wait for `run` in Python, where signals are handled, and cancel the job if one raises."""
    cells, wait_while = job[0].data.cast("q"), _native("wait_while")
    is_running, is_wanted = (ctypes.c_int64 * 2)(0, _yield), True

    def lead() -> None:
        is_running[0] = 1
        try:
            if is_wanted:  # if not, the job's memory may be in other use by now
                run(entry, job[1], threads)
        finally:
            is_running[0] = 0

    try:
        sheltered(lead)
    finally:
        # The job's arrays must outlive it. No handler runs in these lines until the wait is over.
        is_wanted, cells[CANCELLED] = False, 1
        wait_while(is_running)


def _run(entry: int, job: Block, threads: int, team: OpenMpTeam | None, is_long: bool) -> None:
    is_interruptible = is_long and takes_signals()
    if threads == 1 or _caller.has_turn:
        if is_interruptible:
            _interruptibly(_alone, entry, job, threads)
        else:
            _alone(entry, job[1], threads)
    elif is_interruptible or team is None or not openmp.run(team, entry, job, threads):
        try:
            _caller.has_turn = True
            with _workers.turn:
                if is_interruptible:
                    _interruptibly(_workers.run, entry, job, threads)
                else:
                    _workers.run(entry, job[1], threads)
        finally:
            _caller.has_turn = False


def starter(
    entry: int,
    words: np.ndarray,
    tasks: int,
    threads: int,
    scratch_bytes: int,
    is_long: bool,
    team: OpenMpTeam | None,
) -> Callable[[], None]:
    """What runs a kernel. Its `words` are room for a `Launch`, and then its job."""
    job = words.view(np.uint8), (argument := words.ctypes.data)
    buffer = job[0].data
    function = _callable(entry)

    def start() -> None:
        # Handlers run only between short jobs, so those can use the scratch without taking it.
        scratch = _scratch.block
        if is_taken := is_long or len(scratch[0]) < scratch_bytes * threads:
            scratch = _scratch.take(scratch_bytes * threads)
        _pack_launch(buffer, 0, 0, threads, 0, 0, tasks, scratch[1], scratch_bytes)
        if threads == 1 and not is_long:
            function(argument)
        else:
            _run(entry, job, threads, team, is_long)
        if is_taken:
            _scratch.give_back(scratch)

    return start

"""Runs a kernel's tasks on several threads. It is safe from many threads and after fork.

Tasks are claimed from a counter, so any number of threads, down to the caller alone, finishes a
job, and what a task computes never depends on who runs it.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from framework.dtypes import Tensor
from framework.kernels import tracing
from framework.kernels.cpu import compiler, limits, workspace
from framework.kernels.cpu.records import CANCELLED, JOB_OFFSET, Launch, packer, round_up, to_words
from framework.kernels.host import aligned_bytes

# `work` is counted in floating-point operations, or what would take as long.
WORK_PER_THREAD = 6e5  # below this, handing over costs more than it saves
LONG_WORK = 2e10  # above this, the main thread stays free to take Ctrl-C

# The board's cells, as native/workers.py uses them. Each worker adds a pair (asleep, lock).
SEATS, FINISHED, FUNCTION, ARGUMENT, HELPERS, ACQUIRE, RELEASE, WORKERS, FIRST_WORKER = range(9)

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_current_cpu = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None
_callable = functools.cache(_Entry)


class OpenMpTeam(NamedTuple):
    """A host framework's threads. They spin between its ops, so ours would fight them."""

    library: ctypes.CDLL  # resolves GOMP_parallel
    threads: int


host_team: ContextVar[OpenMpTeam | None] = ContextVar("host_team", default=None)


class _Workers:
    """Threads that live in native code: they spin briefly after a job, then sleep on a lock."""

    def __init__(self, forked: bool = False) -> None:
        self.forked = forked  # OpenMP teams do not survive a fork
        self.lock = threading.Lock()
        self.threads: list[threading.Thread] = []
        self.leader_cpu = -1
        self.board = np.zeros(FIRST_WORKER + 2 * limits.MAX_THREADS, np.int64)
        self.cells, self.address = self.board.data, self.board.ctypes.data
        self.lead: Callable[[int], None] | None = None

    def _grow(self, count: int) -> None:
        serve, self.lead = (
            _callable(compiler.kernel(f"workers:{name}", None, compiler.Build()))
            for name in ("serve", "lead")
        )
        api = ctypes.pythonapi
        for cell, name in ((ACQUIRE, "PyThread_acquire_lock"), (RELEASE, "PyThread_release_lock")):
            self.cells[cell] = ctypes.cast(api[name], ctypes.c_void_p).value or 0
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
        while len(self.threads) < count:
            self.cells[FIRST_WORKER + 2 * len(self.threads) + 1] = new_lock()
            # The thread holds the board as an array, so that it outlives this module.
            thread = threading.Thread(target=serve, args=(self.board.ctypes,), daemon=True)
            thread.start()
            self.threads.append(thread)
        self.leader_cpu = -1

    def _keep_off(self, cpu: int) -> None:
        """In a virtual machine, Linux often wakes a worker on its waker's core, to wait there."""
        self.leader_cpu, others = cpu, os.sched_getaffinity(0) - {cpu}
        for thread in self.threads if others else ():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread.native_id or 0, others)

    def run(self, entry: int, argument: int, threads: int) -> None:
        with self.lock:
            if len(self.threads) < threads - 1:
                self._grow(threads - 1)
            if _current_cpu is not None and (cpu := _current_cpu()) != self.leader_cpu:
                self._keep_off(cpu)
            cells = self.cells
            cells[FUNCTION], cells[ARGUMENT], cells[HELPERS] = entry, argument, threads - 1
            self.lead(self.address)  # type: ignore[misc]


class _Job(NamedTuple):
    """Memory for a `Launch` and the job that follows it."""

    buffer: Tensor
    address: int


class _Caller(threading.local):
    def __init__(self) -> None:
        self.job = _Job(*aligned_bytes(1024))


_workers, _caller, _scratch = _Workers(), _Caller(), workspace.Kept()
_pack_launch = packer(Launch).pack_into
_num_threads = tracing.setting(limits.get_num_threads)


def _after_fork() -> None:
    global _workers
    _workers = _Workers(forked=True)


os.register_at_fork(after_in_child=_after_fork)


def thread_count(work: float) -> int:
    """How many threads are worth using for this much work."""
    if work < 2 * WORK_PER_THREAD:
        return 1
    team, most = host_team.get(), _num_threads()
    return min(most if team is None else min(most, team.threads), int(work / WORK_PER_THREAD))


def _run(entry: int, argument: int, threads: int, team: OpenMpTeam | None) -> None:
    if threads == 1:
        _callable(entry)(argument)
    elif team is not None and not _workers.forked:
        # A smaller team would make the runtime end threads that the host then starts again.
        size = team.threads if 2 * threads > team.threads else threads
        team.library.GOMP_parallel(ctypes.c_void_p(entry), ctypes.c_void_p(argument), size, 0)
    else:
        _workers.run(entry, argument, threads)


def _run_interruptibly(entry: int, job: _Job, threads: int) -> None:
    """Wait in Python, where signals are handled, and cancel the job if one raises."""
    finished, failures = threading.Event(), []

    def lead() -> None:
        try:
            _run(entry, job.address, threads, None)
        except BaseException as error:
            failures.append(error)
        finally:
            finished.set()

    leader = threading.Thread(target=lead, daemon=True)
    try:
        leader.start()
        while not finished.wait(0.05):  # a signal may land on another thread
            pass
    except BaseException:
        job.buffer.view(np.int64)[CANCELLED] = 1
        while leader.ident is not None and not finished.is_set():
            # The kernel's arrays must outlive it, so a second Ctrl-C cannot end this wait.
            with contextlib.suppress(BaseException):
                finished.wait()
        raise
    if failures:
        raise failures[0]


def _starter(
    entry: int, job: _Job, tasks: int, work: float, scratch_bytes: int
) -> Callable[[], None]:
    threads = 1 if tasks <= 1 else min(thread_count(work), tasks)
    scratch_bytes, (buffer, argument) = round_up(scratch_bytes, 4096), job
    function, team, is_long = _callable(entry), host_team.get(), work > LONG_WORK

    def start() -> None:
        scratch = _scratch.reserve(scratch_bytes * threads)
        _pack_launch(buffer, 0, 0, threads, 0, tasks, scratch[1], scratch_bytes)
        if is_long and threading.current_thread() is threading.main_thread():
            _run_interruptibly(entry, job, threads)
        elif threads == 1:
            function(argument)
        else:
            _run(entry, argument, threads, team)

    return start


def launch(
    entry: int, job: tuple[Any, ...], tasks: int, work: float, scratch_bytes: int = 0
) -> None:
    """Run a `compiler.kernel` on `tasks` tasks. Each thread gets `scratch_bytes` of its own."""
    trace, words, form = tracing.current.get(), to_words(job), packer(type(job))
    memory = _caller.job if trace is None else _Job(*aligned_bytes(JOB_OFFSET + form.size))
    form.pack_into(memory.buffer, JOB_OFFSET, *words)
    if trace is not None:
        trace.note_addresses(memory.buffer, words, JOB_OFFSET // 8)
        trace.kept.append(job)
    tracing.launch(_starter(entry, memory, tasks, work, scratch_bytes))

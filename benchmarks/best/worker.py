"""One contender in a process of its own, so that thread pools, libraries and crashes stay apart."""

import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import framework
from benchmarks.best import roster
from benchmarks.best.problem import NoKernelError, Problem
from benchmarks.timing import Contender, turn


def _environment(entry: roster.Entry) -> dict[str, str]:
    def before(name: str, *folders: Path) -> dict[str, str]:
        return {name: os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(name)])])}

    return {
        **os.environ,
        **before("PYTHONPATH", Path(__file__).parents[2], roster.PACKAGES),
        # It needs its own, newer C++ library, and NumPy would load the system's first.
        **(before("LD_LIBRARY_PATH", roster.ONEDNN / "lib") if entry.peer == "oneDNN" else {}),
        **({"FRAMEWORK_CPU": entry.processor} if entry.processor else {}),
        "OMP_NUM_THREADS": str(framework.get_num_threads()),
        "ORT_DISABLE_TELEMETRY": "1",
        # Freed memory is kept, as by the allocators that the peers advise, so no call faults pages.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**40),
        "THP_MEM_ALLOC_ENABLE": "1",  # PyTorch asks for huge pages, as NumPy does
    }


class Worker:
    """Its process starts on demand, and is frozen between requests, since idle threads spin."""

    def __init__(self, entry: roster.Entry) -> None:
        self._entry, self._process = entry, None

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            # In a group of its own, a frozen process is ended by the system if this one dies.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env=_environment(self._entry),
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def _ask(self, request: Any) -> Any:
        if self._process is None:
            self._start()
        self._process.send_signal(signal.SIGCONT)
        try:
            self._pipe.send(request)
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self.close()
            raise RuntimeError(f"its process ended with status {status}") from None
        self._process.send_signal(signal.SIGSTOP)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def contender(self, problem: Problem) -> Contender:
        """Its call sets `problem` up and gives the result. Its turns then time that."""
        return Contender(
            lambda: self._ask((self._entry, problem)), lambda out: [out], lambda: self._ask(None)
        )

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection) -> None:
    prepared = None
    while True:
        if (request := pipe.recv()) is None:
            pipe.send(turn(prepared.call))
            continue
        (entry, problem), prepared = request, None
        try:
            prepare = pkgutil.resolve_name(f"benchmarks.best.{entry.function}")
            prepared = prepare(problem, *entry.options)
            out = prepared.read(prepared.call())
            pipe.send(np.asarray(out, np.float32).reshape(problem.query.shape))
        except NoKernelError as error:
            pipe.send(error)
        except Exception as error:  # of the peer's own classes, which the other process lacks
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

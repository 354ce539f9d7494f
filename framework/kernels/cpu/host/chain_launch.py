"""Joins a program's neighbouring CPU launches, so that Python starts them once.

A model's token is hundreds of short launches. Starting each from Python would leave the memory idle
for a good part of the time.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from framework.base.addresses import CACHE_LINE, aligned_bytes
from framework.base.dtypes import Tensor
from framework.base.numbers import ceil_div, round_up
from framework.base.system import SYSTEM
from framework.kernels.cpu.host import compiler, pool
from framework.kernels.cpu.host.launch import LONG_WORK, PAGE, KernelLaunch
from framework.kernels.cpu.host.openmp import OpenMpTeam
from framework.kernels.cpu.host.records import JOB_OFFSET, ChainJob, Link, size_of

_LEAST_LINKS = 4


class Chain(NamedTuple):
    launches: tuple[KernelLaunch, ...]

    def _links(self, address: int) -> Iterator[Link]:
        for launch in self.launches:
            yield Link(
                entry=compiler.kernel(launch.path, launch.job, launch.build),
                launch=address + 8 * launch.record.first,
                tasks=launch.tasks,
                threads=launch.threads,
                scratch_bytes=launch.scratch_bytes,
            )

    def starter(self, words: Tensor, team: OpenMpTeam | None) -> Callable[[], None]:
        threads = max(launch.threads for launch in self.launches)
        scratch_bytes = max(launch.threads * launch.scratch_bytes for launch in self.launches)
        links = np.ravel([*self._links(words.ctypes.data)])
        # One block holds the chain's launch and job, its board, and its links.
        board = (JOB_OFFSET + size_of(ChainJob)) // 8
        first_link = board + round_up(pool.FIRST_WORKER + 2 * threads, CACHE_LINE // 8)
        memory, address = aligned_bytes(8 * (first_link + links.size), zeroed=True)
        own = memory.view(np.int64)
        job = ChainJob(address, address + 8 * board, address + 8 * first_link, len(self.launches))
        own[JOB_OFFSET // 8 :][: len(job)] = job
        own[board + pool.YIELD], own[first_link:] = SYSTEM.yield_function(), links
        entry = compiler.kernel("host.chain:task", ChainJob, compiler.Build())
        share = round_up(ceil_div(scratch_bytes, threads), PAGE)
        start, cells = pool.starter(entry, own, threads, threads, share, False, team), own.data

        def start_chain() -> None:
            cells[board + pool.WORKERS] = 1
            start()

        return start_chain


def _joined(launches: list[KernelLaunch]) -> list[Any]:
    return [Chain(tuple(launches))] if len(launches) >= _LEAST_LINKS else launches


def chained(steps: Iterable[Any]) -> list[Any]:
    """`steps`, with chains for runs of CPU launches. None is so long that Ctrl-C has to wait."""
    found: list[Any] = []
    run: list[KernelLaunch] = []
    work = 0.0
    for step in steps:
        is_link = isinstance(step, KernelLaunch) and not step.is_long
        if not is_link or work + step.work > LONG_WORK:
            found += _joined(run)
            run, work = [], 0.0
        if is_link:
            run.append(step)
            work += step.work
        else:
            found.append(step)
    return found + _joined(run)

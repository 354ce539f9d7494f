"""How evenly each benchmark shape's tasks would fill more threads. It counts, and times nothing.

A call goes as far as its launches, whose jobs are read and not run. An attention task's size is the
rows times the blocks of keys that it multiplies, before any mask. Other kernels' tasks are equal.
"""

import argparse
import ctypes
import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import framework
from benchmarks import report, tables
from benchmarks.best import ours
from benchmarks.best.case import AgainstTheBest
from benchmarks.dense import Dense
from framework.kernels.cpu.attention import schedule
from framework.kernels.cpu.attention.records import BLOCK, FEW_TILES, LEAF_BLOCKS, Job, Tiling
from framework.kernels.cpu.host.launch import KernelLaunch
from framework.kernels.cpu.host.records import JOB_OFFSET, ArrayRecord
from framework.runtime import frame, programs

THREADS = (8, 64)


def _words(address: int, count: int) -> list[int]:
    return [*(ctypes.c_int64 * count).from_address(address)]


def _array(address: int) -> tuple[int, list[int]]:
    """Its data's address, and its shape."""
    record = ArrayRecord(*_words(address, len(ArrayRecord._fields)))
    return record.data, _words(record.shape, record.ndim)


class Attention:
    """One launch of an attention kernel. Each method gives a kernel's task sizes, in order."""

    def __init__(self, launch: KernelLaunch, address: int) -> None:
        job = self.job = Job(*_words(address, len(Job._fields)))
        self.tiling = Tiling(*_words(job.tiling, len(Tiling._fields)))
        self.dtype, count = launch.build.dtype, self.tiling.sequences

        def each(array: int, default: Any) -> np.ndarray:
            return np.broadcast_to(_words(_array(array)[0], count) if array else default, count)

        queries = each(job.query_lengths, _array(job.query)[1][1])
        keys = each(job.key_lengths, _array(job.key)[1][1])
        offsets = each(job.offsets, job.offset + job.offset_from_end * (keys - queries))
        self.queries, self.order = queries, each(job.order, range(count))
        self.seen = [*map(self._seen, queries, keys, offsets)]

    def _seen(self, queries: int, keys: int, offset: int) -> np.ndarray:
        """`[tile, block]`: a tile's rows, if any of them sees the block."""
        job, fold, lanes = self.job, self.tiling.fold, schedule.lanes_per_tile(self.dtype)
        starts = np.arange(0, queries * fold, lanes).repeat(self.tiling.group // fold)[:, None]
        ends = np.minimum(starts + lanes, queries * fold)
        blocks = np.arange(0, keys, BLOCK)
        is_seen = blocks + BLOCK > starts // fold + offset - job.left
        return (ends - starts) * (is_seen & (blocks <= (ends - 1) // fold + offset + job.right))

    def _chunks(self, sequence: int) -> list[np.ndarray]:
        seen, tiles = self.seen[sequence], self.tiling.tiles
        return [seen[first : first + tiles].sum(axis=0) for first in range(0, len(seen), tiles)]

    def _splits(self, sequence: int, blocks: np.ndarray, leaf: int) -> np.ndarray:
        first, span = self.seen[sequence].any(axis=0).argmax(), max(self.tiling.span, leaf)
        starts = first + span * np.arange(self.tiling.splits)
        return np.array([blocks[start : start + span].sum() for start in starts])

    def forward(self) -> Iterator[int]:
        tiling, sizes = self.tiling, []
        for sequence in self.order[self.queries[self.order] > tiling.narrow_length]:
            leaf = LEAF_BLOCKS[1 if len(self.seen[sequence]) * tiling.key_heads < FEW_TILES else 2]
            unit = [self._splits(sequence, chunk, leaf) for chunk in self._chunks(sequence)[::-1]]
            sizes += [*np.concatenate(unit)] * tiling.key_heads
        return (sum(sizes[n : n + tiling.grain]) for n in range(0, len(sizes), tiling.grain))

    def narrow_forward(self) -> Iterator[int]:
        tiling = self.tiling
        sizes = [
            self._splits(n, seen.sum(axis=0), LEAF_BLOCKS[0])
            * (self.queries[n] <= tiling.narrow_length)
            for n, seen in enumerate(self.seen)
        ]
        for run in range(0, tiling.sequences, tiling.tiles):
            for head in range(0, tiling.key_heads, tiling.tile_heads):
                heads = min(tiling.tile_heads, tiling.key_heads - head)
                yield from heads * sum(sizes[run : run + tiling.tiles])

    def backward(self) -> Iterator[int]:
        tiling, parts = self.tiling, self.tiling.parts
        sizes = np.zeros((tiling.slices, parts), np.int64)
        for rank, sequence in enumerate(self.order):
            cells = np.zeros(parts, np.int64)
            for number, chunk in enumerate(self._chunks(sequence)):
                part = min(number % (2 * parts), -(number + 1) % (2 * parts))
                cells[part] += chunk[(part + self.job.phase) % parts :: parts].sum()
            for head in range(tiling.key_heads):
                sizes[(rank * tiling.key_heads + head) % tiling.slices] += cells
        return iter(sizes.ravel())


class Tasks(NamedTuple):
    kernel: str
    threads: int
    sizes: list[int]

    @property
    def longest(self) -> int:
        """The busiest thread's share, when each takes the next task as it comes free."""
        loads = [0] * self.threads
        for size in self.sizes:
            heapq.heapreplace(loads, loads[0] + size)
        return max(loads)


def launches(call: Callable[[], Any], threads: int) -> list[Tasks]:
    found = []

    def starter(launch: KernelLaunch, words: np.ndarray, team: None) -> Callable[[], None]:
        def start() -> None:
            package, _, kernel = launch.path.removesuffix(":task").partition(".")
            sizes = [1] * launch.tasks
            if package == "attention" and hasattr(Attention, kernel):
                job = words[launch.record.first :].ctypes.data + JOB_OFFSET
                sizes = [*getattr(Attention(launch, job), kernel)()]
                assert len(sizes) <= launch.tasks, f"{kernel} is no longer cut as is counted here"
            name = f"{package} {kernel.removeprefix('narrow_').partition(':')[0]}"
            found.append(Tasks(name, launch.threads, [size for size in sizes if size]))

        return start

    before = framework.get_num_threads()
    framework.set_num_threads(threads)
    try:
        with (
            mock.patch.object(KernelLaunch, "starter", starter),
            mock.patch.object(frame, "chained", list),
            mock.patch.object(programs, "_entries", OrderedDict()),
        ):
            call()
    finally:
        framework.set_num_threads(before)
    return found


class Balance(NamedTuple):
    tasks: int  # in a launch, but for empty ones
    threads: int  # that the call finds worth using
    busy: float  # their share of time with a task


def balances(call: Callable[[], Any], threads: int) -> dict[str, Balance]:
    """By kernel, over all its launches."""
    found, by_kernel = launches(call, threads), {}
    for kernel in dict.fromkeys(each.kernel for each in found):
        own = [each for each in found if each.kernel == kernel]
        busy = sum(sum(x.sizes) for x in own) / sum(x.threads * x.longest for x in own)
        by_kernel[kernel] = Balance(
            max(len(x.sizes) for x in own), max(x.threads for x in own), busy
        )
    return by_kernel


def our_call(case: Any) -> Callable[[], Any]:
    if isinstance(case, AgainstTheBest):
        return ours.attention(case.problem())[0]
    return (replace(case, against="PyTorch") if isinstance(case, Dense) else case).race().ours.call


def counts() -> Iterator[tuple[tables.Row, str, list[Balance]]]:
    """Each kernel of each CPU case, with its balance for each of THREADS."""
    for row in (*tables.cpu(), *tables.best()):
        call = our_call(row.case)
        found = [balances(call, threads) for threads in THREADS]
        yield from ((row, kernel, [each[kernel] for each in found]) for kernel in found[0])


def table() -> Iterator[str]:
    yield "| Work | Shape | Kernel | " + " | ".join(f"Given {n} threads" for n in THREADS) + " |"
    yield "|---|---|---|" + "--:|" * len(THREADS)
    listed = set()
    for row, kernel, found in counts():
        cells = (str(row.case), kernel, *("{} on {}: {:.0%}".format(*each) for each in found))
        if cells not in listed:
            listed.add(cells)
            yield f"| {row.work} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    writes, text = parser.parse_args().write, "\n".join(table())
    print(text)
    if writes:
        report.replace_section(Path(__file__).parents[1] / "docs/performance.md", "balance", text)

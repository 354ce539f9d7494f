"""Checks each candidate tile size of the CUDA attention kernels, times it, and prints the winners.

Run `python3 scripts/tune_tiles.py` on a machine with a GPU. It needs no install, only what
gpu_check.sh needs, and ends within ten minutes. Each winner is printed as an entry for its table.
With `--floats` it tunes float32 and float64 on tensor cores instead, and times plain cores too.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.base.devices import Device, device_of
from framework.base.dtypes import BFLOAT16, BOOL, FLOAT32, DType
from framework.kernels.cuda.attention import launch as attention
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.attention.hopper import tiling as hopper_tiling
from framework.kernels.cuda.attention.hopper.tiling import Shape
from framework.kernels.cuda.attention.shared import tiling, variants
from framework.kernels.cuda.attention.shared.tiling import FORWARD, KEY_VALUE_GRAD, QUERY_GRAD
from framework.kernels.cuda.host import runtime, switches
from framework.kernels.lowering.problem import Problem
from framework.runtime.adapter import runner_on_arrays
from framework.testing import GPU, Target, available_targets
from tests.kernels.cuda import harness

Tiles = tuple[int, ...]
Timer = Callable[[Callable[[], None]], float]


class Workload(NamedTuple):
    batch: int = 4
    length: int = 4096
    hidden: int = 2048  # heads times head size


class Family(NamedTuple):
    table: dict[str, dict[int, Any]]  # by kernel and width, tiles without and with a mask
    backend: str
    dtype: DType
    seconds: int  # its share of the ten minutes
    workload: Workload = Workload()


FLOAT_FAMILIES = {
    f"{dtype}_tensor_cores": Family(table, "tiled", dtype, 140, Workload(2, 2048, 2048))
    for dtype, table in tiling.FLOAT_TENSOR_CORE_TILES.items()
}
USUAL_FAMILIES = {
    "tensor_cores": Family(tiling.TENSOR_CORE_TILES, "flash", BFLOAT16, 160),
    "hopper": Family(hopper_tiling.SHAPES, "flash", BFLOAT16, 260),
    "plain_cores": Family(tiling.PLAIN_CORE_TILES, "tiled", FLOAT32, 140),
}
FAMILIES = USUAL_FAMILIES | FLOAT_FAMILIES
_PORTABLE_TILES = {
    "tensor_cores": ((16, 32), (16, 48), (16, 64), (16, 128), (32, 32), (32, 64)),
    "plain_cores": ((8, 32), (16, 32), (16, 64), (32, 32)),
    "float32_tensor_cores": ((16, 16), (16, 32), (16, 48), (16, 64), (32, 16), (32, 32)),
    "float64_tensor_cores": ((16, 16), (16, 32), (16, 48), (16, 64)),
}
_HOPPER_COLUMNS = {
    FORWARD: {64: (96, 128), 128: (64, 96, 128), 256: (48, 64, 80)},
    QUERY_GRAD: {64: (64, 96, 128), 128: (48, 64, 96), 256: (32,)},
    KEY_VALUE_GRAD: {64: (64, 80, 96), 128: (32, 48, 64), 256: (32, 48)},
}


class Entry(NamedTuple):
    """One place in a table of tile sizes."""

    family: str
    kernel: str
    width: int
    masked: bool

    @property
    def current(self) -> Tiles:
        return FAMILIES[self.family].table[self.kernel][self.width][self.masked]

    def __str__(self) -> str:
        return f"{self.family} {self.kernel} {self.width} {'masked' if self.masked else 'plain'}"


def entries(family: str) -> list[Entry]:
    """Plain attention comes first, in case time runs out."""
    table = FAMILIES[family].table
    return [
        Entry(family, k, w, masked)
        for masked in (False, True)
        for k in table
        for w in table[k]
        if family != "hopper" or w in _HOPPER_COLUMNS[k]  # at the widest, only one shape fits
    ]


def candidates(entry: Entry, shared_limit: int) -> list[Tiles]:
    """The current tiles first."""
    if entry.family != "hopper":
        return list(dict.fromkeys([entry.current, *_PORTABLE_TILES[entry.family]]))
    choices = itertools.product(_HOPPER_COLUMNS[entry.kernel][entry.width], (2, 3))
    shapes = [Shape(2, columns, stages, entry.current[-1]) for columns, stages in choices]
    if entry.width == 64 and entry.kernel != KEY_VALUE_GRAD:
        shapes += [Shape(3, columns, 3, 32) for columns in (64, 96, 128)]
    widths = (entry.width, entry.width)
    fitting = [s for s in shapes if s.shared_bytes(entry.kernel, *widths) <= shared_limit]
    return list(dict.fromkeys([entry.current, *fitting]))


@contextlib.contextmanager
def using(entry: Entry, tiles: Tiles) -> Iterator[None]:
    """Calls run with these tiles in the entry's place."""
    by_width = FAMILIES[entry.family].table[entry.kernel]
    pair = list(by_width[entry.width])
    pair[entry.masked] = tiles
    switch = {
        switches.HOPPER: str(int(entry.family == "hopper")),
        switches.UNPROVEN: str(int(entry.family in FLOAT_FAMILIES)),
    }
    with (
        mock.patch.dict(by_width, {entry.width: tuple(pair)}),
        mock.patch.dict(os.environ, switch),
    ):
        yield


def _unit(device: Device, entry: Entry, tiles: Tiles) -> runtime.Unit:
    family = FAMILIES[entry.family]
    variant = variants.Variant(
        *(entry.kernel, family.dtype, entry.family != "plain_cores", (entry.width, entry.width)),
        mask=BOOL if entry.masked else None,
        defers_scale=entry.kernel == FORWARD,
    )
    with using(entry, tiles):
        if entry.family == "hopper":
            return hopper.specialise(variant)[0].unit
        return variant.unit(variant.tiling(runtime.limits(device).shared_bytes))


def _problem(entry: Entry, batch: int, length: int, heads: int) -> Problem:
    problem = _inputs(FAMILIES[entry.family].dtype, batch, length, heads, entry.width)
    keeps = (np.arange(length) < 0.9 * length).reshape(1, 1, 1, length)
    return dataclasses.replace(problem, mask=keeps if entry.masked else None)


@functools.cache
def _inputs(dtype: DType, batch: int, length: int, heads: int, width: int) -> Problem:
    return harness.make(dtype, batch, length, length, (heads, heads), (width, width))


def gpu_seconds(call: Callable[[], None]) -> float:
    """The median of a few batches of calls, each of which keeps the GPU's queue full."""
    cuda = sys.modules["cupy"].cuda
    times = []
    for _ in range(3):
        start, end = cuda.Event(), cuda.Event()
        call()
        start.record()
        for _ in range(4):
            call()
        end.record()
        end.synchronize()
        times.append(cuda.get_elapsed_time(start, end) / 4e3)
    return statistics.median(times)


class Trial:
    """Checks and times one entry's candidates."""

    def __init__(self, target: Target, entry: Entry, workload: Workload) -> None:
        self.target, self.entry, self.xp = target, entry, sys.modules["cupy"]
        self.family = FAMILIES[entry.family]
        self.gradients = None if entry.kernel == FORWARD else ()
        self.small = dataclasses.replace(_problem(entry, 1, 333, 1), right=0)
        self.wanted = harness.expected(self.small, self.gradients)
        large = _problem(entry, workload.batch, workload.length, workload.hidden // entry.width)
        self.large = harness.with_outputs(harness.mapped(target.to_device, large), self.xp)

    def check(self) -> None:
        found = harness.run(self.target, self.xp, self.family.backend, self.small, self.gradients)
        harness.compare(found, self.wanted, self.family.dtype)

    def seconds(self, timer: Timer) -> float:
        """A full pass and a causal one. Backward's time includes its other kernels'."""
        forward, backward = harness.BUILDERS[self.family.backend]
        total = 0.0
        for right in (None, 0):
            problem = dataclasses.replace(self.large, right=right)
            call = runner_on_arrays(forward, problem)
            if self.entry.kernel != FORWARD:
                call()
                room = {name: self.xp.empty_like(problem.key) for name in ("query", "key", "value")}
                grads = dataclasses.replace(problem, **room, out=problem.value, lse=None, mask=None)
                call = runner_on_arrays(backward, problem, grads)
            total += timer(call)
        return total

    def seconds_on_plain_cores(self, timer: Timer) -> float:
        with mock.patch.dict(os.environ, {switches.UNPROVEN: "0"}):
            return self.seconds(timer)


def tune(
    target: Target,
    plan: dict[Entry, list[Tiles]],
    workload: Workload,
    timer: Timer,
    deadline: float,
) -> dict[Entry, Tiles | None]:
    """Each entry's fastest correct candidate: None if there is none, and absent if time ran out."""
    device = device_of(target.to_device(np.zeros(1)))
    winners: dict[Entry, Tiles | None] = {}
    pool = ThreadPoolExecutor(os.cpu_count())
    builds = {
        (entry, tiles): pool.submit(runtime.image, device, _unit(device, entry, tiles))
        for entry, choices in plan.items()
        for tiles in choices
    }
    try:
        for entry, choices in plan.items():
            if time.monotonic() > deadline:
                print(f"{entry}: out of time", flush=True)
                continue
            trial, times = Trial(target, entry, workload), {}
            for tiles in choices:
                # Named first, so that the log shows which kernel hung.
                print(f"  {entry} {tiles}:", end=" ", flush=True)
                try:
                    builds[entry, tiles].result()
                    with using(entry, tiles):
                        trial.check()
                        times[tiles] = trial.seconds(timer)
                    print(f"{times[tiles] * 1e3:.3f} ms", flush=True)
                except (AssertionError, RuntimeError) as error:
                    print(f"FAILED: {str(error)[:300]}", flush=True)
            winners[entry] = min(times, key=times.__getitem__, default=None)
            plain = trial.seconds_on_plain_cores(timer) if entry.family in FLOAT_FAMILIES else None
            print(_verdict(entry, winners[entry], times, plain), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return winners


def _verdict(
    entry: Entry, winner: Tiles | None, times: dict[Tiles, float], plain: float | None
) -> str:
    if winner is None:
        return f"{entry}: NO CANDIDATE PASSED"
    gain = "the current tiles did not pass"
    if entry.current in times:
        gain = f"{times[entry.current] / times[winner]:.2f}x the current tiles"
    if plain is not None:
        gain += f", {plain / times[winner]:.2f}x plain cores"
    return f"{entry}: winner {winner}, {times[winner] * 1e3:.3f} ms, {gain}"


def _runs_on(name: str, capability: int) -> bool:
    if name in FLOAT_FAMILIES:
        return capability in attention.FLOAT_CAPABILITIES[FAMILIES[name].dtype]
    return capability == 90 if name == "hopper" else capability >= 80


def _tune_family(name: str) -> int:
    family = FAMILIES[name]
    deadline = time.monotonic() + 0.85 * family.seconds
    if GPU not in available_targets():
        print("tune_tiles: CuPy finds no GPU")
        return 2
    with GPU.context():
        device = device_of(GPU.to_device(np.zeros(1)))
        card = device.xp.cuda.runtime.getDeviceProperties(device.ordinal)["name"].decode()
        print(f"{name} on {card}, {family.workload}", flush=True)
        if not _runs_on(name, device.capability):
            print(f"{name}: not tuned on sm_{device.capability}")
            return 0
        limit = runtime.limits(device).shared_bytes
        plan = {entry: candidates(entry, limit) for entry in entries(name)}
        winners = tune(GPU, plan, family.workload, gpu_seconds, deadline)
    return int(any(winners.get(entry) is None for entry in plan))


def run_apart(commands: Iterable[tuple[Sequence[str], float]]) -> int:
    """A process for each command, since a kernel that faults or hangs takes its process along.

    The lines on single candidates come first, and the verdicts last.
    """
    verdicts, status = [], 0
    for command, seconds in commands:
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds, check=False)
            output, code = done.stdout, done.returncode
        except subprocess.TimeoutExpired as late:
            output, code = (late.stdout or b"") + f"\nSTOPPED after {seconds} s".encode(), 1
        for line in output.decode().splitlines():
            if line.startswith(" "):
                print(line, flush=True)
            else:
                verdicts.append(line)
        status = status or code
    print("\n".join(verdicts))
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, help="tune only this, with no time-out")
    parser.add_argument("--floats", action="store_true", help="tune floats on tensor cores")
    options = parser.parse_args()
    if options.family:
        return _tune_family(options.family)
    script = (sys.executable, __file__, "--family")
    families = FLOAT_FAMILIES if options.floats else USUAL_FAMILIES
    return run_apart(((*script, name), family.seconds) for name, family in families.items())


if __name__ == "__main__":
    sys.exit(main())

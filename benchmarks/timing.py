"""Checks the contenders' results, then times them in turn."""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from framework.testing import TOLERANCE, relative_error

_PAUSE = 0.03  # seconds, for the last contender's threads to stop spinning
_TURN = 0.03  # seconds of calls in one turn
_MOST_CHECKED = 200_000  # elements
_OUT_OF_THE_RACE = 2  # a peer this many times slower than the best is timed only once


class Contender(NamedTuple):
    call: Callable[[], Any]
    # The call's results as NumPy arrays in our layout. None where they are random.
    read: Callable[[Any], list[np.ndarray]] | None
    turn: Callable[[], float] | None = None  # for one that is timed in another process


@dataclass
class Race:
    ours: Contender
    peers: dict[str, Contender]
    dtype: np.dtype
    flops: float = 0
    bytes_read: float = 0
    least: float = 0.05  # errors are relative to at least this size, as a gradient may cancel to 0
    expected: Callable[[], list[np.ndarray]] | None = None  # for results that no peer can match
    wait: Callable[[], None] = lambda: None  # until the device is idle
    unranked: dict[str, Contender] = field(default_factory=dict)  # timed, but never the best peer
    tolerance: float | None = None  # if not the dtype's
    error: Callable[[list[np.ndarray]], float] | None = None  # of our results, to be reported


class Result(NamedTuple):
    seconds: float
    peers: dict[str, float]
    unranked: dict[str, float]
    flops: float
    bytes_read: float
    error: float | None = None

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.best_peer] / self.seconds

    def against(self, prefixes: tuple[str, ...]) -> "Result":
        """With only the peers whose names start so."""
        return self._replace(peers={n: x for n, x in self.peers.items() if n.startswith(prefixes)})


def turn(call: Callable[[], Any], wait: Callable[[], None] = lambda: None) -> float:
    """Seconds for one call, after a pause and a call that warms the caches and the threads."""
    time.sleep(_PAUSE)

    def timed(count: int) -> float:
        gc.disable()  # a full collection outlasts many calls, and falls on anyone's turn
        try:
            start = time.perf_counter()
            for _ in range(count):
                call()
            wait()
            return (time.perf_counter() - start) / count
        finally:
            gc.enable()

    first = timed(1)
    if first > 10 * _TURN:
        return first
    count = max(1, round(_TURN / 3 / timed(1))) if first < _TURN / 3 else 1
    return statistics.median(timed(count) for _ in range(3 if first < 4 * _TURN else 1))


def _sampled(array: np.ndarray) -> np.ndarray:
    """All of a small result, and elements from all over a large one."""
    return array.flat[:: array.size // _MOST_CHECKED | 1] if array.size > _MOST_CHECKED else array


def checked_peers(race: Race) -> dict[str, Contender]:
    """The peers that take the case. Our result must agree with theirs, or with `expected`."""
    ours = race.ours.read(race.ours.call())

    def agrees(theirs: list[np.ndarray]) -> bool:
        pairs = zip(map(_sampled, ours), map(_sampled, theirs), strict=True)
        # Both sides round, and gradients get twice the tolerance.
        limit = (race.tolerance or TOLERANCE[race.dtype]) * (4 if len(ours) > 1 else 2)
        return all(relative_error(a, b, floor=race.least * b.size**0.5) <= limit for a, b in pairs)

    confirmed, peers = race.expected is not None and agrees(race.expected()), {}
    for name, peer in race.peers.items():
        try:
            result = peer.call()
        except RuntimeError as error:
            # A peer in this process fails when it has no kernel. One elsewhere says that apart.
            if peer.turn is not None and not isinstance(error, NotImplementedError):
                print(f"{name} is left out: {error}", file=sys.stderr)
            continue
        if peer.read is None or agrees(peer.read(result)):
            peers[name] = peer
            confirmed |= peer.read is not None
        else:
            print(f"{name} is left out: its result differs from ours", file=sys.stderr)
    if not (confirmed and peers):
        raise AssertionError("no peer runs this case and confirms our result")
    return peers


def run(race: Race, rounds: int) -> Result:
    peers, others = checked_peers(race), {}
    for name, contender in race.unranked.items():
        try:
            contender.call()
            others[name] = contender
        except RuntimeError:
            continue
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        best = min((min(times[name]) for name in peers if name in times), default=np.inf)
        for name, contender in {"ours": race.ours, **peers, **others}.items():
            if name in peers and min(times.get(name, [0])) > _OUT_OF_THE_RACE * best:
                continue
            seconds = contender.turn() if contender.turn else turn(contender.call, race.wait)
            times.setdefault(name, []).append(seconds)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    return Result(
        medians["ours"],
        {name: medians[name] for name in peers},
        {name: medians[name] for name in others},
        race.flops,
        race.bytes_read,
        race.error and race.error(race.ours.read(race.ours.call())),
    )

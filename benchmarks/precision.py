"""Speed beside error, for each level and half type. Every rival multiplies float32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import framework
from benchmarks.arrays import Setting
from benchmarks.best import roster
from benchmarks.best.case import AgainstTheBest, worker
from benchmarks.best.ours import attention
from benchmarks.best.problem import Problem
from benchmarks.dense import Dense
from benchmarks.language_model import Encoder
from benchmarks.tables import Row
from benchmarks.timing import Race
from framework.testing import TOLERANCE, relative_error

_HIGH_TOLERANCE = 5e-4


def _in(dtype: Any, problem: Problem) -> Problem:
    return Problem(*(x.astype(dtype) for x in problem[:3]), *problem[3:])


@dataclass(frozen=True)
class Prefill(AgainstTheBest):
    """Its error is against float64."""

    level: str = "highest"
    processor: str | None = None  # if given, we race our own float32, and both are built for it

    def race(self) -> Race:
        problem, race = self.problem(), super().race()
        rival, exact = _in(np.float32, problem), attention(_in(np.float64, problem)).call()
        plain = roster.OURS._replace(processor=self.processor)
        ours = plain._replace(function="ours:at_high") if self.level == "high" else plain
        race.ours, race.peers = worker(ours).contender(problem), self.peers(rival)
        if self.processor:  # a worker holds one problem at a time, so this is another
            race.peers = {"our float32": worker(plain._replace(peer="rival")).contender(rival)}
        race.tolerance = max(TOLERANCE[race.dtype], _HIGH_TOLERANCE * (self.level == "high"))
        race.error = lambda results: relative_error(results[0], exact)
        return race


@dataclass(frozen=True)
class High(Setting):
    """Another case under "high". Its error is the largest of its results', against "highest"."""

    case: Any
    has_peers: bool = True  # if not, it races "highest"

    def __str__(self) -> str:
        return str(self.case)

    def race(self) -> Race:
        race = self.case.race()
        exact = race.ours
        expected = exact.read(exact.call())
        race.ours = exact._replace(call=framework.precision("high")(exact.call))
        if self.has_peers:
            race.unranked = {"our float32": exact}
        else:
            race.peers, race.unranked = {"our float32": exact}, {}
        race.tolerance = _HIGH_TOLERANCE
        race.error = lambda results: max(map(relative_error, results, expected))
        return race


def rows() -> Iterator[Row]:
    long, short = Prefill(1, 2048, 2048, 16, 4, 128, causal=True), Prefill(8, 197, 197, 12, 12, 64)
    yield Row('causal, "highest"', long, 1.25)
    yield Row('causal, "high"', replace(long, level="high"), 2)
    yield Row('dense, "high"', Prefill(1, 2048, 2048, 8, 8, 64, level="high"), 2)
    yield Row('short, "high"', replace(short, level="high"), 1.6)
    yield Row("causal, float16", replace(long, dtype="float16"), 2)
    yield Row("short, float16", replace(short, dtype="float16"), 1.6)
    yield Row("causal, bfloat16 on AVX2", replace(long, dtype="bfloat16", processor="avx2"), 1.5)
    for shape in ((1, 1024, 1024, 12, 12, 64), (1, 2048, 2048, 16, 4, 128)):
        yield Row('training, "high"', High(Dense(*shape, causal=True, backward=True), False), 1.5)
    yield Row('encoder, "high"', High(Encoder(16, 128)), 1.6)

"""A prefill or a decoding step, raced against every peer that is installed."""

import atexit
import functools
from dataclasses import dataclass

from benchmarks.arrays import normal
from benchmarks.best import roster
from benchmarks.best.problem import Problem
from benchmarks.best.worker import Worker
from benchmarks.dense import Shaped
from benchmarks.timing import Contender, Race


@functools.cache
def worker(entry: roster.Entry) -> Worker:
    made = Worker(entry)
    atexit.register(made.close)
    return made


@dataclass(frozen=True)
class AgainstTheBest(Shaped):
    window: int = 0  # how many keys a causal query sees

    def problem(self) -> Problem:
        query_shape = (self.batch, self.queries, self.heads, self.size)
        key_shape = (self.batch, self.keys, self.key_heads, self.size)
        shapes = enumerate((query_shape, key_shape, key_shape), 1)
        arrays = (normal(shape, self.dtype, seed) for seed, shape in shapes)
        return Problem(*arrays, self.causal, self.window)

    def peers(self, problem: Problem) -> dict[str, Contender]:
        installed = roster.installed()
        return {
            name: worker(entry).contender(problem)
            for name, entry in roster.ENTRIES.items()
            if entry.peer in installed
        }

    def race(self) -> Race:
        problem = self.problem()
        visible = (problem.bias() == 0).sum() if self.causal else self.queries * self.keys
        return self.race_of(
            worker(roster.OURS).contender(problem),
            self.peers(problem),
            flops=4 * self.batch * self.heads * int(visible) * self.size,
            bytes_read=2 * problem.key.nbytes if problem.is_decode else 0,
            least=0,
        )

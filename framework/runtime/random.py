"""The stream of random states. Each call that uses dropout takes the next one."""

import itertools
import operator
import secrets

from framework.base.devices import Device
from framework.base.dtypes import Tensor
from framework.base.registry import resolve
from framework.base.system import SYSTEM


def seed(value: int) -> None:
    """Make dropout repeatable: the same calls after the same seed draw the same masks."""
    global _stream, _seeded
    try:
        _stream, _seeded = (operator.index(value) % 2**63, itertools.count()), True
    except TypeError:
        raise TypeError(f"seed: value must be an integer, got {value!r}") from None


def next_state() -> tuple[int, int]:
    """The next (seed, offset) pair."""
    base, offsets = _stream
    return base, next(offsets)


def draw(device: Device, seed_offset: Tensor) -> None:
    if device.kind == "cpu":
        seed_offset[0], seed_offset[1] = next_state()
    else:
        resolve("framework.kernels.cuda.host.seed:fill")(seed_offset, *next_state())


def _after_fork() -> None:
    """Forked workers must not share masks, unless the user asked for a repeatable run."""
    global _stream
    if not _seeded:
        _stream = (secrets.randbits(63), itertools.count())


_stream, _seeded = (secrets.randbits(63), itertools.count()), False
SYSTEM.at_fork(after_in_child=_after_fork)

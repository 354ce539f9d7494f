"""The random state of a traced call, which must be computed in the graph, not fixed in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import get_opaque_trace_state

from framework.runtime import random

_LIMIT = 2**31 - 1  # JAX narrows int64 by default


@dataclass
class _Source:
    key: Any
    trace: Any


source: ContextVar[_Source | None] = ContextVar("dropout_key", default=None)


@contextmanager
def dropout_key(key: Any) -> Iterator[None]:
    token = source.set(_Source(key, get_opaque_trace_state()))
    try:
        yield
    finally:
        source.reset(token)


def _from_stream() -> np.ndarray:
    return (np.array(random.next_state()) % (_LIMIT + 1)).astype(np.int32)


def next_state(name: str) -> Any:
    """From the key that is in force. With none, from `framework.seed`'s stream at each run."""
    if (given := source.get()) is None:
        return io_callback(_from_stream, jax.ShapeDtypeStruct((2,), np.int32), ordered=True)
    if given.trace != get_opaque_trace_state():
        raise ValueError(
            f"{name}: dropout_key was entered outside the function that JAX is tracing, where it "
            "would give the same mask at every run; pass the key in, and enter it inside"
        )
    given.key, drawn = jax.random.split(given.key)
    return jax.random.randint(drawn, (2,), 0, _LIMIT, np.int32)


def for_slices(state: Any, count: int) -> Any:
    """`[count, 2]`: other states, which follow from this one."""
    key = jax.random.wrap_key_data(state.astype(np.uint32), impl="threefry2x32")
    return jax.random.randint(key, (count, 2), 0, _LIMIT, np.int32)

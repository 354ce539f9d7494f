"""What every contender is given. A contender is a function from a `Problem` to a `Prepared`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from framework.base.addresses import aligned_bytes


class NoKernelError(NotImplementedError):
    """The peer has nothing for this kind of problem."""


def require(condition: Any) -> None:
    if not condition:
        raise NoKernelError


def aligned(array: Any, dtype: Any = None) -> np.ndarray:
    """A contiguous copy that starts on a cache line, so that all get the same kind of memory."""
    array = np.asarray(array, dtype)
    copy = aligned_bytes(array.nbytes)[0].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Prepared(NamedTuple):
    call: Callable[[], Any]
    read: Callable[[Any], np.ndarray]  # the call's result, in the order of the query's elements


class Problem(NamedTuple):
    """Arrays are `[batch, length, heads, size]`. A decoding step is one query that sees all."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    causal: bool
    window: int  # how many keys a query sees, or 0 for no limit

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """Batch, queries, keys, heads, key heads and head size."""
        (batch, queries, heads, size), (_, keys, key_heads, _) = self.query.shape, self.key.shape
        return batch, queries, keys, heads, key_heads, size

    @property
    def scale(self) -> float:
        return self.query.shape[3] ** -0.5

    @property
    def is_decode(self) -> bool:
        return self.query.shape[1] == 1

    def bias(self) -> np.ndarray:
        """The causal or windowed pattern, as a `[1, 1, queries, keys]` mask to add."""
        i, j = np.ogrid[: self.query.shape[1], : self.key.shape[1]]
        keep = (j <= i) & (j > i - (self.window or j.size))
        return aligned(np.where(keep, 0, -np.inf)[None, None], self.query.dtype)

    def heads_first(self, groups: bool = True) -> list[np.ndarray]:
        """Query, key and value, `[batch, heads, length, size]`.

        In decoding, a group's heads become query rows, so that the cache is read once. Otherwise,
        for a kernel without `groups`, each key head is repeated.
        """
        batch, _, _, _, key_heads, size = self.sizes
        query, key, value = (x.swapaxes(1, 2) for x in self[:3])
        if self.is_decode:
            query = query.reshape(batch, key_heads, -1, size)
        elif not groups:
            key, value = (x.repeat(query.shape[1] // key_heads, axis=1) for x in (key, value))
        return [aligned(x) for x in (query, key, value)]

    def from_heads_first(self, out: np.ndarray) -> np.ndarray:
        return out if self.is_decode else out.swapaxes(1, 2)

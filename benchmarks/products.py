"""Products with few rows, over more weights than any cache holds."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch.nn import functional

import framework
from benchmarks.arrays import Setting, normal, to_host
from benchmarks.tables import Row
from benchmarks.timing import Contender, Race

_BYTES = 128 << 20


@functools.lru_cache(maxsize=1)
def _weights(dtype: str, size: int) -> np.ndarray:
    return normal((max(1, _BYTES // (size * np.dtype(dtype).itemsize)), size), dtype, 1, 0.03)


@dataclass(frozen=True)
class Product(Setting):
    """`fused_linear` with each of many weights in turn."""

    rows: int
    features: int
    outputs: int
    transposed: bool

    def __str__(self) -> str:
        return f"{self.rows} x {self.features} x {self.outputs}"

    def race(self) -> Race:
        x, sizes = normal((self.rows, self.features), self.dtype, 0), (self.features, self.outputs)
        stack = _weights(self.dtype, self.features * self.outputs)
        weights = list(stack.reshape(-1, *(sizes[::-1] if self.transposed else sizes)))
        rows, tensors = self.torch(x), [self.torch(w if self.transposed else w.T) for w in weights]
        ours = Contender(
            lambda: [framework.fused_linear(x, w, None, self.transposed) for w in weights],
            lambda outs: outs[-1:],
        )
        theirs = Contender(
            lambda: [functional.linear(rows, w) for w in tensors], lambda outs: [to_host(outs[-1])]
        )
        figures = {"flops": 2.0 * self.rows * stack.size, "bytes_read": stack.nbytes}
        return self.race_of(ours, {"PyTorch": theirs}, **figures)


def rows() -> Iterator[Row]:
    large, small = (4096, 4096), (1536, 576)
    kinds = ("float32", large), ("bfloat16", large), ("bfloat16", small)
    for (dtype, sizes), transposed, count in itertools.product(kinds, (True, False), (1, 4, 16)):
        layout = "[out, in]" if transposed else "[in, out]"
        yield Row(f"{layout}, {dtype}", Product(count, *sizes, transposed, dtype=dtype), 1)

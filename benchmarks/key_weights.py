"""`key_weights` beside the `attention` call whose weights it sums."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import framework
from benchmarks.arrays import normal
from benchmarks.tables import Row
from benchmarks.timing import Contender, Race
from framework.base.dtypes import as_dtype

_PAGE = 16
_TARGET = 0.5  # at most twice attention's time


@dataclass(frozen=True)
class Summed:
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    dtype: str = "float32"
    is_paged: bool = False
    has_lse: bool = True

    def __str__(self) -> str:
        sizes = self.batch, self.queries, self.keys, f"{self.heads}/{self.key_heads}", self.size
        return ", ".join(map(str, (*sizes, self.dtype)))

    def race(self) -> Race:
        dtype, group = as_dtype(self.dtype), self.heads // self.key_heads
        query = normal((self.batch, self.queries, self.heads, self.size), dtype, 1)
        stored = self.batch, self.keys, self.key_heads, self.size
        key, value = normal(stored, dtype, 2), normal(stored, dtype, 3)
        with framework.sdpa_kernel("math"):
            expected = framework.key_weights(query[:1, :, :group], key[:1, :, :1], causal=True)
        options: dict[str, Any] = {"causal": True}
        if self.is_paged:
            key, value = (x.reshape(-1, _PAGE, *stored[2:]) for x in (key, value))
            options["block_table"] = np.arange(len(key)).reshape(self.batch, -1)
            options["kv_lens"] = np.full(self.batch, self.keys)
        attend = functools.partial(framework.attention, query, key, value, **options)
        lse = attend(return_lse=True)[1] if self.has_lse else None
        ours = functools.partial(framework.key_weights, query, key, lse, **options)
        return Race(
            Contender(ours, lambda sums: [sums[:1, :group]]),
            {"attention": Contender(attend, None)},
            dtype,
            least=0,
            expected=lambda: [expected],
        )


def rows() -> Iterator[Row]:
    cases = (
        ("prefill", Summed(1, 2048, 2048, 16, 4, 128)),
        ("prefill", Summed(1, 1024, 1024, 12, 12, 64, "bfloat16")),
        ("32 last queries", Summed(1, 32, 8192, 32, 8, 128, "bfloat16")),
        ("decode", Summed(1, 1, 512, 9, 3, 64)),
        ("decode", Summed(3, 1, 3000, 28, 4, 128)),
        ("decode, paged", Summed(4, 1, 4096, 32, 8, 128, "bfloat16", is_paged=True)),
    )
    for work, case in cases:
        yield Row(work, case, _TARGET)
        yield Row(f"{work}, no lse", replace(case, has_lse=False), _TARGET)

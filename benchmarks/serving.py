"""A server's calls. Few peers take them, so each races another way to call this library."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import framework
from benchmarks.arrays import normal
from benchmarks.best.problem import aligned
from benchmarks.dense import Shaped
from benchmarks.timing import Contender, Race
from framework.base.dtypes import FLOAT32, as_dtype

Arguments = dict[str, Any]
_PAGE_SIZE = 16


def _checked(call: Callable[[], np.ndarray]) -> Contender:
    return Contender(call, lambda out: [out])


def _attending(arguments: Arguments) -> Callable[[], np.ndarray]:
    return functools.partial(framework.attention, **arguments)


@dataclass(frozen=True)
class Served(Shaped):
    def arguments(self) -> Arguments:
        rows = (self.batch, self.keys, self.key_heads, self.size)
        return {
            "query": normal((self.batch, self.queries, self.heads, self.size), self.dtype, 1),
            "key": aligned(normal(rows, self.dtype, 2)),
            "value": aligned(normal(rows, self.dtype, 3)),
            "causal": True,
        }

    def paged(self) -> Arguments:
        arguments = self.arguments()
        for name in ("key", "value"):
            arguments[name] = arguments[name].reshape(-1, _PAGE_SIZE, self.key_heads, self.size)
        pages = np.random.default_rng(0).permutation(len(arguments["key"]))
        lengths = np.full(self.batch, self.keys)
        return arguments | {"block_table": pages.reshape(self.batch, -1), "kv_lens": lengths}

    def against(self, arguments: Arguments, name: str, other: Arguments, **figures: Any) -> Race:
        """`other` gives another result, so `math` confirms ours."""

        def expected() -> list[np.ndarray]:
            with framework.sdpa_kernel("math"):
                return [framework.attention(**arguments)]

        features = self.size + arguments["value"].shape[-1]
        return self.race_of(
            _checked(_attending(arguments)),
            {name: Contender(_attending(other), None)},
            expected=expected,
            flops=2 * self.batch * self.queries * self.heads * self.keys * features,
            least=0,
            **figures,
        )


@dataclass(frozen=True)
class EightBit(Served):
    """A cache with a scale for each row."""

    stored: str = "int8"

    def race(self) -> Race:
        plain = self.arguments()
        caches = [aligned(np.zeros(plain["key"].shape, as_dtype(self.stored))) for _ in range(2)]
        scales = {f"{side}_scale": np.empty(caches[0].shape[:-1], FLOAT32) for side in "kv"}
        table, lengths = np.arange(self.batch)[:, None], np.full(self.batch, self.keys)
        framework.write_kv_cache(*caches, plain["key"], plain["value"], table, lengths, **scales)
        narrow = plain | scales | dict(zip(("key", "value"), caches, strict=True))
        return self.against(narrow, f"our {self.dtype}", plain, bytes_read=2 * caches[0].nbytes)


@dataclass(frozen=True)
class Drafts(Served):
    def race(self) -> Race:
        return self.against(self.arguments(), "one token", replace(self, queries=1).arguments())


@dataclass(frozen=True)
class Latent(Served):
    value_size: int = 512

    def race(self) -> Race:
        arguments = self.arguments()
        arguments["value"] = arguments["key"][..., : self.value_size]
        apart = arguments | {"value": aligned(arguments["value"])}
        return self.against(arguments, "values stored apart", apart)


@dataclass(frozen=True)
class Mixed(Served):
    """The first sequence has a chunk of `queries`, and the others decode."""

    def race(self) -> Race:
        paged, count = replace(self, queries=1).paged(), self.queries
        query = normal((count + self.batch - 1, self.heads, self.size), self.dtype, 1)
        bounds = np.array([0, *range(count, count + self.batch)])
        chunk, steps = (
            _attending(
                paged | {"query": part} | {n: paged[n][rows] for n in ("block_table", "kv_lens")}
            )
            for part, rows in ((query[None, :count], np.s_[:1]), (query[count:, None], np.s_[1:]))
        )
        two = Contender(
            lambda: (chunk(), steps()), lambda x: [np.concatenate((x[0][0], x[1][:, 0]))]
        )
        one = _checked(_attending(paged | {"query": query, "cu_seqlens_q": bounds}))
        return self.race_of(one, {"two calls": two}, least=0)


@dataclass(frozen=True)
class SharedPrefix(Served):
    prefix: int = 4096

    def race(self) -> Race:
        unshared, pages = self.paged(), self.prefix // _PAGE_SIZE
        table = unshared["block_table"].copy()
        table[:, :pages] = table[0, :pages]
        attend = functools.partial(
            framework.attention, key=unshared["key"], value=unshared["value"], return_lse=True
        )
        query, rest = unshared["query"], np.ascontiguousarray(table[:, pages:])
        prefix_lens, rest_lens = np.array([self.prefix]), unshared["kv_lens"] - self.prefix

        def by_hand() -> np.ndarray:
            out, lse = attend(query.swapaxes(0, 1), block_table=table[:1], kv_lens=prefix_lens)
            own = attend(query, block_table=rest, kv_lens=rest_lens)
            return framework.merge_attention(out.swapaxes(0, 1), lse.swapaxes(0, 2), *own)[0]

        return self.race_of(
            _checked(_attending(unshared | {"block_table": table})),
            {"no page shared": Contender(_attending(unshared), None)},
            unranked={"merged by hand": _checked(by_hand)},
            expected=lambda: [by_hand()],
            least=0,
        )

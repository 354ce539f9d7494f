"""Paddle's language-model ops, against the same steps in PyTorch.

Our own `attention` on the same keys is timed beside them, to show what the other steps add.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import framework
from benchmarks.arrays import Setting, normal, to_host
from benchmarks.tables import Row
from benchmarks.timing import Contender, Race

_BLOCK = 64


def _tables(positions: int, size: int) -> np.ndarray:
    """Cosines and sines for the two halves of a head, `[2, positions, size]`."""
    angles = np.tile(np.arange(positions)[:, None] * 1e4 ** (-np.arange(0, size, 2) / size), 2)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _turned(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _sdpa(*qkv: torch.Tensor, is_causal: bool = False) -> torch.Tensor:
    return scaled_dot_product_attention(*qkv, is_causal=is_causal, enable_gqa=True)


def _timed(op: Any, *args: Any, **kwargs: Any) -> Contender:
    return Contender(functools.partial(op, *args, **kwargs), lambda out: [to_host(out[0])])


def _peer(function: Any) -> dict[str, Contender]:
    return {"PyTorch": Contender(function, lambda out: [to_host(out)])}


@dataclass(frozen=True)
class _Shape(Setting):
    batch: int
    length: int
    heads: int
    key_heads: int
    size: int

    def __str__(self) -> str:
        return f"{self.batch}, {self.length}, {self.heads}/{self.key_heads}, {self.size}"

    def normal(self, *shape: int, seed: int = 0) -> np.ndarray:
        return normal(shape, self.dtype, seed)

    def projection(self, tokens: int) -> np.ndarray:
        return self.normal(tokens, (self.heads + 2 * self.key_heads) * self.size)

    def split(self, packed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Query, key and value, heads first."""
        heads = packed.view(self.batch, -1, self.heads + 2 * self.key_heads, self.size)
        return heads.transpose(1, 2).split([self.heads, self.key_heads, self.key_heads], 1)

    def torch_tables(self, tables: np.ndarray) -> torch.Tensor:
        return self.torch(tables.astype(self.dtype))

    def with_attention(self, ours: Contender, peer: Any, *qkv: np.ndarray, **options: Any) -> Race:
        alone = Contender(functools.partial(framework.attention, *qkv, **options), None)
        return self.race_of(ours, _peer(peer), unranked={"attention": alone})


class Rotary(_Shape):
    def race(self) -> Race:
        q, k = (
            self.normal(self.batch, self.length, n, self.size) for n in (self.heads, self.key_heads)
        )
        tables = _tables(self.length, self.size)
        cos, sin = self.torch_tables(tables[:, :, None])
        theirs = self.torch(q), self.torch(k)
        op = framework.fused_rotary_position_embedding
        ours = _timed(op, q, k, sin=tables[1], cos=tables[0], use_neox_rotary_style=False)
        return self.race_of(ours, _peer(lambda: [_turned(x, cos, sin) for x in theirs][0]))  # noqa: RUF015


class Masked(_Shape):
    def race(self) -> Race:
        x, last = self.projection(self.batch), self.length - 1
        cache = self.normal(2, self.batch, self.key_heads, self.length, self.size, seed=1)
        angles = _tables(self.length, self.size)[:, last, None]
        ours = _timed(
            *(framework.masked_multihead_attention, x, cache),
            sequence_lengths=np.full(self.batch, last, np.int32),
            rotary_tensor=angles,
            rotary_emb_dims=1,
            use_neox_rotary_style=True,
        )
        packed, (keys, values) = self.torch(x), self.torch(cache.copy())
        cos, sin = self.torch_tables(angles)

        def composed() -> torch.Tensor:
            q, k, v = self.split(packed)
            keys[:, :, last:], values[:, :, last:] = _turned(k, cos, sin), v
            return _sdpa(_turned(q, cos, sin), keys, values).reshape(self.batch, -1)

        query = self.normal(self.batch, 1, self.heads, self.size)
        return self.with_attention(ours, composed, query, *cache.swapaxes(2, 3))


@dataclass(frozen=True)
class Paged(_Shape):
    """PyTorch gets a dense cache, as gathering its pages would cost it more than the step."""

    prefill: bool = False

    def race(self) -> Race:
        count, batch = self.length if self.prefill else 1, self.batch
        past, tables = self.length - count, _tables(self.length, self.size)
        table = np.random.default_rng(0).permutation(batch * self.length // _BLOCK)
        table = table.reshape(batch, -1).astype(np.int32)
        pools = self.normal(2, table.size, self.key_heads, _BLOCK, self.size, seed=1)
        qkv, full = self.projection(batch * count), functools.partial(np.full, batch, dtype="i4")
        bounds = np.arange(batch + 1, dtype=np.int32) * count
        ours = _timed(
            *(framework.block_multihead_attention, qkv.copy(), *pools),
            *(full(count * self.prefill), full(past), full(count), None, None, bounds, None, table),
            rope_emb=tables[:, None, :, None],
            use_neox_style=True,
        )
        dense = pools[:, table].swapaxes(2, 3).reshape(2, batch, self.key_heads, -1, self.size)
        packed, (keys, values) = self.torch(qkv), self.torch(dense)
        cos, sin = self.torch_tables(tables[:, past:])

        def composed() -> torch.Tensor:
            q, k, v = self.split(packed)
            keys[:, :, past:], values[:, :, past:] = _turned(k, cos, sin), v
            out = _sdpa(_turned(q, cos, sin), keys, values, is_causal=self.prefill)
            return out.transpose(1, 2).reshape(batch * count, -1)

        query = self.normal(batch, count, self.heads, self.size)
        paging = {"block_table": table, "kv_lens": full(self.length), "causal": True}
        return self.with_attention(ours, composed, query, *pools.swapaxes(2, 3), **paging)


class Varlen(_Shape):
    """Causal, on sequences from an eighth of the length to all of it."""

    def race(self) -> Race:
        lengths = np.linspace(self.length // 8, self.length, self.batch).astype(int)
        bounds = np.cumsum([0, *lengths])
        heads = self.heads, self.key_heads, self.key_heads
        qkv = [self.normal(bounds[-1], n, self.size, seed=seed) for seed, n in enumerate(heads)]
        sizes = bounds, bounds, self.length, self.length
        ours = _timed(framework.flash_attn_varlen_func, *qkv, *sizes, causal=True)
        theirs = [self.torch(x).transpose(0, 1)[None] for x in qkv]

        def composed() -> torch.Tensor:
            each = ([x[:, :, a:b] for x in theirs] for a, b in itertools.pairwise(bounds))
            return torch.cat([_sdpa(*x, is_causal=True)[0].transpose(0, 1) for x in each])

        packing = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "causal": True}
        return self.with_attention(ours, composed, *qkv, **packing)


def rows() -> Iterator[Row]:
    small, large = (1, 512, 9, 3, 64), (4, 2048, 32, 8, 128)
    cases = (
        ("rotation, one token", Rotary(1, 1, 32, 8, 128), 2),
        ("rotation", Rotary(1, 1024, 32, 8, 128), 2),
        *(("masked decode", Masked(*shape), 2) for shape in (small, large)),
        *(("block decode", Paged(*shape), 1.5) for shape in (small, large)),
        ("block prefill", Paged(2, 512, 16, 4, 128, prefill=True), 1.5),
        ("varlen", Varlen(8, 512, 12, 4, 64), 1.5),
    )
    for dtype in ("float32", "bfloat16"):
        for work, case, target in cases:
            yield Row(f"{work}, {dtype}", replace(case, dtype=dtype), target)

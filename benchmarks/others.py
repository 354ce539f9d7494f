"""Cases for the variable-length, sparse, fused and cache ops. Their peer is PyTorch."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import framework
from benchmarks.arrays import Setting, normal, to_host
from benchmarks.peers import sdpa
from benchmarks.timing import Contender, Race


@dataclass(frozen=True)
class Ragged(Setting):
    """Against a loop of calls, each on its own contiguous sequence."""

    sequences: int
    shortest: int
    longest: int
    heads: int
    size: int
    causal: bool = False
    op: str = "flash_attn_unpadded"

    def __str__(self) -> str:
        lengths = f"{self.sequences} of {self.shortest} to {self.longest}"
        return f"{lengths}, {self.heads}/{self.heads}, {self.size}"

    def race(self) -> Race:
        lengths = np.random.default_rng(0).integers(self.shortest, self.longest + 1, self.sequences)
        ends = np.cumsum([0, *lengths])
        q, k, v, grad = (normal((ends[-1], self.heads, self.size), self.dtype, n) for n in range(4))
        present = np.arange(self.longest) < lengths[:, None]

        def padded(x: np.ndarray) -> np.ndarray:
            dense = np.zeros((*present.shape, *x.shape[1:]), x.dtype)
            dense[present] = x
            return np.ascontiguousarray(dense.swapaxes(1, 2))

        op, inputs = getattr(framework, self.op), {"query": q, "key": k, "value": v}
        packing = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "scale": self.size**-0.5}
        packing |= {
            "max_seqlen_q": self.longest,
            "max_seqlen_k": self.longest,
            "causal": self.causal,
        }
        if self.op == "flash_attn_unpadded":
            ours = self.our_contender(op, inputs, grad, **packing)
        elif self.op == "flash_attn_varlen_qkvpacked":
            inner = self.our_contender(
                op, {"qkv": np.stack([q, k, v], 1)}, grad, **packing, varlen_padded=False
            )
            ours = inner._replace(
                read=lambda r: [
                    y for x in inner.read(r) for y in (x.swapaxes(0, 1) if x.ndim == 4 else [x])
                ]
            )
        else:
            inputs = {name: padded(x) for name, x in inputs.items()}
            inner = self.our_contender(
                op, inputs, padded(grad), seq_lens=lengths, kv_seq_lens=lengths, causal=self.causal
            )
            ours = inner._replace(read=lambda r: [x.swapaxes(1, 2)[present] for x in inner.read(r)])

        calls = []
        for start, end in itertools.pairwise(ends):
            *rows, rows_grad = (
                np.ascontiguousarray(x[None, start:end].swapaxes(1, 2)) for x in (q, k, v, grad)
            )
            calls.append(
                self.torch_contender(
                    lambda *qkv: sdpa(*qkv, is_causal=self.causal), rows, rows_grad
                )
            )

        def joined(results: list[Any]) -> list[np.ndarray]:
            pieces = zip(
                *(call.read(result) for call, result in zip(calls, results, strict=True)),
                strict=True,
            )
            return [np.concatenate(piece, axis=2)[0].swapaxes(0, 1) for piece in pieces]

        loop = Contender(lambda: [each.call() for each in calls], joined)
        flops = 4.0 * (lengths**2).sum() * self.heads * self.size * (3.5 if self.backward else 1)
        return self.race_of(ours, {"PyTorch loop": loop}, flops=flops / (1 + self.causal))


@dataclass(frozen=True)
class Sparse(Setting):
    length: int
    entries: int  # in a row
    heads: int
    size: int

    def __str__(self) -> str:
        return f"1, {self.length}, {self.length}, {self.heads}/{self.heads}, {self.size}"

    def race(self) -> Race:
        shape = (1, self.heads, self.length, self.size)
        q, k, v, grad = (normal(shape, self.dtype, seed) for seed in range(4))
        # One column from each of `entries` equal stretches: sorted, distinct and scattered.
        stretch = self.length // self.entries
        picks = np.random.default_rng(0).integers(
            0, stretch, (self.heads, self.length, self.entries)
        )
        columns = (
            (picks + stretch * np.arange(self.entries)).reshape(1, self.heads, -1).astype(np.int32)
        )
        offset = np.tile(
            np.arange(self.length + 1, dtype=np.int32) * self.entries, (1, self.heads, 1)
        )
        inputs = {"query": q, "key": k, "value": v}
        ours = self.our_contender(
            framework.sparse_attention,
            inputs,
            grad,
            sparse_csr_offset=offset,
            sparse_csr_columns=columns,
        )

        def csr(head: int, values: torch.Tensor) -> torch.Tensor:
            return torch.sparse_csr_tensor(
                *indices[head], values, (self.length,) * 2, check_invariants=False
            )

        indices = [(self.torch(offset[0, h]), self.torch(columns[0, h])) for h in range(self.heads)]
        patterns = [
            csr(h, self.torch(np.zeros(columns.shape[2], self.dtype))) for h in range(self.heads)
        ]

        def sampled(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            outs = []
            for h, pattern in enumerate(patterns):
                scores = torch.sparse.sampled_addmm(
                    pattern, q[0, h], k[0, h].T, beta=0, alpha=self.size**-0.5
                )
                # Rows are equally long here, so the peer may use its dense softmax.
                weights = scores.values().view(self.length, -1).softmax(1)
                outs.append(csr(h, weights.view(-1)) @ v[0, h])
            return torch.stack(outs)[None]

        rivals = {"torch.sparse": self.torch_contender(sampled, [q, k, v], grad)}
        if self.backward or self.dtype not in ("float32", "float64"):
            keep = np.zeros((1, self.heads, self.length, self.length), bool)
            np.put_along_axis(keep, columns.reshape(*keep.shape[:3], -1), True, axis=3)
            mask = self.torch(keep)
            rivals["PyTorch, masked"] = self.torch_contender(
                lambda *qkv: sdpa(*qkv, mask), [q, k, v], grad
            )
        return self.race_of(ours, rivals, flops=4.0 * columns.size * self.size)


@dataclass(frozen=True)
class Block(Setting):
    batch: int
    length: int
    heads: int
    size: int
    op: str = "fused_multi_head_attention"

    def __str__(self) -> str:
        return f"{self.batch}, {self.length}, {self.length}, {self.heads}/{self.heads}, {self.size}"

    def race(self) -> Race:
        width = self.heads * self.size
        x, grad = (normal((self.batch, self.length, width), self.dtype, seed) for seed in (0, 1))

        def parameters(**shapes: tuple[int, ...]) -> dict[str, np.ndarray]:
            return {
                name: normal(shape, self.dtype, 2 + n, width**-0.5 if "weight" in name else 1)
                for n, (name, shape) in enumerate(shapes.items())
            }

        def norm(y: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            return functional.layer_norm(y, (width,), scale, bias)

        def attention(x: Any, qkv: Any, qkv_bias: Any, weight: Any, bias: Any, *affine: Any) -> Any:
            heads = functional.linear(x, qkv.view(-1, width), qkv_bias.view(-1))
            context = sdpa(*heads.view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4))
            return norm(
                x + functional.linear(context.transpose(1, 2).flatten(2), weight.T, bias), *affine
            )

        def feedforward(
            x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any, *affine: Any
        ) -> Any:
            hidden = functional.gelu(functional.linear(x, up.T, up_bias))
            return norm(x + functional.linear(hidden, down.T, down_bias), *affine)

        row, qkv, options, products = (width,), (3, self.heads, self.size), {}, 0
        if self.op == "fused_multi_head_attention":
            theirs, products = attention, 4 * width + 2 * self.length
            inputs = parameters(
                qkv_weight=(*qkv, width),
                qkv_bias=qkv,
                linear_weight=row * 2,
                linear_bias=row,
                ln_scale=row,
                ln_bias=row,
            )
        elif self.op == "fused_feedforward":
            theirs, products, options = feedforward, 8 * width, {"activation": "gelu"}
            inputs = parameters(
                linear1_weight=(width, 4 * width),
                linear1_bias=(4 * width,),
                linear2_weight=(4 * width, width),
                linear2_bias=row,
                ln2_scale=row,
                ln2_bias=row,
            )
        else:
            inputs = parameters(residual=x.shape, bias=row, ln_scale=row, ln_bias=row)

            def theirs(x: Any, residual: Any, bias: Any, *affine: Any) -> Any:
                return norm(x + bias + residual, *affine)

        inputs = {"x": x} | inputs
        ours = self.our_contender(
            getattr(framework, self.op), inputs, grad, training=False, **options
        )
        rival = self.torch_contender(theirs, list(inputs.values()), grad)
        return self.race_of(
            ours, {"PyTorch": rival}, flops=2.0 * x.size * products * (1 + 2 * self.backward)
        )


@dataclass(frozen=True)
class Bookkeeping(Setting):
    """`merge_attention` and `write_kv_cache`, against the same in a few PyTorch calls."""

    batch: int
    length: int
    heads: int
    size: int
    op: str = "merge_attention"

    def __str__(self) -> str:
        return f"{self.batch}, {self.length}, {self.heads}, {self.size}"

    def race(self) -> Race:
        shape = (self.batch, self.length, self.heads, self.size)
        a, b, grad = (normal(shape, self.dtype, seed) for seed in range(3))
        if self.op == "merge_attention":
            real = "float64" if self.dtype == "float64" else "float32"
            lse_a, lse_b = (normal((self.batch, self.heads, self.length), real, s) for s in (3, 4))
            inputs = {"out_a": a, "lse_a": lse_a, "out_b": b, "lse_b": lse_b}

            def merge(a: Any, lse_a: Any, b: Any, lse_b: Any) -> Any:
                share = (lse_b - torch.logaddexp(lse_a, lse_b)).exp()
                return torch.lerp(a, b, share.transpose(1, 2)[..., None].to(a.dtype))

            ours = self.our_contender(framework.merge_attention, inputs, grad)
            return self.race_of(
                ours, {"PyTorch": self.torch_contender(merge, list(inputs.values()), grad)}
            )

        pages = self.length // 16 + 2
        table = np.random.default_rng(0).permutation(self.batch * pages).reshape(self.batch, pages)
        lengths, pool = (
            np.full(self.batch, self.length + 5),
            np.zeros((table.size, 16, *shape[2:]), self.dtype),
        )
        inputs = {"key_cache": pool.copy(), "value_cache": pool.copy(), "key": a, "value": b}
        ours = self.our_contender(
            framework.write_kv_cache, inputs, grad, block_table=table, kv_lens=lengths
        )
        keys, values, a, b, table, lengths = map(
            self.torch, (pool.copy(), pool.copy(), a, b, table, lengths)
        )

        def write() -> torch.Tensor:
            position = lengths[:, None] + torch.arange(-self.length, 0, device=self.device)
            slots = (table.gather(1, position // 16) * 16 + position % 16).view(-1)
            keys.flatten(0, 1).index_copy_(0, slots, a.flatten(0, 1))
            values.flatten(0, 1).index_copy_(0, slots, b.flatten(0, 1))
            return keys

        return self.race_of(ours, {"PyTorch": Contender(write, lambda out: [to_host(out)])})

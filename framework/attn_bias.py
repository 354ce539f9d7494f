"""The `attn_bias` classes of `memory_efficient_attention`, as in Paddle."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from framework.base.dtypes import Tensor, as_dtype
from framework.runtime.adapter import adapter_of


class Parts(NamedTuple):
    """A bias as the op's own arguments."""

    tensor: Tensor | None = None
    causal: bool = False
    q_bounds: Sequence[int] | None = None
    k_bounds: Sequence[int] | None = None
    k_lengths: Sequence[int] | None = None
    causal_diagonal: Tensor | None = None


def parts(attn_bias: Any) -> Parts:
    return attn_bias.parts() if isinstance(attn_bias, AttentionBias) else Parts(attn_bias)


class AttentionBias:
    def parts(self) -> Parts:
        return Parts()

    def materialize(self, shape: Sequence[int], dtype: Any = np.float32) -> Tensor:
        """The equivalent additive mask, as a NumPy array. The op itself never builds it."""
        tensor, causal, q_bounds, k_bounds, k_lengths, diagonal = self.parts()
        rows, columns = q_bounds or (0, shape[-2]), k_bounds or (0, shape[-1])
        mask = np.full(shape, -np.inf, as_dtype(dtype))
        for block, (first, end) in enumerate(itertools.pairwise(rows)):
            start = columns[block]
            count = columns[block + 1] - start if k_lengths is None else k_lengths[block]
            reach = count if not causal else 0 if diagonal is None else int(diagonal[block])
            seen = np.tri(end - first, count, reach, dtype=bool)
            mask[..., first:end, start : start + count] = np.where(seen, 0, -np.inf)
        tensor = adapter_of(tensor).to_array(tensor)
        return mask if tensor is None else (mask + np.asarray(tensor)).astype(dtype)


class LowerTriangularMask(AttentionBias):
    """Causal, with the diagonal starting at the top left."""

    def parts(self) -> Parts:
        return Parts(causal=True)

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


@dataclass(eq=False)
class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """Causal, plus a tensor that is added to the scores."""

    bias: Tensor

    def parts(self) -> Parts:
        return Parts(self.bias, causal=True)


@dataclass
class SeqLenInfo:
    """Where each of several concatenated sequences starts."""

    seqstart: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Sequence[int]) -> Self:
        return cls([0, *itertools.accumulate(map(operator.index, seqlens))])

    @property
    def max_seqlen(self) -> int:
        return max((end - start for start, end in self.intervals()), default=0)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cut `[1, tokens, ...]` into `[batch size, length, ...]` pieces."""
        if tuple(x.shape[:2]) != (1, self.seqstart[-1]):
            raise ValueError(f"split: x must be [1, {self.seqstart[-1]}, ...], got shape {x.shape}")
        sizes = batch_sizes or [1] * (len(self.seqstart) - 1)
        edges = [self.seqstart[index] for index in (0, *itertools.accumulate(sizes))]
        return [
            x[:, start:end].reshape([size, (end - start) // size, *x.shape[2:]])
            for size, (start, end) in zip(sizes, itertools.pairwise(edges), strict=True)
        ]


def _concatenated(tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    lengths = [x.shape[1] for x in tensors for _ in range(x.shape[0])]
    flat = [x.reshape([1, x.shape[0] * x.shape[1], *x.shape[2:]]) for x in tensors]
    return lengths, adapter_of(flat[0]).concatenate(flat, axis=1)


@dataclass
class BlockDiagonalMask(AttentionBias):
    """Sequences concatenated in a batch of 1. Each sees only its own keys."""

    q_seqinfo: SeqLenInfo
    k_seqinfo: SeqLenInfo
    batch_sizes: Sequence[int] | None = None

    def parts(self) -> Parts:
        return Parts(None, False, self.q_seqinfo.seqstart, self.k_seqinfo.seqstart)

    @classmethod
    def from_seqlens(cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None) -> Self:
        keys = q_seqlen if kv_seqlen is None else kv_seqlen
        return cls(SeqLenInfo.from_seqlens(q_seqlen), SeqLenInfo.from_seqlens(keys))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """The mask and the concatenation of `[batch, length, ...]` tensors."""
        lengths, joined = _concatenated(tensors)
        mask = cls.from_seqlens(lengths)
        mask.batch_sizes = [x.shape[0] for x in tensors]
        return mask, joined

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        mask, query = cls.from_tensor_list(tensors_q)
        lengths, key = _concatenated(tensors_k)
        mask.k_seqinfo = SeqLenInfo.from_seqlens(lengths)
        return mask, query, key, None if tensors_v is None else _concatenated(tensors_v)[1]

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self.batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self.batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo != self.k_seqinfo:
            raise ValueError("split: query and key lengths differ; use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self.batch_sizes)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Block-diagonal, and causal from the top left of each block."""

    def parts(self) -> Parts:
        return super().parts()._replace(causal=True)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(AttentionBias):
    """Block `b` has `kv_seqlen[b]` keys in its slot, and keeps `j <= i + causal_diagonal[b]`."""

    q_seqinfo: SeqLenInfo
    k_seqinfo: SeqLenInfo
    kv_seqlen: Sequence[int]
    causal_diagonal: Tensor | None = None

    def parts(self) -> Parts:
        starts = self.q_seqinfo.seqstart, self.k_seqinfo.seqstart
        return Parts(None, True, *starts, self.kv_seqlen, self.causal_diagonal)

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Tensor | None = None,
    ) -> Self:
        slots = SeqLenInfo.from_seqlens([kv_padding] * len(kv_seqlen))
        return cls(SeqLenInfo.from_seqlens(q_seqlen), slots, kv_seqlen, causal_diagonal)

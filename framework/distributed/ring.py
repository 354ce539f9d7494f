"""Ring attention: queries stay where they are, while keys and values visit every rank in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from framework import ops
from framework.base import registry
from framework.base.dtypes import Tensor
from framework.distributed.arrays import check_tensors, on_tensors
from framework.distributed.link import Link
from framework.distributed.sharding import TIMEOUT, check_layout, front_length
from framework.interop.torch.autograd import Gradients, final
from framework.interop.torch.library import TORCH
from framework.runtime.autodiff import by_output
from framework.runtime.introspection import explain
from framework.runtime.planning import infer
from framework.runtime.selection import Policy, in_force, policy_of

_ATTENTION, _MERGE = registry.lookup(ops.attention), registry.lookup(ops.merge_attention)
_ALL = slice(None)


def visible_block(
    rank: int, source: int, lengths: Sequence[int], layout: str
) -> tuple[slice, slice]:
    """Under causality, the rows of `rank` that see keys of `source`, and the keys that they see."""
    if source < rank:  # its front is before all of our rows, and its back is after them
        return _ALL, slice(front_length(lengths[source], layout))
    if source > rank:  # all of it lies between our front and our back
        return slice(front_length(lengths[rank], layout), None), _ALL
    return _ALL, _ALL


@dataclass
class _Ring:
    link: Link
    key_lengths: list[int]
    causal: bool
    layout: str
    options: dict[str, Any]  # for `attention`
    policy: Policy

    def shapes(self, tensors: Sequence[torch.Tensor], step: int) -> list[tuple[int, ...]]:
        """Of the tensors like these that arrive for `step`."""
        length = self.key_lengths[self.link.origin(step)]
        return [(x.shape[0], length, *x.shape[2:]) for x in tensors]

    def visits(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> Iterator[tuple[slice, slice, list[Any]]]:
        """For each step: the rows and keys that take part, and their `attention` arguments.

        The next keys and values are in transit while the caller works on these.
        """
        link, pair = self.link, [key, value]
        for step in range(link.size):
            is_last = step == link.size - 1
            arrival = None if is_last else link.hop(pair, self.shapes(pair, step + 1))
            rows = keys = _ALL
            if self.causal:
                rows, keys = visible_block(
                    link.rank, link.origin(step), self.key_lengths, self.layout
                )
            block = query[:, rows], pair[0][:, keys], pair[1][:, keys]
            causal = self.causal and step == 0
            yield rows, keys, _ATTENTION.bind(*block, causal=causal, **self.options)
            if arrival is not None:
                pair = arrival()

    def forward(self, *qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the log-sum-exp, both in the accumulator's dtype."""
        visits = self.visits(*qkv)
        out, lse, *_ = TORCH.forward(_ATTENTION, next(visits)[2])[1]
        out = out.to(lse.dtype)
        for rows, _, args in visits:
            part, part_lse, *_ = TORCH.forward(_ATTENTION, args)[1]
            args = [out[:, rows], lse[:, :, rows], part.to(out.dtype), part_lse]
            out[:, rows], lse[:, :, rows] = TORCH.forward(_MERGE, args)[1]
        return out, lse

    def backward(
        self, saved: Sequence[torch.Tensor], out_grad: torch.Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        query, key, value, out, lse = saved
        names = [name for name, flag in zip(("query", "key", "value"), wanted, strict=True) if flag]
        travelling = [name for name in names if name != "query"]
        # With the whole row's softmax state and output, each block gives its exact share.
        state = torch.stack([lse, (lse != -torch.inf).to(lse.dtype)], dim=-1)
        query_grad = torch.zeros_like(query, dtype=lse.dtype) if wanted[0] else None
        arrival = None
        for step, (rows, keys, args) in enumerate(self.visits(query, key, value)):
            outputs = {"out": out[:, rows], "softmax_state": state[:, :, rows].contiguous()}
            values = [*args, *(outputs.get(output.name) for output in _ATTENTION.outputs)]
            values += by_output(_ATTENTION, out_grad[:, rows])
            found = TORCH.backward(_ATTENTION, values, self.policy, tuple(names))
            if query_grad is not None:
                query_grad[:, rows] += found["query"]
            # Gradient sums follow their keys, one step behind, and the last hop takes them home.
            if arrival is None:
                sums = [found[name].to(lse.dtype) for name in travelling]
            else:
                sums = arrival()
                for name, total in zip(travelling, sums, strict=True):
                    total[:, keys] += found[name]
            arrival = self.link.hop(sums, self.shapes(sums, step + 1))
        assert arrival is not None
        totals = {"query": query_grad} | dict(zip(travelling, arrival(), strict=True))
        grads = (totals.get(name) for name in ("query", "key", "value"))
        return tuple(None if grad is None else grad.to(query.dtype) for grad in grads)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, *qkv: torch.Tensor) -> torch.Tensor:
        out, lse = ring.forward(*qkv)
        out = out.to(qkv[0].dtype)
        ctx.ring = ring
        ctx.save_for_backward(*qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, *out_grads: torch.Tensor) -> Gradients:
        saved = ctx.saved_tensors
        with torch.no_grad():
            grads = ctx.ring.backward(saved, out_grads[0], ctx.needs_input_grad[1:])
        return None, *final("ring_attention", grads, *saved, *out_grads)


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    layout: str = "zigzag",
    group: Any = None,
    timeout: float = TIMEOUT,
) -> Tensor:
    """This rank's rows of `attention` over a sequence that is split across `group`.

    Tensors are this rank's shards, `[batch, length, heads, head size]`, in `layout`, as
    `shard_sequence` makes them. Lengths may differ between ranks, and may be 0. With `causal`, a
    rank's queries and keys are the same tokens. Every rank must make the call, and run its
    backward. No wait for another rank lasts more than `timeout` seconds.
    """
    options = {"scale": scale, "softcap": softcap, "return_lse": True}

    def run(*given: torch.Tensor) -> torch.Tensor:
        qkv, chosen = list(given), {}

        def describe() -> tuple[dict[str, Any], int]:
            check_tensors(query=qkv[0], key=qkv[1], value=qkv[2])
            check_layout(layout)
            args = TORCH.autocast(_ATTENTION, _ATTENTION.bind(*qkv, causal=causal, **options))
            metas = infer(_ATTENTION, TORCH.converted(_ATTENTION, args, TORCH.meta))
            qkv[:] = q, k, v = args[:3]
            backend = explain(ops.attention, q, k, v, **options).backend
            chosen["policy"] = policy_of((backend,), in_force.get().precision)
            if causal and q.shape[1] != k.shape[1]:
                raise ValueError(
                    f"causal needs as many keys as queries, got {k.shape[1]} and {q.shape[1]}"
                )
            return {
                "batch size": q.shape[0],
                "numbers of query and key heads": [q.shape[2], k.shape[2]],
                "key and value head sizes": [k.shape[3], v.shape[3]],
                "dtype": str(q.dtype),
                "device": q.device.type,
                "layout": layout,
                **{name: metas[name] for name in ("causal", "scale", "softcap")},
                "requires_grad": [torch.is_grad_enabled() and x.requires_grad for x in qkv],
            }, k.shape[1]

        link = Link("ring_attention", group, timeout, given[0])
        ring = _Ring(link, link.agree(describe), bool(causal), layout, options, chosen["policy"])
        return _RingAttention.apply(ring, *qkv)

    return on_tensors(run, query, key, value)

"""`merge_attention` on the CPU."""

from typing import Any

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.cpu.host import pool
from framework.kernels.cpu.host.compiler import Build, kernel, processor
from framework.kernels.cpu.host.records import KINDS, size_of
from framework.kernels.cpu.rowwise.records import MergeJob, MergeWork

_ELEMENT_COST = 30  # operations that take as long as one element's passes through memory


def _launch(function: str, sides: tuple[Tensor, ...], *results: Tensor) -> None:
    out_a, lse_a, _, lse_b = sides
    fields: tuple[Any, ...] = (*sides, KINDS[lse_a.dtype], KINDS[lse_b.dtype], *results)
    (batch, length, heads, _), vector_bytes = out_a.shape, processor().vector_bytes
    tasks = batch * -(-length * ACCUMULATOR[out_a.dtype].itemsize // vector_bytes)
    entry = kernel(function, MergeJob, Build(out_a.dtype))
    pool.launch(
        entry,
        MergeJob(*fields),
        tasks,
        out_a.size * _ELEMENT_COST,
        size_of(MergeWork, heads * vector_bytes),
    )


def forward(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    _launch("rowwise.merge:forward", (out_a, lse_a, out_b, lse_b), out, lse, None, None, None, None)


def backward(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, lse: Tensor, *grads: Tensor
) -> None:
    _launch("rowwise.merge:backward", (out_a, lse_a, out_b, lse_b), *grads)

"""`merge_attention` on the CPU."""

from typing import Any

from framework.dtypes import Tensor
from framework.kernels.cpu import pool
from framework.kernels.cpu.compiler import Build, kernel
from framework.kernels.cpu.records import KINDS, size_of
from framework.kernels.cpu.row_records import MOST_LANES, MergeJob, MergeWork

_ELEMENT_COST = 30  # operations that take as long as one element's passes through memory


def _launch(function: str, sides: tuple[Tensor, ...], *results: Tensor) -> None:
    out_a, lse_a, _, lse_b = sides
    fields: tuple[Any, ...] = (*sides, KINDS[lse_a.dtype], KINDS[lse_b.dtype], *results)
    tasks = out_a.shape[0] * -(-out_a.shape[1] // MOST_LANES)
    entry = kernel(function, MergeJob, Build(out_a.dtype))
    pool.launch(entry, MergeJob(*fields), tasks, out_a.size * _ELEMENT_COST, size_of(MergeWork))


def forward(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    _launch("merge:forward", (out_a, lse_a, out_b, lse_b), out, lse, None, None, None, None)


def backward(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, lse: Tensor, *grads: Tensor
) -> None:
    _launch("merge:backward", (out_a, lse_a, out_b, lse_b), *grads)

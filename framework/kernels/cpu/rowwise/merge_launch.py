"""`merge_attention` on the CPU."""

from framework.base.dtypes import ACCUMULATOR
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cpu.host.compiler import Build, processor
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.host.records import KINDS, size_of
from framework.kernels.cpu.rowwise.records import MergeJob, MergeWork
from framework.kernels.program import Builder

_ELEMENT_COST = 30  # operations that take as long as one element's passes through memory


def _launch(program: Builder, path: str, sides: tuple[View, ...], *results: View | None) -> None:
    """`results` are the job's last fields."""
    if sides[0].ndim == 3:  # packed rows are a batch of one
        sides, results = tuple(x[None] for x in sides), tuple(x and x[None] for x in results)
    out_a, lse_a, out_b, lse_b = sides
    job = MergeJob(out_a, lse_a, out_b, lse_b, KINDS[lse_a.dtype], KINDS[lse_b.dtype], *results)
    (batch, length, heads, _), vector_bytes = out_a.shape, processor().vector_bytes
    tasks = batch * ceil_div(length * ACCUMULATOR[out_a.dtype].itemsize, vector_bytes)
    work, scratch_bytes = out_a.size * _ELEMENT_COST, size_of(MergeWork, heads * vector_bytes)
    launch_kernel(program, path, Build(out_a.dtype), job, tasks, work, scratch_bytes)


def forward(
    program: Builder, out_a: View, lse_a: View, out_b: View, lse_b: View, out: View, lse: View
) -> None:
    _launch(program, "rowwise.merge:forward", (out_a, lse_a, out_b, lse_b), out, lse)


def backward(
    program: Builder,
    out_a: View,
    lse_a: View,
    out_b: View,
    lse_b: View,
    lse: View,
    *grads: View | None,
) -> None:
    _launch(program, "rowwise.merge:backward", (out_a, lse_a, out_b, lse_b), *grads)

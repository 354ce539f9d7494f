"""The union of two attention results. A task is a vector of positions of one sequence."""

from framework.kernels.cpu.attention.softmax import factors_of_union, reciprocal
from framework.kernels.cpu.host.records import Array, Vec
from framework.kernels.cpu.rowwise.records import MergeJob, MergeWork
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.elementary import log
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import (
    fetch_kind,
    fetch_reals,
    load,
    locate,
    put_kind,
    put_reals,
    store,
)
from framework.kernels.cpu.simd.rows import Row, get, open_row, write
from framework.kernels.cpu.simd.structs import given, viewer
from framework.kernels.cpu.simd.vectors import fma, lane_sum, real

Place = tuple[int, int, int]  # batch, position, head
_as_work = viewer(MergeWork)


@inline
def _row(tensor: Array, place: Place) -> Row:
    (b, position, h), strides = place, tensor.strides
    start = tensor.data + b * strides[0] + position * strides[1] + h * strides[2]
    return open_row(start, strides[3], tensor.shape[3])


@inline
def _open(job: MergeJob, task: int, scratch: int) -> tuple[MergeWork, int, int, int]:
    """The task's scratch memory, sequence, first position and number of positions."""
    work, length = _as_work(scratch), job.out.shape[1]
    work.matrix_bytes = job.out.shape[2] * build.LANES * build.REAL_BYTES
    b, band = divmod(task, ceil_div(length, build.LANES))
    return work, b, band * build.LANES, min(build.LANES, length - band * build.LANES)


@native
def _shares(job: MergeJob, work: MergeWork, b: int, first: int, h: int, count: int) -> Vec:
    """Leave each side's share of the weight in `work`, and give the merged log-sum-exp."""
    lse_a = fetch_kind(job.lse_a_kind, locate(job.lse_a, b, h, first), job.lse_a.strides[2], count)
    lse_b = fetch_kind(job.lse_b_kind, locate(job.lse_b, b, h, first), job.lse_b.strides[2], count)
    top, weight_a, weight_b = factors_of_union(lse_a, lse_b)
    total = weight_a + weight_b
    store(work.share_a + h * build.LANES, weight_a * reciprocal(total))
    store(work.share_b + h * build.LANES, weight_b * reciprocal(total))
    return top + log(total)


@native
def forward(job: MergeJob, task: int, scratch: int) -> None:
    (work, b, first, count), heads = _open(job, task, scratch), job.out.shape[2]
    for h in range(heads):
        put_reals(locate(job.lse, b, h, first), _shares(job, work, b, first, h, count), count)
    for n in range(count):
        for h in range(heads):
            place, cell = (b, first + n, h), h * build.LANES + n
            a, other, out = _row(job.out_a, place), _row(job.out_b, place), _row(job.out, place)
            share_a, share_b = work.share_a[cell], work.share_b[cell]
            for at in range(0, out[2], build.LANES):
                write(out, at, fma(get(a, at), share_a, get(other, at) * share_b))


@native
def backward(job: MergeJob, task: int, scratch: int) -> None:
    (work, b, first, count), heads = _open(job, task, scratch), job.out.shape[2]
    for h in range(heads):
        _shares(job, work, b, first, h, count)
    for n in range(count):
        for h in range(heads):
            place, cell, gap = (b, first + n, h), h * build.LANES + n, real(0)
            a, other, out = _row(job.out_a, place), _row(job.out_b, place), _row(job.out, place)
            a_grad, b_grad = _row(job.out_a_grad, place), _row(job.out_b_grad, place)
            share_a, share_b = work.share_a[cell], work.share_b[cell]
            for at in range(0, out[2], build.LANES):
                grad = get(out, at)
                gap = fma(grad, get(a, at) - get(other, at), gap)
                write(a_grad, at, grad * share_a)
                write(b_grad, at, grad * share_b)
            work.gaps[cell] = lane_sum(gap)
    for h in range(heads):
        cell, lse_grad = h * build.LANES, real(0)
        shares_a, shares_b = load(work.share_a + cell), load(work.share_b + cell)
        if given(job.lse):
            lse_grad = fetch_reals(locate(job.lse, b, h, first), job.lse.strides[2], count)
        pull = shares_a * shares_b * load(work.gaps + cell)
        grad_a, grad_b = shares_a * lse_grad + pull, shares_b * lse_grad - pull
        put_kind(job.lse_a_kind, locate(job.lse_a_grad, b, h, first), grad_a, count)
        put_kind(job.lse_b_kind, locate(job.lse_b_grad, b, h, first), grad_b, count)

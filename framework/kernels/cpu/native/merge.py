"""The union of two attention results. A task is MOST_LANES positions of one sequence."""

from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.elementary import log
from framework.kernels.cpu.native.language import inline, native
from framework.kernels.cpu.native.memory import (
    fetch,
    fetch_kind,
    fetch_reals,
    load,
    locate,
    put,
    put_kind,
    put_reals,
    store,
)
from framework.kernels.cpu.native.simd import fma, lane_sum, real
from framework.kernels.cpu.native.softmax import factors_of_union, reciprocal
from framework.kernels.cpu.native.structs import given, viewer
from framework.kernels.cpu.records import Array, Vec
from framework.kernels.cpu.row_records import MOST_LANES, MergeJob, MergeWork

Place = tuple[int, int, int]  # batch, position, head
Row = tuple[int, int, int]  # address, stride, size
_as_work = viewer(MergeWork)


@inline
def _row(tensor: Array, place: Place) -> Row:
    return locate(tensor, place[0], place[1], place[2]), tensor.strides[3], tensor.shape[3]


@inline
def _get(row: Row, at: int) -> Vec:
    return fetch(row[0] + at * row[1], row[1], row[2] - at)


@inline
def _set(row: Row, at: int, x: Vec) -> None:
    put(row[0] + at * build.STORED_BYTES, x, row[2] - at)


@native
def _shares(job: MergeJob, work: MergeWork, b: int, first: int, h: int, count: int) -> Vec:
    """Leave each side's share of the weight in `work`, and give the merged log-sum-exp."""
    lse_a = fetch_kind(job.lse_a_kind, locate(job.lse_a, b, h, first), job.lse_a.strides[2], count)
    lse_b = fetch_kind(job.lse_b_kind, locate(job.lse_b, b, h, first), job.lse_b.strides[2], count)
    top, weight_a, weight_b = factors_of_union(lse_a, lse_b)
    total = weight_a + weight_b
    store(work.share_a, weight_a * reciprocal(total))
    store(work.share_b, weight_b * reciprocal(total))
    return top + log(total)


@inline
def _band(job: MergeJob, task: int) -> tuple[int, int, int]:
    length = job.out.shape[1]
    b, band = divmod(task, (length + MOST_LANES - 1) // MOST_LANES)
    return b, band * MOST_LANES, min(length, (band + 1) * MOST_LANES)


@native
def forward(job: MergeJob, task: int, scratch: int) -> None:
    work, (b, start, end) = _as_work(scratch), _band(job, task)
    for first in range(start, end, build.LANES):
        count = min(build.LANES, end - first)
        for h in range(job.out.shape[2]):
            put_reals(locate(job.lse, b, h, first), _shares(job, work, b, first, h, count), count)
            for n in range(count):
                place, share_a, share_b = (b, first + n, h), work.share_a[n], work.share_b[n]
                a, b_row, out = _row(job.out_a, place), _row(job.out_b, place), _row(job.out, place)
                for at in range(0, out[2], build.LANES):
                    _set(out, at, fma(_get(a, at), share_a, _get(b_row, at) * share_b))


@native
def backward(job: MergeJob, task: int, scratch: int) -> None:
    work, (b, start, end) = _as_work(scratch), _band(job, task)
    for first in range(start, end, build.LANES):
        count = min(build.LANES, end - first)
        for h in range(job.out.shape[2]):
            _shares(job, work, b, first, h, count)
            for n in range(count):
                place, gap = (b, first + n, h), real(0)
                a, b_row, out = _row(job.out_a, place), _row(job.out_b, place), _row(job.out, place)
                a_grad, b_grad = _row(job.out_a_grad, place), _row(job.out_b_grad, place)
                for at in range(0, out[2], build.LANES):
                    grad = _get(out, at)
                    gap = fma(grad, _get(a, at) - _get(b_row, at), gap)
                    _set(a_grad, at, grad * work.share_a[n])
                    _set(b_grad, at, grad * work.share_b[n])
                work.gaps[n] = lane_sum(gap)
            share_a, share_b, lse_grad = load(work.share_a), load(work.share_b), real(0)
            if given(job.lse):
                lse_grad = fetch_reals(locate(job.lse, b, h, first), job.lse.strides[2], count)
            pull = share_a * share_b * load(work.gaps)
            grad_a, grad_b = share_a * lse_grad + pull, share_b * lse_grad - pull
            put_kind(job.lse_a_kind, locate(job.lse_a_grad, b, h, first), grad_a, count)
            put_kind(job.lse_b_kind, locate(job.lse_b_grad, b, h, first), grad_b, count)

"""Attention over a CSR pattern on the CPU."""

import math
from typing import Any

from framework.base.dtypes import ACCUMULATOR
from framework.base.numbers import ceil_div, round_up
from framework.base.view import View
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel, thread_count
from framework.kernels.cpu.host.records import size_of
from framework.kernels.cpu.rowwise.records import MOST_LANES, STRETCH, SparseJob, SparseWork
from framework.kernels.lowering.sparse import SparseProblem
from framework.kernels.program import Builder

_TASK_WORK = 2e7
_LEAST_TASKS = 64
_REUSE, _MOST_COPIED = 16, 4 << 20
# Forward takes the keys and the values of a larger head in turns, for so many entries at a time.
_MOST_CACHED, _EARLY_ENTRIES = 768 << 10, 1 << 18
_GATHER_COST = 8  # operations that take as long as reading one scattered element


def _work(problem: SparseProblem) -> float:
    batch, heads, rows, size = problem.query.shape
    features = size + problem.value.shape[3] + MOST_LANES
    return batch * heads * (problem.columns.shape[2] + 4 * rows) * features * _GATHER_COST


def _launch(
    program: Builder,
    function: str,
    problem: SparseProblem,
    tensor: View,
    band: int,
    spare_rows: int,
    **fields: Any,
) -> None:
    """Run a task for each `band` of rows in each head of `tensor`."""
    query, key, value, offsets, columns, key_mask, pair_mask, out, state = problem
    row = round_up(max(query.shape[3], value.shape[3]), MOST_LANES)
    job = SparseJob(
        query=query,
        key=key,
        value=value,
        out=out,
        state=state,
        offsets=offsets,
        columns=columns,
        key_mask=key_mask,
        pair_mask=pair_mask,
        offset_bytes=offsets.itemsize,
        column_bytes=columns.itemsize,
        key_mask_bytes=0 if key_mask is None else key_mask.itemsize,
        pair_mask_bytes=0 if pair_mask is None else pair_mask.itemsize,
        scale=problem.scale,
        row=row,
        band=band,
        **fields,
    )
    row_bytes = row * ACCUMULATOR[query.dtype].itemsize
    scratch_bytes = size_of(SparseWork, row_bytes) + spare_rows * row_bytes
    scratch_bytes += (job.early_entries + MOST_LANES) * ACCUMULATOR[query.dtype].itemsize
    tasks = math.prod(tensor.shape[:2]) * ceil_div(tensor.shape[2], band)
    path, build = f"sparse.kernels:{function}", Build(query.dtype, flags=("sparse",))
    launch_kernel(program, path, build, job, tasks, _work(problem), scratch_bytes)


def _by_query(program: Builder, function: str, problem: SparseProblem, **grads: View) -> None:
    (batch, heads, rows, size), keys = problem.query.shape, problem.key.shape[2]
    pieces = ceil_div(4 * thread_count(program, _work(problem)), batch * heads)
    head_bytes = 2 * keys * max(size, problem.value.shape[3]) * problem.key.itemsize
    # A row that straddles cache lines is slower to read, which counts when it is read often.
    if problem.columns.shape[2] >= _REUSE * pieces * keys > 0 and head_bytes <= _MOST_COPIED:
        is_masked = problem.key_mask is not None or problem.pair_mask is not None
        takes_turns = head_bytes > _MOST_CACHED and not (grads or is_masked)
        fields = {"copies_head": True, "early_entries": _EARLY_ENTRIES * takes_turns, **grads}
        _launch(
            program, function, problem, problem.query, ceil_div(rows, pieces), 2 * keys, **fields
        )
        return
    # Tasks are small, as rows may differ widely in length.
    band = math.ceil(batch * heads * rows / max(_LEAST_TASKS, _work(problem) / _TASK_WORK))
    _launch(program, function, problem, problem.query, band, STRETCH, **grads)


def forward(program: Builder, problem: SparseProblem) -> None:
    _by_query(program, "forward", problem)


def backward(program: Builder, problem: SparseProblem, grads: SparseProblem) -> None:
    (batch, key_heads, keys, _), query = problem.key.shape, problem.query
    fields = {f"{name}_grad": getattr(grads, name) for name in ("out", "query", "key", "value")}
    entries = (*query.shape[:2], problem.columns.shape[2])
    fields["factors"] = program.zeros((*entries, 2), ACCUMULATOR[query.dtype])
    _by_query(program, "query_grad", problem, **fields)
    if keys:
        # Each band goes through the whole pattern, so cut only enough to share the heads evenly.
        threads, units = thread_count(program, _work(problem)), batch * key_heads
        band = ceil_div(keys, 1 if units >= 4 * threads else threads // math.gcd(units, threads))
        # Each key has two rows of sums, two that they are carried to, and 8 bytes for a count.
        _launch(
            program, "key_grad", problem, problem.key, band, 4 * band + ceil_div(band, 8), **fields
        )

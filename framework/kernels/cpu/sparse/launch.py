"""Attention over a CSR pattern on the CPU."""

import math
from typing import Any

import numpy as np

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.cpu.host import pool
from framework.kernels.cpu.host.compiler import Build, kernel
from framework.kernels.cpu.host.records import round_up, size_of
from framework.kernels.cpu.rowwise.records import MOST_LANES, STRETCH, SparseJob, SparseWork
from framework.kernels.lowering.sparse import SparseProblem
from framework.kernels.tracing import allocate

_TASK_WORK = 2e7
_LEAST_TASKS = 64
_REUSE, _MOST_COPIED = 16, 4 << 20
_GATHER_COST = 8  # operations that take as long as reading one scattered element


def _work(problem: SparseProblem) -> float:
    batch, heads, rows, size = problem.query.shape
    features = size + problem.value.shape[3] + MOST_LANES
    return batch * heads * (problem.columns.shape[2] + 4 * rows) * features * _GATHER_COST


def _launch(
    function: str,
    problem: SparseProblem,
    tensor: Tensor,
    band: int,
    spare_rows: int,
    *grads: Tensor,
    copies_head: bool = False,
) -> None:
    """Run a task for each `band` of rows in each head of `tensor`."""
    query, key, value, *pattern, out, state = problem
    row = round_up(max(query.shape[3], value.shape[3]), MOST_LANES)
    fields: tuple[Any, ...] = (
        *(query, key, value, out, state, *pattern),
        *(0 if array is None else array.itemsize for array in pattern),
        *(problem.scale, row, band, copies_head, *(grads or [None] * 5)),
    )
    row_bytes = row * ACCUMULATOR[query.dtype].itemsize
    scratch_bytes = size_of(SparseWork, row_bytes) + spare_rows * row_bytes
    tasks = math.prod(tensor.shape[:2]) * -(-tensor.shape[2] // band)
    entry = kernel(f"sparse.kernels:{function}", SparseJob, Build(query.dtype, flags=("narrow",)))
    pool.launch(entry, SparseJob(*fields), tasks, _work(problem), scratch_bytes)


def _by_query(function: str, problem: SparseProblem, *grads: Tensor) -> None:
    (batch, heads, rows, size), keys = problem.query.shape, problem.key.shape[2]
    pieces = -(-4 * pool.thread_count(_work(problem)) // (batch * heads))
    head_bytes = 2 * keys * max(size, problem.value.shape[3]) * problem.key.itemsize
    # A row that straddles cache lines is slower to read, which counts when it is read often.
    if problem.columns.shape[2] >= _REUSE * pieces * keys > 0 and head_bytes <= _MOST_COPIED:
        _launch(
            function, problem, problem.query, -(-rows // pieces), 2 * keys, *grads, copies_head=True
        )
        return
    # Tasks are small, as rows may differ widely in length.
    band = math.ceil(batch * heads * rows / max(_LEAST_TASKS, _work(problem) / _TASK_WORK))
    _launch(function, problem, problem.query, band, STRETCH, *grads)


def forward(problem: SparseProblem) -> None:
    _by_query("forward", problem)


def backward(problem: SparseProblem, grads: SparseProblem) -> None:
    (batch, key_heads, keys, _), query = problem.key.shape, problem.query
    factors = allocate(
        np, (*query.shape[:2], problem.columns.shape[2], 2), ACCUMULATOR[query.dtype], True
    )
    arrays = grads.out, grads.query, grads.key, grads.value, factors
    _by_query("query_grad", problem, *arrays)
    if keys:
        # Each band goes through the whole pattern, so cut only enough to share the heads evenly.
        threads, units = pool.thread_count(_work(problem)), batch * key_heads
        band = -(-keys // (1 if units >= 4 * threads else threads // math.gcd(units, threads)))
        # Each key has two rows of sums, two that they are carried to, and 8 bytes for a count.
        _launch("key_grad", problem, problem.key, band, 4 * band + -(-band // 8), *arrays)

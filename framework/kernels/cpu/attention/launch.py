"""Attention on the CPU: each pass's schedule, and the memory that its tasks share."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from framework.base.dtypes import ACCUMULATOR, BYTE, FLOAT32, FLOAT64, INT64, DType, Tensor
from framework.kernels.cpu.attention import schedule
from framework.kernels.cpu.attention.job import launch, longest_first, optional_fields, shapes_of
from framework.kernels.cpu.attention.records import TILE_BYTES, Gradients
from framework.kernels.cpu.host import pool
from framework.kernels.cpu.host.records import pin
from framework.kernels.guards import guarded
from framework.kernels.lowering.problem import Problem
from framework.kernels.math.attention import refuse_bad_indices
from framework.kernels.shared_gradients import adding_both_uses, needs_exact_deltas
from framework.kernels.tracing import allocate, refuse

_COPY_BYTES = 256 << 20  # for the tasks' own copies of a shared gradient, beyond two copies
_MOST_TERMS = 512  # that an element of a mask's gradient sums in float32


def forward(problem: Problem) -> None:
    checked = guarded(problem)
    _forward(checked)
    if checked is not problem:
        refuse()
        refuse_bad_indices(problem)


def _forward(problem: Problem) -> None:
    shapes = shapes_of(problem)
    if not (shapes.sequences and shapes.query_length):
        return
    work = shapes.work
    scheduled = schedule.forward(shapes, pool.thread_count(work))
    plan, tasks = scheduled.plan, scheduled.tasks
    fields = optional_fields(problem, plan, scheduled.narrow)
    if problem.queries is not None and not scheduled.narrow:
        order, share = longest_first(fields)
        tiles = schedule.tiles_in_unit(plan, fields["query_lengths"][order], shapes.dtype)
        ends = np.cumsum(-(-tiles // plan.tiles) * plan.key_heads)
        fields |= {"order": order, "task_ends": ends}
        tasks, work = -(-int(ends[-1]) * plan.splits // plan.grain), work * share
    if plan.splits > 1:
        fields["partials"] = allocate(np, (tasks, plan.tiles, (plan.row + 2) * TILE_BYTES), BYTE)
        fields["arrivals"] = allocate(np, (tasks // plan.splits,), INT64, True)
    launch("attention.forward:task", problem, scheduled, fields, tasks, work)


def _sink_grad(sinks: Tensor, state: Tensor, delta: Tensor) -> Tensor:
    maximum, total = state[..., 0], state[..., 1]
    with np.errstate(all="ignore"):
        weight = np.where(
            total == 0, 0, np.exp(sinks.astype(state.dtype)[:, None] - maximum) / total
        )
    return -(weight * delta).sum(axis=(0, 2), dtype=np.float64)


def _mask_copies(grad: Tensor, count: int, real: DType) -> Tensor | None:
    """Where tasks sum a mask's gradient, unless the gradient itself serves."""
    return None if count == 1 and grad.dtype == real else np.zeros((count, *grad.shape), real)


def _add_up(copies: Tensor, grad: Tensor) -> None:
    for copy in copies[1:]:
        copies[0] += copy
    grad[...] = copies[0]


def _with_exact_deltas(problem: Problem, grads: Problem) -> Problem:
    """`grads`, with a gradient of `lse` that also makes up for the output's rounding."""
    query, key, value = (x.astype(FLOAT32) for x in (problem.query, problem.key, problem.value))
    out = np.zeros(problem.out.shape, FLOAT32)
    _forward(replace(problem, query=query, key=key, value=value, out=out, state=None, lse=None))
    with np.errstate(all="ignore"):  # rows past a length may hold anything
        out -= problem.out.astype(FLOAT32)
        error = -np.einsum("bshd,bshd->bhs", out, grads.out.astype(FLOAT32))
        return replace(grads, lse=error if grads.lse is None else grads.lse + error)


def backward(problem: Problem, grads: Problem) -> None:
    problem = guarded(problem)
    if needs_exact_deltas(problem, grads):
        grads = _with_exact_deltas(problem, grads)
    with adding_both_uses(grads) as apart:
        _backward(problem, apart)


def _backward(problem: Problem, grads: Problem) -> None:
    shapes = shapes_of(problem)
    if not shapes.sequences:
        return
    real, work = ACCUMULATOR[shapes.dtype], 2.5 * shapes.work
    threads, scores = pool.thread_count(work), (shapes.sequences, shapes.heads, *problem.sizes[1:])
    # Where tasks would add into the same elements, each gets a copy, and the copies are summed.
    shared_mask = grads.mask if grads.mask is not None and grads.mask.shape != scores else None
    shared = sum(8 * grad.size for grad in (shared_mask, *grads.hook_tensors) if grad is not None)
    most_tasks = min(threads, max(2, _COPY_BYTES // shared)) if shared else None
    ragged = problem.queries is not None or problem.keys is not None
    scheduled = schedule.backward(shapes, threads, ragged, most_tasks)
    plan, tasks = scheduled.plan, scheduled.tasks

    fields = optional_fields(problem, plan, scheduled.narrow)
    if ragged:
        fields["order"], share = longest_first(fields)
        work *= share
    hook_copies = [None if g is None else np.zeros((tasks, *g.shape)) for g in grads.hook_tensors]
    mask_copies: Tensor = None
    is_double = shared_mask is not None and math.prod(scores) > _MOST_TERMS * shared_mask.size
    if grads.mask is not None:
        count = 1 if shared_mask is None else tasks
        mask_copies = _mask_copies(grads.mask, count, FLOAT64 if is_double else real)
    first_copy = grads.mask if mask_copies is None else mask_copies[0]
    delta = None if grads.sinks is None else allocate(np, scores[:3], real)
    key_sums = query_sums = None
    if plan.parts > 1:
        units = shapes.sequences * shapes.key_heads
        key_sums = allocate(np, (units, *schedule.key_sums_shape(plan)), real)
        query_sums = allocate(np, (units, plan.unit_tiles, plan.row * TILE_BYTES), BYTE)
    arrays = grads.out, grads.lse, grads.query, grads.key, grads.value, delta, first_copy
    copy_bytes = 0 if shared_mask is None or mask_copies is None else mask_copies.strides[0]
    record: tuple[Any, ...] = (*arrays, key_sums, query_sums, int(is_double), copy_bytes)
    fields["grads"] = pin(Gradients(*record))
    function = "attention.narrow_backward:task" if scheduled.narrow else "attention.backward:task"
    for phase in range(plan.parts):
        fields["phase"] = phase
        launch(function, problem, scheduled, fields, tasks, work / plan.parts, hook_copies)

    for copies, grad in zip(
        (mask_copies, *hook_copies), (grads.mask, *grads.hook_tensors), strict=True
    ):
        if copies is not None:
            _add_up(copies, grad)
    if grads.sinks is not None:
        grads.sinks[...] = _sink_grad(problem.sinks, problem.state, delta)

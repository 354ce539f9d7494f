"""Attention on the CPU: each pass's schedule, and the memory that its tasks share."""

import math
from dataclasses import replace

import numpy as np

from framework.base.dtypes import ACCUMULATOR, BYTE, FLOAT32, FLOAT64, INT64, DType, Tensor
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cpu.attention import schedule
from framework.kernels.cpu.attention.int16_launch import Retry, objection_to_int16, product_fields
from framework.kernels.cpu.attention.job import (
    Fields,
    hook_table,
    launch,
    longest_first,
    optional_fields,
    shapes_of,
)
from framework.kernels.cpu.attention.records import TILE_BYTES, Gradients, Tiling
from framework.kernels.cpu.host.launch import thread_count
from framework.kernels.cpu.matmul.int16_launch import MOST_ERROR
from framework.kernels.guards import guarded
from framework.kernels.lowering.problem import Problem
from framework.kernels.lowering.storage import backward_in_one_dtype
from framework.kernels.math.attention import refuse_bad_indices
from framework.kernels.program import Builder, Record
from framework.kernels.shared_gradients import adding_both_uses, may_cancel, needs_exact_deltas

_COPY_BYTES = 256 << 20  # for the tasks' own copies of a shared gradient, beyond two copies
# Putting the longest sequences first, and leaving out empty tasks, takes 10 us of Python.
_LEAST_ORDERED_WORK, _MOST_UNORDERED_TASKS = 3e7, 32
_MOST_TERMS = 512  # that an element of a mask's gradient sums in float32


def forward(program: Builder, problem: Problem) -> None:
    checked = guarded(problem)
    _forward(program, checked)
    if checked is not problem:
        program.call(refuse_bad_indices, problem)


def _task_ends(lengths: Tensor, order: Tensor, tiling: Tiling, dtype: DType) -> Tensor:
    lengths = lengths[order]
    tiles = schedule.tiles_in_unit(tiling, lengths * (lengths > tiling.narrow_length), dtype)
    return np.cumsum(ceil_div(tiles, tiling.tiles) * tiling.key_heads)


def _most_chunks(problem: Problem, tiling: Tiling) -> int:
    """Packed sequences share their rows, so they cannot all be the longest."""
    rows, lanes = math.prod(problem.query.shape[:2]), schedule.lanes_per_tile(problem.query.dtype)
    tiles = (rows * tiling.fold // lanes + tiling.sequences) * (tiling.group // tiling.fold)
    return min(tiling.chunks, (tiles // tiling.tiles + tiling.sequences) * tiling.key_heads)


def _forward_fields(
    program: Builder,
    problem: Problem,
    scheduled: schedule.Schedule,
    places: int,
    parts: int,
    rows: int,
) -> Fields:
    """With splits, each of `places` x `parts` has a softmax state of `rows` for each split."""
    tiling, real = scheduled.tiling, ACCUMULATOR[problem.query.dtype]
    fields = optional_fields(program, problem, tiling, scheduled.narrow)
    if problem.hook is not None:
        fields["hook"] = hook_table(program, problem, problem.hook)
    if tiling.splits > 1:
        state_bytes = 2 * TILE_BYTES + rows * tiling.row * real.itemsize
        fields["partials"] = program.empty((places, tiling.splits, parts, state_bytes), BYTE)
        fields["arrivals"] = program.record([0] * (places * parts))
    return fields


def _narrow_forward(program: Builder, problem: Problem, shapes: schedule.Shapes) -> None:
    work = shapes.work
    scheduled = schedule.narrow_forward(shapes, thread_count(program, work))
    sizes = shapes.sequences, shapes.key_heads, shapes.rows
    fields = _forward_fields(program, problem, scheduled, *sizes)
    fields |= product_fields(program, problem, narrow=True, exact=False)
    launch(program, "narrow_forward", problem, scheduled, fields, scheduled.tasks, work)


def _wide_forward(program: Builder, problem: Problem, shapes: schedule.Shapes, exact: bool) -> None:
    work = shapes.work
    products = product_fields(program, problem, narrow=False, exact=exact)
    scheduled = schedule.wide_forward(shapes, thread_count(program, work), bool(products))
    tiling, chunks = scheduled.tiling, scheduled.tiling.chunks
    is_worth_ordering = work > _LEAST_ORDERED_WORK or scheduled.tasks > _MOST_UNORDERED_TASKS
    if is_ordered := shapes.ragged_queries and is_worth_ordering:
        chunks = _most_chunks(problem, tiling)
    sizes = chunks, tiling.tiles, schedule.lanes_per_tile(shapes.dtype)
    fields = _forward_fields(program, problem, scheduled, *sizes)
    fields |= products
    if is_ordered:
        order = fields["order"] = longest_first(program, fields)
        fields["task_ends"] = program.derive(
            order.shape, INT64, _task_ends, fields["query_lengths"], order, tiling, shapes.dtype
        )
    tasks = ceil_div(chunks * tiling.splits, tiling.grain)
    launch(program, "forward", problem, scheduled, fields, tasks, work)


def _forward(program: Builder, problem: Problem, exact: bool = False) -> None:
    for shapes, narrow in schedule.by_kernel(shapes_of(problem)):
        if narrow:
            _narrow_forward(program, problem, shapes)
        else:
            _wide_forward(program, problem, shapes, exact)


def _sink_grad(sinks: Tensor, state: Tensor, delta: Tensor, grad: Tensor) -> None:
    maximum, total = state[..., 0], state[..., 1]
    with np.errstate(all="ignore"):
        weight = np.where(  # a row in no sequence has no state
            (total == 0) | (delta == 0),
            0,
            np.exp(sinks.astype(state.dtype)[:, None] - maximum) / total,
        )
    grad[...] = -(weight * delta).sum(axis=(0, 2), dtype=np.float64)


def _add_up(copies: Tensor, grad: Tensor) -> None:
    for copy in copies[1:]:
        copies[0] += copy
    grad[...] = copies[0]


def _rounding_error(exact: Tensor, out: Tensor, out_grad: Tensor, lse_grad: Tensor) -> Tensor:
    with np.errstate(all="ignore"):  # rows past a length may hold anything
        exact -= out.astype(FLOAT32)
        error = -np.einsum("bshd,bshd->bhs", exact, out_grad.astype(FLOAT32))
        return error if lse_grad is None else lse_grad + error


def _with_exact_deltas(
    program: Builder, problem: Problem, grads: Problem
) -> tuple[Problem, Problem]:
    """With an exact softmax state, and a gradient of `lse` that makes up for the output's error."""
    wide: dict[str, Tensor] = {
        name: program.dense(getattr(problem, name), FLOAT32) for name in ("query", "key", "value")
    }
    assert problem.state is not None
    out, state = (program.zeros(x.shape, FLOAT32) for x in (problem.out, problem.state))
    _forward(program, replace(problem, **wide, out=out, state=state, lse=None), exact=True)
    entries, rows, heads, _ = out.shape
    given = out, problem.out, grads.out, grads.lse
    lse_grad = program.derive((entries, heads, rows), FLOAT32, _rounding_error, *given)
    return replace(problem, state=state), replace(grads, lse=lse_grad)


def backward(program: Builder, problem: Problem, grads: Problem) -> None:
    if problem.has_own_storage:
        backward_in_one_dtype(program, problem, grads, forward, backward)
        return
    problem = guarded(problem)
    if needs_exact_deltas(problem, grads) or (
        may_cancel(grads) and not objection_to_int16(program, problem)
    ):
        problem, grads = _with_exact_deltas(program, problem, grads)
    with adding_both_uses(grads, program.zeros, program.call) as apart:
        _backward(program, problem, apart, may_cancel(grads))


def _retry(program: Builder, problem: Problem, grads: Problem, noise: Record) -> None:
    """Forward is repeated too, since `dO . O` has the errors of its rounded values."""
    assert problem.state is not None
    out, state = (program.empty(x.shape, x.dtype) for x in (problem.out, problem.state))
    again = replace(problem, out=out, state=state, lse=None)
    with program.holding_back() as launches:
        _forward(program, again, exact=True)
        _backward(program, again, replace(grads, mask=None, sinks=None), exact=True)
    program.launch(Retry(noise, 2 * MOST_ERROR[problem.query.dtype], launches))


def _backward(program: Builder, problem: Problem, grads: Problem, exact: bool) -> None:
    shapes = shapes_of(problem)
    if not shapes.sequences:
        return
    real, work = ACCUMULATOR[shapes.dtype], 2.5 * shapes.work
    threads = thread_count(program, work)
    scores = (shapes.sequences, shapes.heads, *problem.sizes[1:])
    # Where tasks would add into the same elements, each gets a copy, and the copies are summed.
    shared_mask = grads.mask if grads.mask is not None and grads.mask.shape != scores else None
    shared = sum(8 * grad.size for grad in (shared_mask, *grads.hook_tensors) if grad is not None)
    most_tasks = min(threads, max(2, _COPY_BYTES // shared)) if shared else None
    is_int16 = not (exact or objection_to_int16(program, problem))
    scheduled = schedule.backward(shapes, threads, most_tasks, is_int16)
    tiling, tasks = scheduled.tiling, scheduled.tasks

    fields = optional_fields(program, problem, tiling, scheduled.narrow)
    fields |= product_fields(program, problem, scheduled.narrow, exact)
    noise = program.record([0] * (4 * tasks)) if "score_error" in fields else None
    if (shapes.ragged_queries or shapes.ragged_keys) and work > _LEAST_ORDERED_WORK:
        fields["order"] = longest_first(program, fields)
    hook_copies = [
        None if grad is None else program.zeros((tasks, *grad.shape), FLOAT64)
        for grad in grads.hook_tensors
    ]
    if problem.hook is not None:
        fields["hook"] = hook_table(program, problem, problem.hook, hook_copies)
    is_double = shared_mask is not None and math.prod(scores) > _MOST_TERMS * shared_mask.size
    mask_copies: View | None = None  # unless the gradient itself cannot take the sums
    if grads.mask is not None:
        count, dtype = 1 if shared_mask is None else tasks, FLOAT64 if is_double else real
        if count > 1 or grads.mask.dtype != dtype:
            mask_copies = program.zeros((count, *grads.mask.shape), dtype)
    entries, rows, heads, _ = problem.query.shape
    delta = None if grads.sinks is None else program.zeros((entries, heads, rows), real)
    key_sums = query_sums = None
    if tiling.parts > 1:
        units = shapes.sequences * shapes.key_heads
        key_sums = program.empty((units, *schedule.key_sums_shape(tiling)), real)
        query_sums = program.empty((units, tiling.unit_tiles, tiling.row * TILE_BYTES), BYTE)
    fields["grads"] = Gradients(
        out=grads.out,
        lse=grads.lse,
        query=grads.query,
        key=grads.key,
        value=grads.value,
        delta=delta,
        mask=grads.mask if mask_copies is None else mask_copies[0],
        key_sums=key_sums,
        query_sums=query_sums,
        mask_is_double=is_double,
        mask_copy_bytes=mask_copies.strides[0] if shared_mask and mask_copies else 0,
        noise=noise,
    )
    function = "narrow_backward" if scheduled.narrow else "backward"
    for phase in range(tiling.parts):
        launch(
            program,
            function,
            problem,
            scheduled,
            fields | {"phase": phase},
            tasks,
            work / tiling.parts,
        )
    if noise is not None:
        _retry(program, problem, grads, noise)

    for copies, grad in zip(
        (mask_copies, *hook_copies), (grads.mask, *grads.hook_tensors), strict=True
    ):
        if copies is not None:
            program.call(_add_up, copies, grad)
    if grads.sinks is not None:
        program.call(_sink_grad, problem.sinks, problem.state, delta, grads.sinks)

"""Describes a `Problem` to the CPU kernels, and launches them."""

import functools
from typing import Any

import numpy as np

from framework.devices import CPU
from framework.dtypes import ACCUMULATOR, BOOL, INT64, DType, Tensor
from framework.kernels.cpu import pool, schedule
from framework.kernels.cpu.attention_records import (
    BLOCK,
    HOOK_SLOTS,
    OPEN,
    TILE_BYTES,
    Gradients,
    Job,
    Plan,
)
from framework.kernels.cpu.compiler import Build, kernel
from framework.kernels.cpu.records import KINDS, address, pin
from framework.kernels.cpu.schedule import Schedule, Shapes
from framework.kernels.hooks import BoundHook, Hook
from framework.kernels.problem import Problem

_COPY_BYTES = 256 << 20  # for the tasks' own copies of a shared gradient, beyond two copies

Fields = dict[str, Any]  # optional `Job` fields; an array stands for its `Array`


def _shapes(problem: Problem) -> Shapes:
    sequences, query_length, key_length = problem.sizes
    if problem.queries is not None:
        query_length = int(problem.queries.lengths.max(initial=0))
    if problem.keys is not None:
        key_length = max(problem.keys.lengths.tolist(), default=0)
    query, (_, _, key_heads, value_size) = problem.query, problem.value.shape
    return Shapes(
        *(sequences, query_length, key_length, query.shape[2], key_heads),
        *(query.shape[3], value_size, query.dtype, problem.hook is not None),
    )


def _hook_table(hook: BoundHook, operands: list[Tensor], grads: list[Tensor | None]) -> Tensor:
    table = np.zeros(2 * HOOK_SLOTS + 6 * len(operands), INT64)
    table[: len(hook.reals)].view(np.float64)[:] = hook.reals
    table[HOOK_SLOTS : HOOK_SLOTS + len(hook.ints)] = hook.ints
    for row, tensor, grad in zip(
        table[2 * HOOK_SLOTS :].reshape(-1, 6), operands, grads, strict=False
    ):
        sizes = (1,) * (4 - tensor.ndim) + tensor.shape
        row[:] = (tensor.ctypes.data, *sizes, 0 if grad is None else grad.ctypes.data)
    return table


def _mask_fields(problem: Problem, plan: Plan, narrow: bool) -> Fields:
    mask: Tensor = problem.mask
    fields = {"mask": mask, "mask_kind": KINDS[mask.dtype], "pads_keys": problem.pads_keys}
    blocks = -(-plan.key_length // BLOCK)
    if mask.dtype != BOOL:
        fields["peaks"] = np.zeros((plan.sequences, plan.key_heads, blocks))
    per_batch, per_head = (mask.shape[axis] > 1 and mask.strides[axis] != 0 for axis in (0, 1))
    per_batch |= problem.queries is not None or problem.keys is not None
    shared = (plan.sequences if per_batch else 1, plan.key_heads if per_head else 1)
    if not (narrow or fields["pads_keys"]) and shared != (plan.sequences, plan.key_heads):
        fields["levels"] = np.zeros((*shared, plan.unit_tiles, blocks))
    return fields


def _optional_fields(problem: Problem, plan: Plan, narrow: bool) -> Fields:
    fields: Fields = {} if problem.mask is None else _mask_fields(problem, plan, narrow)
    if problem.left is not None:
        fields["left"] = problem.left
    if problem.offset is None:
        fields["offset_from_end"] = 1
    elif type(problem.offset) is not int:
        fields["offsets"] = np.ascontiguousarray(problem.offset, INT64)
    elif problem.offset:
        fields["offset"] = problem.offset
    for side, rows in (("query", problem.queries), ("key", problem.keys)):
        if rows is not None:
            fields[f"{side}_lengths"] = np.ascontiguousarray(rows.lengths, INT64)
            if rows.starts is not None:
                fields[f"{side}_starts"] = np.ascontiguousarray(rows.starts, INT64)
    if problem.block_table is not None:
        used = -(-plan.key_length // (problem.key.shape[1] or 1))
        fields["block_table"] = np.ascontiguousarray(problem.block_table[:, :used], INT64)
    if problem.lse is not None:
        fields["lse"] = problem.lse
    if problem.sinks is not None:
        fields["sinks"] = np.ascontiguousarray(problem.sinks, np.float64)
    if (dropout := problem.dropout) is not None:
        fields["seed_offset"] = np.ascontiguousarray(dropout.seed_offset)
        fields |= {"threshold": dropout.threshold, "gain": dropout.gain}
    return fields


def _longest_first(problem: Problem, fields: Fields) -> tuple[Tensor, float]:
    """The sequences by falling cost, and their cost as a share of the longest lengths' cost."""
    queries, keys = (fields.get(f"{side}_lengths", 1) for side in ("query", "key"))
    cost = queries * (keys + 1)
    full = cost.size * np.max(queries) * (np.max(keys) + 1)
    return np.argsort(-cost, kind="stable"), float(cost.sum() / max(full, 1))


@functools.cache
def _entry(function: str, dtype: DType, hook: Hook | None, narrow: bool) -> int:
    return kernel(function, Job, Build(dtype, hook, ("narrow",) if narrow else ()))


def _launch(
    function: str,
    problem: Problem,
    scheduled: Schedule,
    fields: Fields,
    tasks: int,
    work: float,
    hook_grads: list[Tensor | None] | None = None,
) -> None:
    values = (
        {name: id(v) if type(v) is np.ndarray else v for name, v in fields.items()}
        if fields
        else fields
    )
    query, hook = problem.query, problem.hook
    if hook is not None:
        operands = hook.operands(CPU, ACCUMULATOR[query.dtype])
        table = _hook_table(hook, operands, hook_grads or [None] * len(operands))
        values = values | {"hook": table.ctypes.data}
    job = Job(
        scheduled.pinned[1],  # type: ignore[arg-type]
        *map(address, (query, problem.key, problem.value, problem.out, problem.state)),
        problem.scale,
        OPEN if problem.right is None else problem.right,
        **values,
    )
    entry = _entry(function, query.dtype, None if hook is None else hook.code, scheduled.narrow)
    pool.launch(entry, Job, job, tasks, work, scheduled.scratch_bytes)


def forward(problem: Problem) -> None:
    shapes = _shapes(problem)
    if not (shapes.sequences and shapes.query_length):
        return
    work = shapes.work
    scheduled = schedule.forward(shapes, pool.thread_count(work))
    plan, tasks = scheduled.plan, scheduled.tasks
    fields = _optional_fields(problem, plan, scheduled.narrow)
    if problem.queries is not None and not scheduled.narrow:
        order, share = _longest_first(problem, fields)
        tiles = schedule.tiles_in_unit(plan, fields["query_lengths"][order], shapes.dtype)
        ends = np.cumsum(-(-tiles // plan.tiles) * plan.key_heads)
        fields |= {"order": order, "task_ends": ends}
        tasks, work = int(ends[-1]) * plan.splits, work * share
    if plan.splits > 1:
        fields["partials"] = np.empty((tasks, plan.tiles, (plan.row + 2) * TILE_BYTES), np.uint8)
        fields["arrivals"] = np.zeros(tasks // plan.splits, INT64)
    _launch("forward:task", problem, scheduled, fields, tasks, work)


def _sink_grad(problem: Problem, delta: Tensor) -> Tensor:
    maximum, total = problem.state[..., 0], problem.state[..., 1]  # type: ignore[index]
    with np.errstate(all="ignore"):
        sinks = np.asarray(problem.sinks, maximum.dtype)[:, None]
        weight = np.where(total == 0, 0, np.exp(sinks - maximum) / total)
    return -(weight * delta).sum(axis=(0, 2), dtype=np.float64)


def backward(problem: Problem, grads: Problem) -> None:
    shapes = _shapes(problem)
    if not shapes.sequences:
        return
    real, work = ACCUMULATOR[shapes.dtype], 2.5 * shapes.work
    threads = pool.thread_count(work)
    # Where tasks would add into the same elements, each gets a copy, and the copies are summed.
    scores = (shapes.sequences, shapes.heads, *problem.sizes[1:])
    shared = [grad for grad in grads.hook_tensors if grad is not None]
    mask_is_shared = grads.mask is not None and grads.mask.shape != scores
    copy_bytes = sum(8 * grad.size for grad in (*shared, *[grads.mask] * mask_is_shared))
    most_tasks = min(threads, max(2, _COPY_BYTES // copy_bytes)) if copy_bytes else None
    ragged = problem.queries is not None or problem.keys is not None
    scheduled = schedule.backward(shapes, threads, ragged, most_tasks)
    plan, tasks = scheduled.plan, scheduled.tasks

    fields = _optional_fields(problem, plan, narrow=False)
    if ragged:
        fields["order"], share = _longest_first(problem, fields)
        work *= share
    hook_sums = [None if g is None else np.zeros((tasks, *g.shape)) for g in grads.hook_tensors]
    mask_sums = grads.mask
    if grads.mask is not None and (mask_is_shared or grads.mask.dtype != real):
        copies = np.zeros((tasks if mask_is_shared else 1, *grads.mask.shape), real)
        mask_sums = copies[0]
    delta = None if grads.sinks is None else np.empty(scores[:3], real)
    units = shapes.sequences * shapes.key_heads * (plan.parts > 1)
    key_sums = np.empty((units, shapes.key_length, schedule.key_sums_row(shapes)), real)
    query_sums = np.empty((units, plan.unit_tiles, plan.row * TILE_BYTES), np.uint8)
    record = Gradients(
        *map(
            address, (grads.out, grads.lse, grads.query, grads.key, grads.value, delta, mask_sums)
        ),
        *(copies.strides[0] if mask_is_shared else 0, key_sums.ctypes.data, query_sums.ctypes.data),
    )
    _kept, fields["grads"] = pin(record)
    for fields["phase"] in range(plan.parts):
        _launch("backward:task", problem, scheduled, fields, tasks, work / plan.parts, hook_sums)

    if mask_sums is not grads.mask:
        grads.mask[...] = functools.reduce(
            lambda total, copy: np.add(total, copy, out=total), copies
        )  # type: ignore[index]
    if grads.sinks is not None:
        grads.sinks[...] = _sink_grad(problem, delta)
    for grad, sums in zip(grads.hook_tensors, hook_sums, strict=True):
        if grad is not None and sums is not None:
            grad[...] = sums.sum(axis=0)

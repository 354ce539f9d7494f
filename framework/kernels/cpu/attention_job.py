"""Describes a `Problem` to the CPU kernels, and launches them."""

import functools
from typing import Any

import numpy as np

from framework.devices import CPU
from framework.dtypes import ACCUMULATOR, BOOL, INT64, DType, Tensor
from framework.kernels.cpu import pool
from framework.kernels.cpu.attention_records import (
    BLOCK,
    HOOK_SLOTS,
    OPEN,
    Job,
    Plan,
)
from framework.kernels.cpu.compiler import Build, kernel
from framework.kernels.cpu.records import KINDS
from framework.kernels.cpu.schedule import Schedule, Shapes
from framework.kernels.hooks import BoundHook, Hook
from framework.kernels.problem import Problem

Fields = dict[str, Any]  # optional `Job` fields; an array stands for its `Array`
# A job is built as a list, which takes a microsecond less than a `Job`.
_DEFAULTS = tuple(Job._field_defaults.values())
_POSITIONS = {name: position for position, name in enumerate(Job._fields)}


def shapes_of(problem: Problem) -> Shapes:
    sequences, query_length, heads, size = problem.query.shape
    _, key_length, key_heads, value_size = problem.value.shape
    if problem.queries is not None:
        sequences = len(problem.queries.lengths)
        query_length = max(problem.queries.lengths.tolist(), default=0)
    if problem.keys is not None:
        key_length = max(problem.keys.lengths.tolist(), default=0)
    dtype, has_hook = problem.query.dtype, problem.hook is not None
    return _shapes(
        sequences, query_length, key_length, heads, key_heads, size, value_size, dtype, has_hook
    )


_shapes = functools.lru_cache(maxsize=4096)(Shapes)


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


def optional_fields(problem: Problem, plan: Plan, narrow: bool) -> Fields:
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


def longest_first(fields: Fields) -> tuple[Tensor, float]:
    """The sequences by falling cost, and their cost as a share of the longest lengths' cost."""
    queries, keys = (fields.get(f"{side}_lengths", 1) for side in ("query", "key"))
    cost = queries * (keys + 1)
    full = cost.size * np.max(queries) * (np.max(keys) + 1)
    return np.argsort(-cost, kind="stable"), float(cost.sum() / max(full, 1))


@functools.cache
def _entry(function: str, dtype: DType, hook: Hook | None, narrow: bool) -> int:
    return kernel(function, Job, Build(dtype, hook, ("narrow",) if narrow else ()))


def launch(
    function: str,
    problem: Problem,
    scheduled: Schedule,
    fields: Fields,
    tasks: int,
    work: float,
    hook_grads: list[Tensor | None] | None = None,
) -> None:
    query, hook, state = problem.query, problem.hook, problem.state
    job = [
        scheduled.pinned[1],
        id(query),
        id(problem.key),
        id(problem.value),
        id(problem.out),
        0 if state is None else id(state),
        problem.scale,
        OPEN if problem.right is None else problem.right,
        *_DEFAULTS,
    ]
    for name, value in fields.items():
        job[_POSITIONS[name]] = id(value) if type(value) is np.ndarray else value
    if hook is not None:
        operands = hook.operands(CPU, ACCUMULATOR[query.dtype])
        table = _hook_table(hook, operands, hook_grads or [None] * len(operands))
        job[_POSITIONS["hook"]] = table.ctypes.data
    entry = _entry(function, query.dtype, None if hook is None else hook.code, scheduled.narrow)
    pool.launch(entry, Job, job, tasks, work, scheduled.scratch_bytes)

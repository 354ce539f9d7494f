"""Describes a `Problem` to the CPU kernels, and launches them."""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.base.devices import CPU
from framework.base.dtypes import ACCUMULATOR, BOOL, FLOAT64, INT64, DType, Tensor
from framework.base.hooks import BoundHook, Hook
from framework.kernels.cpu.attention.records import (
    BLOCK,
    HOOK_SLOTS,
    OPEN,
    Job,
    Plan,
)
from framework.kernels.cpu.attention.schedule import Schedule, Shapes
from framework.kernels.cpu.host import pool
from framework.kernels.cpu.host.compiler import Build, kernel
from framework.kernels.cpu.host.records import KINDS, Pinned, data_address, pin
from framework.kernels.lowering.problem import Problem
from framework.kernels.summaries import summary
from framework.kernels.tracing import allocate
from framework.kernels.views import dense

Fields = dict[str, Any]  # optional `Job` fields
_BLOCKS_AT_THE_EDGES = 3  # that a tile's rows and its window's two ends add to its view
_MOST_SCORES_WITHOUT_SUMMARIES = 2**24  # in a head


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


_shapes = functools.lru_cache(maxsize=1024)(Shapes)


def _hook_table(problem: Problem, hook: BoundHook, grads: Sequence[Tensor | None]) -> Pinned:
    words: list[Any] = [0] * 2 * HOOK_SLOTS
    words[: len(hook.reals)] = hook.reals
    words[HOOK_SLOTS : HOOK_SLOTS + len(hook.ints)] = hook.ints
    is_long = math.prod(problem.sizes[1:]) > _MOST_SCORES_WITHOUT_SUMMARIES
    held: list[Tensor | None] = []
    operands = hook.operands(CPU, ACCUMULATOR[problem.query.dtype])
    for spec, tensor, grad in itertools.zip_longest(hook.code.tensors, operands, grads):
        levels = summary(np, tensor) if is_long and spec.is_searched else None
        words += (data_address(tensor), *(1,) * (4 - tensor.ndim), *tensor.shape)
        words += (0 if x is None else data_address(x) for x in (grad, levels))
        held += (tensor, levels)
    table = pin(words, struct.Struct(f"{HOOK_SLOTS}d{len(words) - HOOK_SLOTS}q"))
    return table._replace(members=held)


def _mask_fields(problem: Problem, plan: Plan, narrow: bool) -> Fields:
    mask: Tensor = problem.mask
    fields = {"mask": mask, "mask_kind": KINDS[mask.dtype], "pads_keys": problem.pads_keys}
    blocks = -(-plan.key_length // BLOCK)
    if mask.dtype != BOOL:
        fields["peaks"] = allocate(np, (plan.sequences, plan.key_heads, blocks), FLOAT64, True)
    per_batch, per_head, *varies = (mask.shape[n] > 1 and mask.strides[n] != 0 for n in range(4))
    per_batch |= problem.queries is not None or problem.keys is not None
    per_batch |= problem.left is not None and isinstance(problem.offset, np.ndarray)
    shared = (plan.sequences if per_batch else 1, plan.key_heads if per_head else 1)
    # Levels of a mask that repeats along the queries or the keys could outgrow the mask itself.
    if all(varies) and not narrow and shared != (plan.sequences, plan.key_heads):
        if problem.left is not None and problem.right is not None:
            blocks = min(blocks, (problem.left + problem.right) // BLOCK + _BLOCKS_AT_THE_EDGES)
        fields["levels"] = allocate(np, (*shared, plan.unit_tiles, blocks), FLOAT64, True)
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
        fields |= {"sinks": problem.sinks, "sinks_kind": KINDS[problem.sinks.dtype]}
    if (dropout := problem.dropout) is not None:
        fields["seed_offset"] = dense(np, dropout.seed_offset, INT64)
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
    hook_grads: Sequence[Tensor | None] = (),
) -> None:
    dtype, hook = problem.query.dtype, problem.hook
    if hook is not None:
        fields["hook"] = _hook_table(problem, hook, hook_grads)
    tensors = problem.query, problem.key, problem.value, problem.out, problem.state
    right = OPEN if problem.right is None else problem.right
    required: tuple[Any, ...] = (scheduled.pinned, *tensors, problem.scale, right)
    job = Job(*required, **fields)
    entry = _entry(function, dtype, None if hook is None else hook.code, scheduled.narrow)
    pool.launch(entry, job, tasks, work, scheduled.scratch_bytes)

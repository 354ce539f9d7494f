"""Describes a `Problem` to the CPU kernels, and launches them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.base.dtypes import ACCUMULATOR, BOOL, FLOAT64, INT64, DType, Tensor
from framework.base.hooks import BoundHook
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cpu.attention.records import (
    BLOCK,
    HOOK_SLOTS,
    OPEN,
    HookOperand,
    Job,
    Tiling,
)
from framework.kernels.cpu.attention.schedule import Schedule, Shapes
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.host.records import KINDS
from framework.kernels.hook_operands import operands_of
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder, Record, Word

Fields = dict[str, Any]  # optional `Job` fields
_BLOCKS_AT_THE_EDGES = 3  # that a tile's rows and its window's two ends add to its view
_MOST_SCORES_WITHOUT_SUMMARIES = 2**24  # in a head


def shapes_of(problem: Problem) -> Shapes:
    """Lengths are bounds, which the kernels do not count on reaching."""
    sequences, query_length, key_length = problem.sizes
    (_, _, heads, size), (_, _, key_heads, value_size) = problem.query.shape, problem.value.shape
    query_length = query_length if problem.queries is None else problem.queries.bound
    seen_keys = key_length = key_length if problem.keys is None else problem.keys.bound
    right = 0 if problem.offset is None else problem.right  # no key is past the last query then
    if problem.left is not None and right is not None:
        seen_keys = min(key_length, problem.left + query_length + right + BLOCK)
    mask, hook = problem.mask, problem.hook
    masks_heads = mask is not None and mask.shape[1] > 1 and mask.strides[1] != 0
    return Shapes(
        sequences=sequences,
        query_length=query_length,
        key_length=key_length,
        heads=heads,
        key_heads=key_heads,
        size=size,
        value_size=value_size,
        dtype=problem.query.dtype,
        has_hook=hook is not None,
        stored_bytes=problem.key.dtype.itemsize,
        seen_keys=seen_keys,
        tokens=math.prod(problem.query.shape[:2]),
        ragged_queries=problem.queries is not None,
        ragged_keys=problem.keys is not None,
        heads_see_alike=not masks_heads and (hook is None or hook.code.keep is None),
        may_share_keys=problem.block_table is not None or problem.key.strides[0] == 0,
    )


def hook_table(
    program: Builder, problem: Problem, hook: BoundHook, grads: Sequence[View | None] = ()
) -> Record:
    words: list[Word] = [0] * (2 * HOOK_SLOTS)
    words[: len(hook.reals)] = map(float, hook.reals)
    words[HOOK_SLOTS : HOOK_SLOTS + len(hook.ints)] = hook.ints
    is_long = math.prod(problem.sizes[1:]) > _MOST_SCORES_WITHOUT_SUMMARIES
    operands = operands_of(program, hook, ACCUMULATOR[problem.query.dtype], is_long)
    for (tensor, summary), grad in itertools.zip_longest(operands, grads):
        sizes = dict(
            zip(HookOperand._fields[1:], (1,) * (4 - tensor.ndim) + tensor.shape, strict=False)
        )
        views = {"data": tensor, "grads": grad, "summary": summary}
        addresses = {name: 0 if view is None else view.address for name, view in views.items()}
        words += HookOperand(**sizes, **addresses)  # type: ignore[arg-type]
    return program.record(words)


def _mask_fields(program: Builder, problem: Problem, tiling: Tiling, narrow: bool) -> Fields:
    mask: Tensor = problem.mask
    fields = {"mask": mask, "mask_kind": KINDS[mask.dtype], "pads_keys": problem.pads_keys}
    blocks = ceil_div(tiling.key_length, BLOCK)
    if mask.dtype != BOOL:
        fields["peaks"] = program.zeros((tiling.sequences, tiling.key_heads, blocks), FLOAT64)
    per_batch, per_head, *varies = (mask.shape[n] > 1 and mask.strides[n] != 0 for n in range(4))
    per_batch |= problem.queries is not None or problem.keys is not None
    per_batch |= problem.left is not None and isinstance(problem.offset, View)
    shared = (tiling.sequences if per_batch else 1, tiling.key_heads if per_head else 1)
    # Levels of a mask that repeats along the queries or the keys could outgrow the mask itself.
    if all(varies) and not narrow and shared != (tiling.sequences, tiling.key_heads):
        if problem.left is not None and problem.right is not None:
            blocks = min(blocks, (problem.left + problem.right) // BLOCK + _BLOCKS_AT_THE_EDGES)
        fields["levels"] = program.zeros((*shared, tiling.unit_tiles, blocks), FLOAT64)
    return fields


def optional_fields(program: Builder, problem: Problem, tiling: Tiling, narrow: bool) -> Fields:
    fields: Fields = {} if problem.mask is None else _mask_fields(program, problem, tiling, narrow)
    if problem.left is not None:
        fields["left"] = problem.left
    if problem.offset is None:
        fields["offset_from_end"] = 1
    elif isinstance(problem.offset, View):
        fields["offsets"] = program.dense(problem.offset, INT64)
    else:
        fields["offset"] = problem.offset
    for side, rows in (("query", problem.queries), ("key", problem.keys)):
        if rows is not None:
            fields[f"{side}_lengths"] = program.dense(rows.lengths, INT64)
            if rows.starts is not None:
                fields[f"{side}_starts"] = program.dense(rows.starts, INT64)
    if (table := problem.block_table) is not None:
        if not (table.dtype == INT64 and table.is_contiguous):
            used = ceil_div(tiling.key_length, problem.key.shape[1] or 1)
            table = program.dense(table[:, :used], INT64)
        fields["block_table"] = table
    if problem.lse is not None:
        fields["lse"] = problem.lse
    if problem.sinks is not None:
        fields |= {"sinks": problem.sinks, "sinks_kind": KINDS[problem.sinks.dtype]}
    if (dropout := problem.dropout) is not None:
        fields["seed_offset"] = program.dense(dropout.seed_offset, INT64)
        fields |= {"threshold": dropout.threshold, "gain": dropout.gain}
    return fields


def _by_falling_cost(queries: Tensor, keys: Tensor = 1) -> Tensor:
    return np.argsort(-queries * (keys + 1), kind="stable")


def longest_first(program: Builder, fields: Fields) -> View:
    """The sequences' numbers."""
    lengths = [fields[name] for name in ("query_lengths", "key_lengths") if name in fields]
    return program.derive(lengths[0].shape, INT64, _by_falling_cost, *lengths)


def storage_of(problem: Problem) -> tuple[DType, DType] | None:
    return (problem.key.dtype, problem.value.dtype) if problem.has_own_storage else None


def launch(
    program: Builder,
    function: str,
    problem: Problem,
    scheduled: Schedule,
    fields: Fields,
    tasks: int,
    work: float,
) -> None:
    job = Job(
        tiling=scheduled.tiling,
        query=problem.query,
        key=problem.key,
        value=problem.value,
        key_scale=problem.key_scale,
        value_scale=problem.value_scale,
        out=problem.out,
        state=problem.state,
        scale=problem.scale,
        right=OPEN if problem.right is None else problem.right,
        **fields,
    )
    flags = ("narrow",) if scheduled.narrow else ("int16",) if job.score_error else ()
    hook = problem.hook and problem.hook.code
    build = Build(problem.query.dtype, hook, flags, storage_of(problem))
    launch_kernel(
        program, f"attention.{function}:task", build, job, tasks, work, scheduled.scratch_bytes
    )

"""`flash_attn_varlen_func` as a `Problem`."""

from typing import Any

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import FLOAT32, INT64, Tensor
from framework.base.hooks import BadInputError, Variant
from framework.base.view import View
from framework.kernels.lowering.attention import sdpa, window_sides
from framework.kernels.lowering.indices import on_host, packed_rows, steps_of
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.program import Builder


def _within(used: Tensor, stored: Tensor) -> Tensor:
    """A length that is too long becomes negative, for the kernel to find."""
    return device_of(used).xp.where(used > stored, -1, used.astype(INT64))


def _refuse_unstored(used: np.ndarray, bounds: np.ndarray, side: str) -> None:
    stored = steps_of(bounds)
    for b in np.flatnonzero(_within(used, stored) < 0):
        raise BadInputError(
            f"seqused_{side}[{b}] must be from 0 to {stored[b]}, the rows that cu_seqlens_{side} "
            f"gives that sequence; got {used[b]}"
        )


def _rows(program: Builder, args: dict[str, Any], side: str, total: int) -> Rows:
    bounds, used = args[name := f"cu_seqlens_{side}"], args[f"seqused_{side}"]
    longest = args[f"max_seqlen_{side}"]
    if used is None:
        return packed_rows(program, name, bounds, total, longest, meaning=f"max_seqlen_{side}")
    rows = packed_rows(program, name, bounds, total, total)  # `longest` may leave out unused rows
    if on_host(used, bounds):
        program.check(_refuse_unstored, used, bounds, side)
        return Rows(used, rows.longest, rows.starts)
    both = map(program.on_device, (used, rows.lengths))
    return Rows(program.derive(used.shape, INT64, _within, *both), rows.longest, rows.starts)


def scales_by_row(starts: Tensor, rows: int, *scales: Tensor) -> Tensor:
    """The product of scales that each sequence has, for each packed row."""
    xp = device_of(starts).xp
    sequence = xp.maximum(xp.searchsorted(starts, xp.arange(rows), side="right") - 1, 0)
    first, *rest = (scale.astype(FLOAT32) for scale in scales)  # halves could underflow
    return (first * rest[0] if rest else first)[sequence]


def _row_scales(program: Builder, problem: Problem, *scales: View | None) -> View | None:
    given = [program.on_device(scale) for scale in scales if scale is not None]
    if not given or not given[0].size or problem.keys is None or problem.keys.starts is None:
        return None
    shape, starts = problem.key.shape[:3], program.on_device(problem.keys.starts)
    return program.derive(shape, FLOAT32, scales_by_row, starts, shape[1], *given)


def flash_v3(program: Builder, hooks: Variant, args: dict[str, Any]) -> Problem:
    query, key, value, out = (args[name][None] for name in ("query", "key", "value", "out"))
    scale, state = args["softmax_scale"], args["softmax_state"]
    problem = sdpa(program, query, key, value, None, 0.0, False, scale, out, state, None)
    window = tuple(None if side < 0 else side for side in args["window_size"])
    problem.left, problem.right = window_sides(window, args["causal"])
    problem.offset, problem.lse = None, args["lse"] and args["lse"][None]
    problem.queries = _rows(program, args, "q", query.shape[1])
    problem.keys = _rows(program, args, "k", key.shape[1])
    # A key head's queries share a scale, so it may as well be the keys'.
    problem.key_scale = _row_scales(program, problem, args["q_descale"], args["k_descale"])
    problem.value_scale = _row_scales(program, problem, args["v_descale"])
    problem.hook = hooks.bind(cap=args["softcap"] or None)
    return problem

"""Which calls of the `flash` backend run on the Hopper kernels, and how those are launched."""

from collections.abc import Callable
from typing import Annotated

import numpy as np

from framework.base.hooks import BadInputError
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.kernels.cuda.attention.hopper import tiling as hopper_tiling
from framework.kernels.cuda.attention.hopper.tensor_maps import TensorMap, can_map, tensor_map
from framework.kernels.cuda.attention.hopper.tiling import Shape
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.tiling import FORWARD, KEY_VALUE_GRAD, Tiling
from framework.kernels.cuda.attention.shared.variants import Variant
from framework.kernels.cuda.host import switches
from framework.kernels.cuda.host.launch import MOST_BLOCKS, launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, limits
from framework.kernels.cuda.host.structs import Pointer, Struct, Unsigned
from framework.kernels.lowering.problem import Problem
from framework.kernels.program import Builder

_MOST_ROWS_OF_DECODE = 64
_MOST_NARROW_HEAD, _MOST_PROVEN_HEAD = 32, 256
_LEAST_KEYS_WORTH_SPLITTING = 4096
_USUAL_ROWS = 128  # of a tile
_REGISTERS_TO_JUDGE_TILES = 88  # by a hook, which the producer runs too
_COLUMNS_WITH_THE_REST = 48  # that the consumers then have the registers for, at width 128


class Queue(Struct):
    drawn: Annotated[Pointer, "unsigned*"]  # zero before and after a launch
    items: Unsigned


class Feeds(Struct, alignment=64):
    query: TensorMap
    key: TensorMap
    value: TensorMap
    out_grad: TensorMap | None
    queue: Queue


class Fed(Struct, alignment=64):
    feeds: Feeds
    own: Annotated[Struct, "Own"]  # what the portable kernel takes


def _objection(
    program: Builder, kernel: str, problem: Problem, tensor_cores: bool, others: tuple[View, ...]
) -> str | None:
    query, key, value = problem.query, problem.key, problem.value
    batch, query_length, key_length = problem.sizes
    widest = max(hopper_tiling.SHAPES[kernel]) if switches.runs_unproven() else _MOST_PROVEN_HEAD
    if not switches.is_on(switches.HOPPER, default=True):
        return f"{switches.HOPPER} is 0"
    if program.device.capability != 90:
        return f"the GPU is sm_{program.device.capability}, not sm_90"
    if not tensor_cores or query.itemsize != 2:
        return "the Hopper ones take half types on tensor cores"
    if problem.block_table is not None or key.growing is not None:
        return "the keys are in pages, or grow from call to call"
    if problem.has_own_storage:
        return "the keys or values have scales, or a dtype of their own"
    if query_length * (query.shape[2] // key.shape[2]) <= _MOST_ROWS_OF_DECODE:
        return f"a key head has at most {_MOST_ROWS_OF_DECODE} queries"
    if not _MOST_NARROW_HEAD < max(key.shape[3], value.shape[3]) <= widest:
        return f"the Hopper ones take head sizes from {_MOST_NARROW_HEAD + 1} to {widest}"
    if not all(can_map(tensor) for tensor in (query, key, value, *others)):
        return "a tensor is empty, or is not made of ascending rows of aligned 16-byte chunks"
    tiles = batch * query_length * query.shape[2] / _USUAL_ROWS
    is_idle = 2 * tiles <= limits(program.device).multiprocessors
    if kernel == FORWARD and is_idle and key_length >= _LEAST_KEYS_WORTH_SPLITTING:
        return "few queries meet many keys, which only the portable ones can split"
    return None


def takes(
    program: Builder, kernel: str, problem: Problem, tensor_cores: bool, *others: View
) -> bool:
    """Whether a call runs here, which it notes. It also moves `others` as tiles."""
    objection = _objection(program, kernel, problem, tensor_cores, others)
    program.note(
        "Hopper kernels, as half types in aligned rows fill their tiles on sm_90"
        if objection is None
        else f"portable kernels, as {objection}"
    )
    return objection is None


def specialise(variant: Variant, shape: Shape | None = None) -> tuple[Kernel, Shape, Tiling]:
    """The Hopper counterpart of a portable variant."""
    key_width, value_width = (
        next(width for width in hopper_tiling.WIDTHS if needed and width >= needed)
        for needed in variant.widths
    )
    widest = max(key_width, value_width)
    shape = shape or hopper_tiling.SHAPES[variant.kernel][widest][variant.has_extras]
    if variant.hook is not None and variant.hook.keep is not None and widest <= 128:
        shape = shape._replace(producer_registers=_REGISTERS_TO_JUDGE_TILES)
        if variant.kernel == FORWARD and widest == 128:
            shape = shape._replace(columns=min(shape.columns, _COLUMNS_WITH_THE_REST))
    cuts = ceil_div(value_width, hopper_tiling.MOST_OUTPUT_COLUMNS)
    if variant.kernel == KEY_VALUE_GRAD and widest == 256:
        # Two blocks share the columns, and each half must be whole panels.
        cuts, key_width, value_width = 2, max(key_width, 128), max(value_width, 128)
    tiles = Tiling(4 * shape.groups, 16, shape.columns, key_width, value_width, cuts, False)
    portable = variant.unit(tiles)
    shared_bytes = shape.shared_bytes(variant.kernel, key_width, value_width)
    constants = dict(
        portable.constants,
        kStages=shape.stages,
        kProducerRegisters=shape.producer_registers,
        kSharedBytes=shared_bytes,
    )
    unit = portable._replace(file=f"hopper_{portable.file}", constants=tuple(constants.items()))
    return Kernel(unit, f"hopper_{variant.kernel}", shape.threads, shared_bytes), shape, tiles


def launch(
    program: Builder,
    variant: Variant,
    problem: Problem,
    arguments: Callable[..., Struct],
    out_grad: View | None = None,
    list_tiles: Callable[[int], View] | None = None,
) -> None:
    """`arguments(schedule=...)` gives the kernel's own. `list_tiles` is told the tiles' height."""
    kernel, _, tiles = specialise(variant)
    _, query_length, key_length = problem.sizes
    group = problem.query.shape[2] // problem.key.shape[2]
    if variant.kernel == KEY_VALUE_GRAD:
        rows, rows_read = key_length, query_length * group
        query_box, key_rows = (tiles.columns, 1), tiles.rows
    else:
        rows, rows_read = query_length * group, key_length
        # A tile that ends within a group of heads is no box. The kernel then ignores the map.
        heads = 1 if tiles.rows % group else group
        query_box, key_rows = (tiles.rows // heads, heads), tiles.columns
    count = ceil_div(rows, tiles.rows) or 1
    listed = list_tiles(tiles.rows) if list_tiles else None
    items, schedule = params.schedule(program, problem, count, tiles.cuts, 1, rows_read, listed)
    if items > MOST_BLOCKS:
        raise BadInputError(f"{kernel.name} has {items} tiles to work on; it takes {MOST_BLOCKS}")
    feeds = Feeds(
        query=tensor_map(problem.query, *query_box),
        key=tensor_map(problem.key, key_rows),
        value=tensor_map(problem.value, key_rows),
        out_grad=None if out_grad is None else tensor_map(out_grad, *query_box),
        # Filling the counter also gives a thread the CUDA context that encoding a map needs.
        queue=Queue(drawn=program.zeros((1,), np.dtype(np.uint32)), items=items),
    )
    blocks = min(items, limits(program.device).multiprocessors)
    launch_kernel(program, kernel, blocks, Fed(feeds=feeds, own=arguments(schedule=schedule)))

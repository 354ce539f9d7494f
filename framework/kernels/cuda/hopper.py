"""Which calls of the `flash` backend run on the Hopper kernels, and how those are launched."""

import functools
import math
import os

import numpy as np

from framework.devices import Device
from framework.dtypes import BYTE, FLOAT32, Tensor
from framework.kernels import tracing
from framework.kernels.cuda import hopper_tiling, params
from framework.kernels.cuda.arguments import Temporaries, Words, real
from framework.kernels.cuda.hopper_tiling import KEY_GRAD, ONE_PASS, SHAPES, VALUE_GRAD, Shape
from framework.kernels.cuda.runtime import Kernel, Unit, limits, load, pack
from framework.kernels.cuda.tensor_maps import NO_MAP, can_map, tensor_map
from framework.kernels.cuda.tiling import FORWARD, KEY_VALUE_GRAD, QUERY_GRAD, Tiling
from framework.kernels.cuda.variants import Variant
from framework.kernels.problem import Problem

SWITCH = "FRAMEWORK_HOPPER"  # 0 keeps every call on the portable kernels

_MOST_ROWS_OF_DECODE = 64
_MOST_NARROW_HEAD = 32
_MOST_ITEMS = 2**31 - 1
_REGISTERS_TO_JUDGE_TILES = 88  # by a hook, which the producer runs too
_LEAST_MEAN_LENGTH = 64
_MOST_KEYS_IN_ONE_PASS = 2**22  # dQ is a plain sum over their blocks, whose error grows with them


@tracing.setting
def is_enabled() -> bool:
    choice = os.environ.get(SWITCH, "")
    if choice not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {choice!r}")
    return choice != "0"


def takes(device: Device, kernel: str, problem: Problem, *others: Tensor) -> bool:
    """Whether a call runs here. `others` are the tensors that it also moves as tiles."""
    if not is_enabled() or device.capability != 90 or problem.block_table is not None:
        return False
    query, key, value = problem.query, problem.key, problem.value
    return (
        query.itemsize == 2
        and problem.sizes[1] * (query.shape[2] // key.shape[2]) > _MOST_ROWS_OF_DECODE
        and _MOST_NARROW_HEAD < max(key.shape[3], value.shape[3]) <= max(SHAPES[kernel])
        and all(can_map(tensor) for tensor in (query, key, value, *others))
    )


def _takes_one_pass(problem: Problem) -> bool:
    """The order of dQ's sums must follow from the window, so nothing else may hide a tile."""
    batch, _, key_length = problem.sizes
    return (
        problem.mask is None
        and problem.hook is None
        and key_length <= _MOST_KEYS_IN_ONE_PASS
        # Each sequence's sums take whole tiles, which many short ones would mostly waste.
        and batch * _LEAST_MEAN_LENGTH <= math.prod(problem.query.shape[:2])
    )


def backward_kernels(problem: Problem) -> tuple[str, ...]:
    """For a call that runs here."""
    if max(problem.key.shape[3], problem.value.shape[3]) > max(SHAPES[KEY_VALUE_GRAD]):
        return QUERY_GRAD, KEY_GRAD, VALUE_GRAD
    return (ONE_PASS,) if _takes_one_pass(problem) else (QUERY_GRAD, KEY_VALUE_GRAD)


def specialise(variant: Variant, shape: Shape | None = None) -> tuple[Unit, Shape, Tiling]:
    """The Hopper counterpart of a portable variant."""
    key_width, value_width = (
        next(width for width in hopper_tiling.WIDTHS if needed and width >= needed)
        for needed in variant.widths
    )
    kernel, widest = variant.kernel, max(key_width, value_width)
    shape = shape or SHAPES[kernel][widest][variant.has_extras]
    if variant.hook is not None and variant.hook.keep is not None and widest <= 128:
        shape = shape._replace(producer_registers=_REGISTERS_TO_JUDGE_TILES)
    if kernel == ONE_PASS:
        key_width = widest  # so that a tile of dQ is one piece for each group
    cuts = -(-value_width // hopper_tiling.MOST_OUTPUT_COLUMNS)
    tiles = Tiling(4 * shape.groups, 16, shape.columns, key_width, value_width, cuts, False)
    portable = variant._replace(kernel=_source(variant)).unit(tiles)
    constants = dict(
        portable.constants,
        kStages=shape.stages,
        kSideStages=shape.side_stages,
        kFindsQueries=kernel == ONE_PASS,
        kFindsKeys=kernel != VALUE_GRAD,
        kFindsValues=kernel != KEY_GRAD,
        kProducerRegisters=shape.producer_registers,
        kSharedBytes=shape.shared_bytes(kernel, key_width, value_width, variant.dropout),
    )
    unit = portable._replace(file=f"hopper_{portable.file}", constants=tuple(constants.items()))
    return unit, shape, tiles


def _source(variant: Variant) -> str:
    return variant.kernel if variant.kernel in (FORWARD, QUERY_GRAD) else KEY_VALUE_GRAD


@functools.cache
def load_variant(device: Device, variant: Variant) -> tuple[Kernel, Tiling]:
    unit, shape, tiles = specialise(variant)
    shared_bytes = int(dict(unit.constants)["kSharedBytes"])
    return load(device, unit, f"hopper_{_source(variant)}", shape.threads, shared_bytes), tiles


@functools.cache
def load_rounding(device: Device, variant: Variant) -> Kernel:
    return load(device, specialise(variant)[0], "round_query_sums", 256)


def launch_backward(
    variant: Variant,
    problem: Problem,
    grads: Problem,
    temporaries: Temporaries,
    layout: Words,
    common: Words,
    outputs: Words,
) -> None:
    """One of `backward_kernels`. A single pass is followed by the rounding of dQ."""
    if variant.kernel != ONE_PASS:
        no_sums = () if variant.kernel == QUERY_GRAD else (0, 0)
        launch(variant, problem, temporaries, common, (*outputs, *no_sums), grads.out)
        return
    device, (batch, query_length, _) = temporaries.device, problem.sizes
    entries, stored, heads, _ = problem.query.shape
    columns = load_variant(device, variant)[1].columns
    places = (entries * stored // columns + batch) * heads
    sums = (
        temporaries.empty((places, hopper_tiling.SUM_TILE_BYTES), BYTE).data.ptr,
        temporaries.zeros((places,), np.dtype(np.uint32)).data.ptr,
    )
    launch(variant, problem, temporaries, common, (*outputs, *sums), grads.out)
    tiles = -(-query_length // columns)
    words = (*layout, *params.matrix(grads.query), *sums, real(problem.scale, FLOAT32), tiles)
    load_rounding(device, variant).launch(batch * tiles * heads, pack(words))


def launch(
    variant: Variant,
    problem: Problem,
    temporaries: Temporaries,
    common: Words,
    outputs: Words,
    out_grad: Tensor | None = None,
) -> None:
    """The kernel's parameters are its `Feeds`, `common`, a `Schedule` and `outputs`."""
    device = temporaries.device
    kernel, tiles = load_variant(device, variant)
    _, query_length, key_length = problem.sizes
    group = problem.query.shape[2] // problem.key.shape[2]
    if _source(variant) == KEY_VALUE_GRAD:
        rows, rows_read = key_length, query_length * group
        query_box, key_rows = (tiles.columns, 1), tiles.rows
    else:
        rows, rows_read = query_length * group, key_length
        # A tile that ends within a group of heads is no box. The kernel then ignores the map.
        heads = 1 if tiles.rows % group else group
        query_box, key_rows = (tiles.rows // heads, heads), tiles.columns
    count = -(-rows // tiles.rows) or 1
    items, schedule = params.schedule(problem, temporaries, count, tiles.cuts, 1, rows_read)
    if items > _MOST_ITEMS:
        raise ValueError(f"{kernel.name} has {items} tiles to work on; it takes {_MOST_ITEMS}")

    # Filling the counter also gives this thread the CUDA context that encoding a map needs.
    drawn = temporaries.zeros((1,), np.dtype(np.uint32))
    feeds = (
        *tensor_map(device, problem.query, *query_box),
        *tensor_map(device, problem.key, key_rows),
        *tensor_map(device, problem.value, key_rows),
        *(NO_MAP if out_grad is None else tensor_map(device, out_grad, *query_box)),
        *(drawn.data.ptr, items),
    )
    words = _padded((*_padded(feeds), *common, *schedule, *outputs))
    kernel.launch(min(items, limits(device).multiprocessors), pack(words))


def _padded(words: Words) -> Words:
    """A struct that holds a tensor map is a multiple of 64 bytes long."""
    return (*words, *(0,) * (-len(words) % 8))

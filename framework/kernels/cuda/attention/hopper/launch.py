"""Which calls of the `flash` backend run on the Hopper kernels, and how those are launched."""

import functools

import numpy as np

from framework.base.devices import Device
from framework.base.dtypes import Tensor
from framework.kernels import tracing
from framework.kernels.cuda.attention.hopper import tiling as hopper_tiling
from framework.kernels.cuda.attention.hopper.tensor_maps import NO_MAP, can_map, tensor_map
from framework.kernels.cuda.attention.hopper.tiling import Shape
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.tiling import KEY_VALUE_GRAD, Tiling
from framework.kernels.cuda.attention.shared.variants import Variant
from framework.kernels.cuda.host import switches
from framework.kernels.cuda.host.arguments import Temporaries, Words
from framework.kernels.cuda.host.runtime import Kernel, Unit, limits, load, pack
from framework.kernels.lowering.problem import Problem

SWITCH = "FRAMEWORK_HOPPER"  # 0 keeps every call on the portable kernels

_MOST_ROWS_OF_DECODE = 64
_MOST_NARROW_HEAD, _MOST_PROVEN_HEAD = 32, 256
_MOST_ITEMS = 2**31 - 1
_REGISTERS_TO_JUDGE_TILES = 88  # by a hook, which the producer runs too


@tracing.setting
def is_enabled() -> bool:
    return switches.is_on(SWITCH, default=True)


def takes(device: Device, kernel: str, problem: Problem, *others: Tensor) -> bool:
    """Whether a call runs here. `others` are the tensors that it also moves as tiles."""
    if not is_enabled() or device.capability != 90 or problem.block_table is not None:
        return False
    query, key, value = problem.query, problem.key, problem.value
    widest = max(hopper_tiling.SHAPES[kernel]) if switches.runs_unproven() else _MOST_PROVEN_HEAD
    return (
        query.itemsize == 2
        and problem.sizes[1] * (query.shape[2] // key.shape[2]) > _MOST_ROWS_OF_DECODE
        and _MOST_NARROW_HEAD < max(key.shape[3], value.shape[3]) <= widest
        and all(can_map(tensor) for tensor in (query, key, value, *others))
    )


def specialise(variant: Variant, shape: Shape | None = None) -> tuple[Unit, Shape, Tiling]:
    """The Hopper counterpart of a portable variant."""
    key_width, value_width = (
        next(width for width in hopper_tiling.WIDTHS if needed and width >= needed)
        for needed in variant.widths
    )
    widest = max(key_width, value_width)
    shape = shape or hopper_tiling.SHAPES[variant.kernel][widest][variant.has_extras]
    if variant.hook is not None and variant.hook.keep is not None and widest <= 128:
        shape = shape._replace(producer_registers=_REGISTERS_TO_JUDGE_TILES)
    cuts = -(-value_width // hopper_tiling.MOST_OUTPUT_COLUMNS)
    if variant.kernel == KEY_VALUE_GRAD and widest == 256:
        # Two blocks share the columns, and each half must be whole panels.
        cuts, key_width, value_width = 2, max(key_width, 128), max(value_width, 128)
    tiles = Tiling(4 * shape.groups, 16, shape.columns, key_width, value_width, cuts, False)
    portable = variant.unit(tiles)
    constants = dict(
        portable.constants,
        kStages=shape.stages,
        kProducerRegisters=shape.producer_registers,
        kSharedBytes=shape.shared_bytes(variant.kernel, key_width, value_width),
    )
    unit = portable._replace(file=f"hopper_{portable.file}", constants=tuple(constants.items()))
    return unit, shape, tiles


@functools.cache
def load_variant(device: Device, variant: Variant) -> tuple[Kernel, Tiling]:
    unit, shape, tiles = specialise(variant)
    shared_bytes = shape.shared_bytes(variant.kernel, tiles.key_width, tiles.value_width)
    return load(device, unit, f"hopper_{variant.kernel}", shape.threads, shared_bytes), tiles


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
    if variant.kernel == KEY_VALUE_GRAD:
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

"""Launches the forward kernel, splitting the keys when the queries alone leave the GPU idle."""

from framework.base.devices import Device, device_of
from framework.base.dtypes import ACCUMULATOR, BOOL, DType
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.tiling import FORWARD, Tiling, row_class
from framework.kernels.cuda.attention.shared.variants import load_variant, variant_of
from framework.kernels.cuda.host.arguments import Temporaries, strided
from framework.kernels.cuda.host.runtime import Unit, limits, load, pack
from framework.kernels.lowering.problem import Problem

_RESIDENT_WARPS = 8  # per multiprocessor, as registers allow
_LEAST_TILES_PER_SPLIT = 2
_MOST_SPLITS = 256
_LEAST_KEYS_WORTH_SPLITTING = 4096
_HOPPER_ROWS = 128
_NO_PARTIALS = (*params.matrix(None), *strided(None, 3))


def merge_unit(dtype: DType) -> Unit:
    return Unit("merge.cu", (("Element", dtype), ("Real", ACCUMULATOR[dtype])))


def _defers_scale(problem: Problem) -> bool:
    """Whether the largest dot product gives the largest score, with room for the factor."""
    mask, hook = problem.mask, problem.hook
    is_plain = (mask is None or mask.dtype == BOOL) and (hook is None or hook.code.score is None)
    return is_plain and 1e-30 < problem.scale < 1e30


def _splits(problem: Problem, tiling: Tiling, blocks: int, multiprocessors: int) -> int:
    """Chosen from bounds that the host knows. The kernel shares out the keys that there are."""
    _, query_length, keys = problem.sizes
    if problem.left is not None and problem.right is not None:
        keys = min(keys, problem.left + problem.right + query_length)
    room = multiprocessors * _RESIDENT_WARPS // (blocks * tiling.warps)
    return max(1, min(room, keys // (_LEAST_TILES_PER_SPLIT * tiling.columns), _MOST_SPLITS))


def _fills(problem: Problem, device: Device) -> bool:
    """False when few queries meet many keys, which only the portable kernel can split."""
    batch, query_length, key_length = problem.sizes
    tiles = batch * query_length * problem.query.shape[2] / _HOPPER_ROWS
    return key_length < _LEAST_KEYS_WORTH_SPLITTING or 2 * tiles > limits(device).multiprocessors


def run(problem: Problem, tensor_cores: bool) -> None:
    device = device_of(problem.query)
    temporaries = Temporaries(device)
    batch, query_length, key_length = problem.sizes
    dtype, heads = problem.query.dtype, problem.query.shape[2]
    key_heads, value_size = problem.value.shape[2:]
    rows = query_length * (heads // key_heads)
    if batch == 0:
        return
    variant = variant_of(
        *(FORWARD, problem, tensor_cores),
        few_rows=row_class(rows, tensor_cores),
        defers_scale=_defers_scale(problem),
    )
    layout, results = params.layout(problem, temporaries), params.results(problem)
    common = params.tile_problem(problem, layout, temporaries)
    if (
        tensor_cores
        and hopper.takes(device, FORWARD, problem, problem.out)
        and _fills(problem, device)
    ):
        hopper.launch(variant, problem, temporaries, common, results)
        return
    kernel, tiling = load_variant(device, variant)
    tiles = -(-rows // tiling.rows) or 1
    slabs = tiling.slabs(FORWARD, problem.key.shape[3], value_size)
    unsplit = batch * key_heads * tiles * slabs
    splits = _splits(problem, tiling, unsplit, limits(device).multiprocessors)

    partials = _NO_PARTIALS
    if splits > 1:
        shape = (splits * batch, query_length, heads)
        partials = (
            *params.matrix(temporaries.empty((*shape, value_size), ACCUMULATOR[dtype])),
            *strided(temporaries.empty((*shape, 2), ACCUMULATOR[dtype]), 4)[:-1],
        )
    blocks, schedule = params.schedule(problem, temporaries, tiles, slabs, splits, key_length)
    kernel.launch(blocks, pack((*common, *schedule, *results, *partials)))
    if splits > 1:
        load(device, merge_unit(dtype), "merge_splits", 128).launch(
            batch * query_length * heads, pack((*layout, *results, *partials, splits))
        )

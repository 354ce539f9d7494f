"""A pass before backward, for the gradients that `needs_exact_deltas` names."""

import dataclasses
import functools

from framework.base.devices import Device
from framework.base.dtypes import ACCUMULATOR
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.tiling import QUERY_GRAD, Tiling
from framework.kernels.cuda.attention.shared.variants import Variant, variant_of
from framework.kernels.cuda.host.arguments import Temporaries
from framework.kernels.cuda.host.runtime import Kernel, Unit, limits, load, pack
from framework.kernels.lowering.problem import Problem


def unit(variant: Variant, tiles: Tiling) -> Unit:
    """It has the tiles of the dQ kernel, whose first two products it repeats."""
    return variant.unit(tiles)._replace(file="exact_deltas.cu")


@functools.cache
def _load(device: Device, variant: Variant) -> tuple[Kernel, Tiling]:
    tiles = variant.tiling(limits(device).shared_bytes)
    shared_bytes = tiles.shared_bytes(QUERY_GRAD, variant.dtype, variant.tensor_cores)
    return load(device, unit(variant, tiles), "exact_deltas", 32 * tiles.warps, shared_bytes), tiles


def corrected(
    problem: Problem, grads: Problem, tensor_cores: bool, temporaries: Temporaries
) -> Problem:
    """`grads`, with a gradient of `lse` that also makes up for the output's rounding."""
    entries, length, heads, _ = problem.query.shape
    _, query_length, key_length = problem.sizes
    lse_grad = temporaries.empty((entries, heads, length), ACCUMULATOR[problem.query.dtype])
    kernel, tiling = _load(temporaries.device, variant_of(QUERY_GRAD, problem, tensor_cores))
    tiles = -(-query_length * (heads // problem.key.shape[2]) // tiling.rows) or 1
    blocks, schedule = params.schedule(problem, temporaries, tiles, 1, 1, key_length)
    words = (
        *params.tile_problem(problem, params.layout(problem, temporaries), temporaries),
        *(*schedule, *params.results(problem), *params.matrix(grads.out)),
        *(*params.rows_first(grads.lse), *params.rows_first(lse_grad)),
    )
    kernel.launch(blocks, pack(words))
    return dataclasses.replace(grads, lse=lse_grad)

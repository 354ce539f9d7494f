"""Launches backward: a record for each query, then dQ, then dK and dV.

Each output element has one block that owns it, or is an exact sum, so the bits never vary.
"""

import math

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, BYTE, DType
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.attention.shared import params
from framework.kernels.cuda.attention.shared.exact_sum import NO_SUM, ExactSum
from framework.kernels.cuda.attention.shared.tiling import KEY_VALUE_GRAD, QUERY_GRAD, RECORD_BYTES
from framework.kernels.cuda.attention.shared.variants import load_variant, variant_of
from framework.kernels.cuda.host.arguments import Temporaries, Words, strided
from framework.kernels.cuda.host.runtime import Unit, load, pack
from framework.kernels.lowering.problem import Problem

_RECORDS_PER_BLOCK = 16


def records_unit(dtype: DType) -> Unit:
    return Unit("query_records.cu", (("Element", dtype), ("Real", ACCUMULATOR[dtype])))


def _make_records(
    problem: Problem, grads: Problem, layout: Words, temporaries: Temporaries
) -> Words:
    """Also fills the sinks' gradient."""
    entries, rows, heads, _ = problem.query.shape
    batch, query_length, _ = problem.sizes
    dtype = problem.query.dtype
    memory = temporaries.empty((entries, heads, rows, RECORD_BYTES), BYTE)
    records, shares = params.rows_first(memory)[:-1], None
    if grads.sinks is not None:
        shares = temporaries.zeros((entries, heads, rows), ACCUMULATOR[dtype])
    blocks = -(-query_length * heads // _RECORDS_PER_BLOCK)
    words = (
        *(*layout, *params.results(problem)),
        *(*params.matrix(grads.out), *params.rows_first(grads.lse), *params.dropout(problem)),
        *(*records, *params.rows_first(shares, 3), blocks),
    )
    kernel = load(temporaries.device, records_unit(dtype), "make_query_records", 128)
    kernel.launch(batch * blocks, pack(words))
    if grads.sinks is not None and shares is not None:
        grads.sinks[...] = temporaries.hold(shares.sum(axis=(0, 2)))
    return records


class _ScoreSums:
    """The gradients that are sums over scores: the mask's, and those of the hook's tensors."""

    def __init__(self, problem: Problem, grads: Problem, temporaries: Temporaries) -> None:
        batch, query_length, key_length = problem.sizes
        shape = (batch, problem.query.shape[2], query_length, key_length)
        scores, real = math.prod(shape), ACCUMULATOR[problem.query.dtype]
        scatters = () if problem.hook is None else problem.hook.code.scatters
        by_tensor = {
            number: ExactSum(gradient, scores * scatters.count(number), real, temporaries)
            for number, gradient in enumerate(grads.hook_tensors)
            if gradient is not None and number in scatters
        }
        self.sums = list(by_tensor.values())
        self.has_hook_grads = bool(by_tensor)
        self.has_mask_grad = False

        self.words: Words = (*strided(None, 4), *NO_SUM)
        if grads.mask is not None and scores:
            self.has_mask_grad = True
            gradient = grads.mask[:, :, :query_length, :key_length]
            if gradient.shape == shape:
                self.words = (*strided(gradient, 4), *NO_SUM)
            else:
                total = ExactSum(gradient, scores // gradient.size, real, temporaries)
                self.words = (0, *total.element_strides, *total.words)
                self.sums.append(total)
        for number in scatters:
            self.words += by_tensor[number].words if number in by_tensor else NO_SUM


def run(problem: Problem, grads: Problem, tensor_cores: bool) -> None:
    if problem.block_table is not None:
        raise ValueError("a call with a block_table has no gradients")
    device = device_of(problem.query)
    temporaries = Temporaries(device)
    _, query_length, key_length = problem.sizes
    group_rows = query_length * (problem.query.shape[2] // problem.key.shape[2])
    layout = params.layout(problem, temporaries)
    common = params.tile_problem(problem, layout, temporaries)
    sums = _ScoreSums(problem, grads, temporaries)
    gradients = (
        *(
            word
            for x in (grads.out, grads.query, grads.key, grads.value)
            for word in params.matrix(x)
        ),
        *_make_records(problem, grads, layout, temporaries),
        *sums.words,
    )
    on_hopper = tensor_cores and hopper.takes(
        device, QUERY_GRAD, problem, grads.out, grads.query, grads.key, grads.value
    )
    passes = ((QUERY_GRAD, group_rows, key_length), (KEY_VALUE_GRAD, key_length, group_rows))
    for name, rows, rows_read in passes:
        variant = variant_of(
            name,
            problem,
            tensor_cores,
            mask_grad=sums.has_mask_grad,
            hook_grads=sums.has_hook_grads,
        )
        if on_hopper:
            hopper.launch(variant, problem, temporaries, common, gradients, grads.out)
            continue
        kernel, tiling = load_variant(device, variant)
        tiles = -(-rows // tiling.rows) or 1
        slabs = tiling.slabs(name, problem.key.shape[3], problem.value.shape[3])
        blocks, schedule = params.schedule(problem, temporaries, tiles, slabs, 1, rows_read)
        kernel.launch(blocks, pack((*common, *schedule, *gradients)))
    for total in sums.sums:
        total.write_gradient()

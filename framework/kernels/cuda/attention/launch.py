"""The GPU's two fused backends: one algorithm, on tensor cores or on plain ones."""

from framework.base.dtypes import FLOAT32, FLOAT64
from framework.base.view import View
from framework.kernels.cuda.attention import backward, forward, key_weights
from framework.kernels.cuda.attention.portable import exact_deltas
from framework.kernels.cuda.host import switches
from framework.kernels.guards import guarded
from framework.kernels.lowering.problem import Problem
from framework.kernels.lowering.storage import backward_in_one_dtype
from framework.kernels.program import Builder
from framework.kernels.shared_gradients import adding_both_uses, needs_exact_deltas

_MOST_FLASH_HEAD = 256
# Elsewhere, as on consumer cards, plain cores are as fast or faster.
FLOAT_CAPABILITIES = {FLOAT32: (80, 90), FLOAT64: (90,)}


def _backward(program: Builder, problem: Problem, grads: Problem, tensor_cores: bool) -> None:
    if problem.has_own_storage:
        backward_in_one_dtype(program, problem, grads, tiled_forward, tiled_backward)
        return
    problem = guarded(problem)
    if needs_exact_deltas(problem, grads):
        grads = exact_deltas.corrected(program, problem, grads, tensor_cores)
    with adding_both_uses(grads, program.zeros, program.call) as apart:
        backward.run(program, problem, apart, tensor_cores)


def _mixes_half_types(program: Builder, problem: Problem) -> bool:
    """Tensor cores take one half type at a time, and neither holds the other's values."""
    tensors = problem.query, problem.key, problem.value
    mixes = len({x.dtype for x in tensors if x.itemsize == 2}) > 1
    if mixes:
        program.note("plain cores, as float16 meets bfloat16")
    return mixes


def flash_forward(program: Builder, problem: Problem) -> None:
    """For half types, head sizes up to 256, and sm_80 or later."""
    forward.run(program, guarded(problem), not _mixes_half_types(program, problem))


def flash_backward(program: Builder, problem: Problem, grads: Problem) -> None:
    _backward(program, problem, grads, tensor_cores=True)


def flash_key_weights(program: Builder, problem: Problem, sums: View) -> None:
    key_weights.run(program, guarded(problem), sums, not _mixes_half_types(program, problem))


def _tiles_on_tensor_cores(program: Builder, problem: Problem) -> bool:
    """Half types qualify when only their head size keeps them from `flash`."""
    query = problem.query
    capability = program.device.capability
    if query.itemsize > 2:
        return switches.runs_unproven() and capability in FLOAT_CAPABILITIES[query.dtype]
    is_wide = max(query.shape[3], problem.value.shape[3]) > _MOST_FLASH_HEAD
    return is_wide and capability >= 80 and not _mixes_half_types(program, problem)


def tiled_forward(program: Builder, problem: Problem) -> None:
    """For any dtype and head size. float32 and float64 products keep their full accuracy."""
    forward.run(program, guarded(problem), tensor_cores=_tiles_on_tensor_cores(program, problem))


def tiled_backward(program: Builder, problem: Problem, grads: Problem) -> None:
    _backward(program, problem, grads, tensor_cores=_tiles_on_tensor_cores(program, problem))


def tiled_key_weights(program: Builder, problem: Problem, sums: View) -> None:
    key_weights.run(program, guarded(problem), sums, _tiles_on_tensor_cores(program, problem))

"""The GPU's two fused backends: one algorithm, on tensor cores or on plain ones."""

from framework.devices import device_of
from framework.kernels.cuda import backward, forward, hopper_tiling
from framework.kernels.problem import Problem


def flash_forward(problem: Problem) -> None:
    """For half types, head sizes up to 256, and sm_80 or later."""
    forward.run(problem, tensor_cores=True)


def flash_backward(problem: Problem, grads: Problem) -> None:
    backward.run(problem, grads, tensor_cores=True)


def _is_too_wide_for_flash(problem: Problem) -> bool:
    """Whether only its head size keeps the call from `flash`. It may still use tensor cores."""
    query = problem.query
    is_wide = max(query.shape[3], problem.value.shape[3]) > hopper_tiling.WIDTHS[-1]
    return is_wide and query.itemsize == 2 and device_of(query).capability >= 80


def tiled_forward(problem: Problem) -> None:
    """For any dtype and head size. float32 and float64 products keep their full accuracy."""
    forward.run(problem, tensor_cores=_is_too_wide_for_flash(problem))


def tiled_backward(problem: Problem, grads: Problem) -> None:
    backward.run(problem, grads, tensor_cores=_is_too_wide_for_flash(problem))

"""The GPU's two fused backends: one algorithm, on tensor cores or on plain ones."""

from framework.kernels.cuda import backward, forward
from framework.kernels.problem import Problem


def flash_forward(problem: Problem) -> None:
    """For half types, head sizes up to 256, and sm_80 or later."""
    forward.run(problem, tensor_cores=True)


def flash_backward(problem: Problem, grads: Problem) -> None:
    backward.run(problem, grads, tensor_cores=True)


def tiled_forward(problem: Problem) -> None:
    """For any dtype and head size, with every product in the accumulator dtype."""
    forward.run(problem, tensor_cores=False)


def tiled_backward(problem: Problem, grads: Problem) -> None:
    backward.run(problem, grads, tensor_cores=False)

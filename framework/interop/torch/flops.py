"""What `FlopCounterMode` counts for an op: the products in its `math` program.

As for PyTorch's own attention, hidden scores count, and a multiplication and an addition are two.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from framework.base.registry import Op
from framework.interop.import_hook import when_imported
from framework.interop.torch.math_routine import function_of, math_routine
from framework.kernels.math import attention, block, sparse

_COUNTER = "torch.utils.flop_counter"  # not imported here, as it imports Triton
_waiting: dict[str, Callable[..., int]] = {}


def _of_attention(scores: int, problem: Any, is_backward: bool) -> int:
    """Backward makes the scores again, and then four more products."""
    size, value_size = problem.query.shape[3], problem.value.shape[3]
    return 2 * scores * (3 * size + 2 * value_size if is_backward else size + value_size)


def _of_step(function: Any, operands: Sequence[Any], is_backward: bool) -> int:
    if function is block.matmul:
        return 2 * operands[0].size * operands[1].shape[-1] * (2 if is_backward else 1)
    if function is attention.forward:
        rows = math.prod(operands[0].query.shape[:3])
        return _of_attention(rows * operands[0].sizes[2], operands[0], is_backward)
    if function is sparse.forward:
        heads = math.prod(operands[0].query.shape[:2])
        return _of_attention(heads * operands[0].columns.shape[2], operands[0], is_backward)
    return 0


def count(op: Op, values: Sequence[Any], is_backward: bool) -> int:
    """`values` are the arguments, and then the random state or None."""
    routine = math_routine(op, values)
    steps = () if routine is None else routine.program.steps
    return sum(_of_step(*function_of(step), is_backward) for step in steps)


def _register_waiting() -> None:
    while _waiting:
        name, formula = _waiting.popitem()
        target = getattr(torch.ops.framework, name.removeprefix("framework::"))
        register_formula = sys.modules[_COUNTER].register_flop_formula(target, get_raw=True)
        register_formula(lambda *values, out_val=None, formula=formula: formula(*values))


def register(name: str, formula: Callable[..., int]) -> None:
    """`formula` takes the arguments of the custom op of that name."""
    _waiting[name] = formula
    if _COUNTER in sys.modules:
        _register_waiting()


when_imported(_COUNTER, _register_waiting)

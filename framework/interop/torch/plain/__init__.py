"""An op as plain PyTorch operations, for forward mode and second derivatives. It is quadratic.

This runs the op's `math` program, with a twin in place of each step. So an op needs no code here if
it is made of steps that have one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from framework.base.registry import Op
from framework.interop.torch.math_routine import function_of, math_routine
from framework.interop.torch.plain.memory import Memories
from framework.interop.torch.plain.steps import twin_of
from framework.runtime.autodiff import has_gradient
from framework.runtime.frame import Routine
from framework.runtime.planning import gradient_metas

Plain = Callable[[Sequence[Any]], list[torch.Tensor | None]]


@torch._disable_dynamo  # after a graph break, it would trace the NumPy code
def _run(
    op: Op, routine: Routine, differentiable: set[int], values: Sequence[Any]
) -> list[torch.Tensor | None]:
    device, program = values[op.lead].device, routine.program
    inputs = [values[p] if p in differentiable else values[p].detach() for p in routine.inputs]
    memories = Memories(program, inputs, device)
    with torch.autocast(device.type, enabled=False):
        for check in program.checks:
            memories.check(check)
        for function, operands in map(function_of, program.steps):
            twin_of(function, operands)(memories, *operands)
    outputs = (None if slot is None else memories.output(slot) for slot in routine.results)
    return [
        tensor if tensor is None or has_gradient(op, output.name) else tensor.detach()
        for output, tensor in zip(op.outputs, outputs, strict=True)
    ]


@torch._disable_dynamo
def plain_form(op: Op, values: Sequence[Any]) -> Plain | None:
    """A function from such `values` to the op's outputs, or None if the call has no plain form.

    `values` are the arguments, and then the random state or None.
    """
    if op.backward is None or (routine := math_routine(op, values)) is None:
        return None
    if not all(twin_of(*function_of(step)) for step in routine.program.steps):
        return None
    try:
        names = gradient_metas(op, routine.about.metas)
    except ValueError:  # this call has no gradients, as with a paged cache
        return None
    return functools.partial(_run, op, routine, {op.position[name] for name in names})

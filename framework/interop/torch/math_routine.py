"""A call's program on the `math` backend, whose few steps say what the call computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from framework.base.devices import CPU
from framework.base.registry import Op
from framework.base.view import Memory, Slot, View
from framework.interop.torch import shapes, views
from framework.runtime.adapter import bounds_of
from framework.runtime.building import Request, forward_routine
from framework.runtime.frame import Routine
from framework.runtime.selection import policy_of


def _bounds(indices: torch.Tensor) -> tuple[int | None, int | None]:
    """Those of a list's values, which keep packed sequences from being padded to their total."""
    values = torch.func.debug_unwrap(indices)
    if type(values) is not torch.Tensor or values.is_meta or values.ndim != indices.ndim:
        return None, None
    with torch._C._DisableFuncTorch():
        return bounds_of(views.to_array(values.cpu()))


def math_routine(op: Op, values: Sequence[Any]) -> Routine | None:
    """For contiguous tensors on the host. `values` are the arguments and a random state."""
    if not any("math" in kernel.backends and "cpu" in kernel.devices for kernel in op.choices()):
        return None
    inputs = tuple(p for p, value in enumerate(values) if isinstance(value, torch.Tensor))
    given = shapes.examples(values)
    if "backend" in op.position:
        given[op.position["backend"]] = None
    for slot, position in enumerate(inputs):
        is_index = position in op.forward_positions.indices
        bounds = _bounds(values[position]) if is_index else (None, None)
        memory = Memory(op.names[position], Slot(slot), CPU, True, 0, *bounds)
        meta = shapes.example_meta(values[position])
        given[position] = View.dense(memory, meta.shape, meta.dtype)  # type: ignore[arg-type]
    request = Request(given, inputs, len(inputs), threads=1)
    return forward_routine(request, op, policy_of(("math",), "highest"), False, False)


def function_of(step: Any) -> tuple[Callable[..., None] | None, tuple[Any, ...]]:
    """A step's Python function and its operands. An outside kernel's launch has neither."""
    function = getattr(step, "function", None)
    return getattr(function, "func", function), getattr(step, "args", ())

"""The way of a call: plan it (once for each signature), allocate its outputs, run its kernel.

`replay` stands in for all of that once a call repeats.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from framework.base.devices import CPU, device_of
from framework.base.dtypes import Tensor
from framework.base.hooks import BadIndexError
from framework.base.registry import FIXED_SEED_ARG, Op
from framework.interop import library_of
from framework.kernels import tracing
from framework.kernels.cuda.host.graphs import is_capturing
from framework.kernels.tracing import Allocation, allocate
from framework.runtime import random
from framework.runtime.arguments import admit_tensor, named
from framework.runtime.bounded import remember
from framework.runtime.planning import Plan, make_plan
from framework.runtime.replay import ARRAYS, attempt, is_plain, types_of
from framework.runtime.selection import enabled

_MAX_PLANS = 1024
_plans: OrderedDict[tuple[Any, ...], Plan] = OrderedDict()


class Execution(NamedTuple):
    """A finished forward call, with all that backward needs."""

    op: Op
    plan: Plan
    values: list[Any]  # the checked arguments, then the outputs


def prepare(op: Op, values: list[Any], order: tuple[str, ...], for_backward: bool) -> Plan:
    """Check the arguments in `values`, in place, and find their plan."""
    signature = [*values, op, order, for_backward, *types_of(values)]
    for position in op.tensor_positions:
        tensor = values[position]
        if type(tensor) is np.ndarray:
            signature[position] = (tensor.shape, tensor.dtype, CPU)
        elif tensor is not None:
            try:
                tensor = values[position] = admit_tensor(op.args[position], tensor)
            except (ValueError, TypeError) as error:
                raise named(op, error) from None
            signature[position] = (tensor.shape, tensor.dtype, device_of(tensor))
    key = tuple(signature)
    try:
        plan = _plans[key]
    except (KeyError, TypeError):  # TypeError: an attribute, such as a list, has no hash
        plan = make_plan(op, values, order, for_backward)
        if all(is_plain(values[position]) for position, _ in plan.attributes):
            remember(_plans, key, plan, _MAX_PLANS)
    for position, value in plan.attributes:
        values[position] = value
    return plan


def _launch(op: Op, plan: Plan, values: list[Any], seed_offset: Tensor | None) -> None:
    for recipe in plan.recipes:
        if isinstance(recipe, Allocation):
            values.append(allocate(plan.device.xp, *recipe))
        else:
            values.append(None if recipe is None else values[recipe])
    try:
        operands = plan.lower(values)
    except (ValueError, TypeError) as error:
        raise named(op, error) from None
    if plan.seed_position is not None:
        if FIXED_SEED_ARG in op.position and values[op.position[FIXED_SEED_ARG]] is not None:
            seed_offset = values[op.position[FIXED_SEED_ARG]]
        if seed_offset is None:
            random.draw(plan.device, values[plan.seed_position])
        else:
            values[plan.seed_position][...] = plan.device.xp.asarray(seed_offset)
    if plan.run is not None:
        plan.run(*operands)


def _refuse_host_indices(op: Op, values: list[Any]) -> None:
    for position in op.forward_positions.indices:
        if isinstance(array := values[position], np.ndarray) and array.ndim and array.size:
            raise ValueError(
                f"{op.name}: {op.names[position]} is on the host, from where a CUDA graph cannot "
                "copy it; put it on the GPU before the capture"
            )


def run(op: Op, plan: Plan, values: list[Any], seed_offset: Tensor | None = None) -> None:
    """Append the outputs to `values`, which `prepare` has checked, and fill them."""
    try:
        if plan.device is CPU:
            _launch(op, plan, values, seed_offset)
        else:
            with plan.device.current():
                if is_capturing(plan.device.xp.cuda):
                    _refuse_host_indices(op, values)
                _launch(op, plan, values, seed_offset)
    except BadIndexError as error:
        raise named(op, error) from None
    except MemoryError as error:
        backend = plan.selection.backend
        raise MemoryError(f"{op.name}: out of memory on backend {backend}: {error}") from None


def execute(
    values: list[Any], op: Op, order: tuple[str, ...], for_backward: bool
) -> tuple[Plan, list[Tensor]]:
    """Run `op` on NumPy or CuPy arguments, as `Op.bind` lists them. Gives all of its outputs."""
    values = list(values)
    plan = prepare(op, values, order, for_backward)
    run(op, plan, values)
    return plan, values[len(op.args) :]


def call(op: Op, args: list[Any]) -> Any:
    """What every generated function forwards to."""
    lead = args[op.lead]
    if type(lead) is not np.ndarray and (library := library_of(lead)) is not None:
        return library.call(op, args)
    if tracing.current.get() is not None:
        return tracing.under(None, call, op, args)
    if op.unpack is not None:
        args = op.unpacked(args)
    context = op, enabled.get(), False
    replayed = attempt(ARRAYS, execute, args, op.forward_positions, context)
    plan, outputs = replayed or execute(args, *context)
    return op.result(outputs, plan.returned)

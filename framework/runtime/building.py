"""Builds a call's routine, forward or backward: its plan, its lowering, and its kernel's steps."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from framework.base.devices import CPU, Device
from framework.base.dtypes import is_float
from framework.base.hooks import NO_GRADIENT, BadInputError
from framework.base.registry import FIXED_SEED_ARG, SEED_OUTPUT, Kernel, Op, Output, lookup, resolve
from framework.base.view import View
from framework.kernels.cuda.host.graphs import is_capturing
from framework.kernels.program import Allocation, Builder, refuse_broadcast
from framework.runtime.frame import Routine
from framework.runtime.growth import Growth
from framework.runtime.lists import bound, declared, grouped, list_of, spread
from framework.runtime.planning import (
    Plan,
    backward_of,
    constants,
    differentiable,
    gradient_metas,
    make_plan,
)
from framework.runtime.selection import Policy, policy_of, select, under


class Request(NamedTuple):
    """A call, with a view in place of each tensor."""

    values: list[Any]
    inputs: tuple[int, ...]  # the positions of those, by slot
    given_slots: int
    threads: int
    growth: Growth | None = None


class Pulled(NamedTuple):
    backend: str
    names: tuple[str, ...]  # of the gradients


def _lowered(program: Builder | None, op: Op, values: Mapping[str, Any]) -> tuple[Any, ...]:
    """A kernel's arguments, from the op's arguments and outputs."""
    names = (*op.kernels.params, *declared(op.names[len(op.args) :]))
    picked = tuple(map(grouped(op, values).__getitem__, names))
    if op.kernels.lower is None:
        return picked
    given = picked if op.variant is None else (op.variant, dict(zip(names, picked, strict=True)))
    if program is not None:
        lowered = resolve(op.kernels.lower)(program, *given)
    else:
        try:
            lowered = resolve(op.kernels.lower)(*given)
        except (ValueError, TypeError) as error:
            raise BadInputError(error) from None
    return lowered if type(lowered) is tuple else (lowered,)


def _lower_and_run(op: Op, run: Callable[..., None], *sides: Mapping[str, Any]) -> None:
    """The one step of an op whose lowering is outside code."""
    run(*(operand for side in sides for operand in _lowered(None, op, side)))


def _at_precision(run: functools.partial[None], level: str) -> functools.partial[None]:
    """For Python that builds or calls as it runs: in backward, another level may be in force."""
    return functools.partial(under(level=level)(run.func), *run.args, **run.keywords)


def _add_kernel(
    program: Builder, op: Op, kernel: Kernel, backend: str | None, *sides: Mapping[str, Any]
) -> None:
    """`sides` are the call's values by name and, in backward, the same for the gradients."""
    run = functools.partial(resolve(kernel.run), **({"backend": backend} if backend else {}))
    if op.kernels.lower is not None and not op.kernels.lower_builds:
        if kernel.builds:
            run = functools.partial(resolve("framework.runtime.adapter:run_on_arrays"), run)
        run = _at_precision(run, program.precision)
        program.call(functools.partial(_lower_and_run, op, run), *sides)
        return
    operands = [operand for side in sides for operand in _lowered(program, op, side)]
    _add_steps(program, kernel, run, operands)


def _add_steps(
    program: Builder, kernel: Kernel, run: Callable[..., None], operands: Sequence[Any]
) -> None:
    if kernel.builds:
        run(program, *operands)
    else:
        program.call(run, *operands)


def _add_forward(program: Builder, op: Op, plan: Plan, values: Mapping[str, Any]) -> None:
    for position in op.forward_positions.written:
        if (target := values[op.names[position]]) is not None:
            refuse_broadcast(target)
    if plan.has_work:
        backend = plan.backend if op.kernels.calls_ops else None
        _add_kernel(program, op, plan.selection.kernel, backend, values)
    elif op.kernels.lower_builds:
        _lowered(program, op, values)  # for its checks


def _add_backward(program: Builder, op: Op, plan: Plan, values: dict[str, Any]) -> None:
    """`values` also has each gradient, as `<name>_grad`."""
    backward = backward_of(op)
    for index in plan.returned:
        name, recipe = f"{op.outputs[index].name}_grad", plan.recipes[index]
        is_needed = name not in backward.optional or index == plan.returned[0]
        if is_needed and recipe is not None and name in backward.args and values.get(name) is None:
            meta = plan.metas[op.outputs[index].name]
            values[name] = program.zeros(meta.shape, meta.dtype)
    kernel = select(op, plan.device, plan.metas, [plan.backend], backward=True).kernel
    backend = plan.backend if backward.kernels.calls_ops else None
    if op.kernels.lower is None:
        run = functools.partial(resolve(kernel.run), **({"backend": backend} if backend else {}))
        names = (*backward.kernels.params, *declared(output.name for output in backward.outputs))
        if backend and not kernel.builds:
            run = _at_precision(run, program.precision)
        _add_steps(program, kernel, run, [*map(grouped(op, values).get, names)])
        return
    # A gradient is laid out like its tensor, so the same lowering serves both.
    mirrored, gradients = dict(values), {*backward.args, *(out.name for out in backward.outputs)}
    for name in op.names:
        if f"{name}_grad" in gradients and values[name] is not None:
            mirrored[name] = values.get(f"{name}_grad")
            if mirrored[name] is None and op.variant and op.variant.depends_on(name):
                mirrored[name] = NO_GRADIENT
    _add_kernel(program, op, kernel, backend, values, mirrored)


def _checked(op: Op, plan: Plan, values: Sequence[Any]) -> dict[str, Any]:
    """The arguments by name, with each attribute as it was admitted."""
    named = dict(zip(op.names, values[: len(op.args)], strict=False))
    return named | {arg.name: plan.metas[arg.name] for _, arg in op.attributes}


def _gradient_room(plan: Plan, output: Output, meta: Any) -> Allocation:
    return Allocation(meta.shape, meta.dtype, output.is_zeroed(plan.metas) or not plan.has_work)


class OpBuilder(Builder):
    """A builder in which one op's kernel may add the steps of another op."""

    def _planned(self, which: Any, backend: str, named: Mapping[str, Any]) -> tuple[Op, Plan, Any]:
        parameters = inspect.signature(lookup(which).function).parameters
        op, args = bound(lookup(which), **{n: x for n, x in named.items() if n in parameters})
        rest = spread(op, {n: x for n, x in named.items() if n not in parameters})
        if unknown := [name for name in rest if name.removesuffix("_grad") not in op.position]:
            raise TypeError(f"{op.name}: no argument, output or gradient is named {unknown[0]!r}")
        for position in op.tensor_positions:
            name, view = op.names[position], args[position]
            if not isinstance(view, View | None):
                raise TypeError(f"{op.name}: in a program, {name} must be a view, got {view!r:.60}")
            if view is not None and view.growing and name not in dict(op.growing):
                raise TypeError(f"{op.name}: {name} cannot be a tensor that is listed in `growing`")
        plan = make_plan(op, args, policy_of((backend,), self.precision), True)
        return op, plan, rest | _checked(op, plan, args)

    def _room(self, op: Op, name: str, given: View | None, room: Allocation) -> View:
        """`given` if kernels can take it for `room`, or a temporary if it is None."""
        if given is None:
            return (self.zeros if room.zeroed else self.empty)(*room[:2])
        # The kernels that serve a growing cache take any strides.
        if (given.shape, given.dtype) != room[:2] or not (given.is_contiguous or op.growing):
            raise ValueError(
                f"{op.name}: {name} must be contiguous {room.dtype} {room.shape}, "
                f"got {given.dtype} {given.shape} with strides {given.strides}"
            )
        if room.zeroed:
            self.copy(given, 0)
        return given

    def op(self, which: Any, backend: str, /, **named: Any) -> Any:
        op, plan, values = self._planned(which, backend, named)
        kept = [out.name for out in op.outputs if out.intermediate and out.name != SEED_OUTPUT]
        keeps = any(values.get(name) is not None for name in kept)
        for index, (output, recipe) in enumerate(zip(op.outputs, plan.recipes, strict=True)):
            given, values[output.name] = values.get(output.name), None
            if isinstance(recipe, int):
                values[output.name] = values[op.names[recipe]]
            elif recipe and (keeps or output.name not in kept or index in plan.returned):
                values[output.name] = self._room(op, output.name, given, recipe)
        if values.get(SEED_OUTPUT) is not None:
            if values.get(FIXED_SEED_ARG) is not None:
                self.copy(values[SEED_OUTPUT], values[FIXED_SEED_ARG])
            elif named.get(SEED_OUTPUT) is None:
                raise ValueError(f"{op.name}: this call is random, so give it a {SEED_OUTPUT}")
        _add_forward(self, op, plan, values)
        return op.result([values[output.name] for output in op.outputs], plan.returned)

    def op_backward(self, which: Any, backend: str, /, **named: Any) -> dict[str, Any]:
        op, plan, values = self._planned(which, backend, named)
        backward, metas = backward_of(op), gradient_metas(op, plan.metas)
        for output, recipe in zip(op.outputs, plan.recipes, strict=True):
            name, saved, values[output.name] = output.name, values.get(output.name), None
            if isinstance(recipe, int):
                values[name] = values[op.names[recipe]]
            elif recipe and name in backward.args:
                if saved is None:
                    raise ValueError(f"{op.name}: backward needs forward's {name}")
                values[name] = _saved(self, name, saved, recipe, output.intermediate)
            if (grad := values.get(f"{name}_grad")) is not None:
                values[f"{name}_grad"] = _output_grad(self, plan, name, grad, recipe is not None)
        for output in backward.outputs:
            given, values[output.name] = values.get(output.name), None
            meta = metas.get(output.name.removesuffix("_grad"))
            if meta is not None and (given is not None or not output.optional):
                room = _gradient_room(plan, output, meta)
                values[output.name] = self._room(op, output.name, given, room)
        if plan.has_work:
            _add_backward(self, op, plan, values)
        found, names = grouped(op, values), declared(output.name for output in backward.outputs)
        return {name.removesuffix("_grad"): found[name] for name in names}


def _refuse_in_capture(device: Device, name: str) -> None:
    if is_capturing(device.xp.cuda):
        raise BadInputError(
            f"{name} is on the host, from where a CUDA graph cannot copy it; "
            "put it on the GPU before the capture"
        )


def _builder(request: Request, op: Op, plan: Plan) -> OpBuilder:
    program = OpBuilder(plan.device, request.threads, request.given_slots, plan.policy.precision)
    for position in op.tensor_positions if plan.device is not CPU else ():
        view = request.values[position]
        if view is not None and view.device is CPU and view.ndim and view.size:
            program.check(functools.partial(_refuse_in_capture, plan.device, op.names[position]))
    return program


def _slot(view: View | None) -> int | None:
    return None if view is None else view.address.index


def forward_routine(
    request: Request, op: Op, policy: Policy, for_backward: bool, repeatable: bool
) -> Routine:
    """A value after the arguments is the random state to use.

    Kernels leave an intermediate's padding rows unwritten. `repeatable` makes them zero.
    """
    args, given = request.values[: len(op.args)], request.values[len(op.args) :]
    plan = make_plan(op, args, policy, for_backward)
    if request.growth is not None:
        request.growth.refuse_dependent_outputs(op, args, plan)
        args = request.growth.applied(args, len(request.inputs))
    program, values, drawn = _builder(request, op, plan), _checked(op, plan, args), None
    for output, recipe in zip(op.outputs, plan.recipes, strict=True):
        if isinstance(recipe, Allocation):
            zeroed = recipe.zeroed or (repeatable and output.intermediate)
            values[output.name] = program.output(output.name, recipe._replace(zeroed=zeroed))
        else:
            values[output.name] = None if recipe is None else args[recipe]
    if (seed := values.get(SEED_OUTPUT)) is not None:
        if (fixed := values.get(FIXED_SEED_ARG) or next(iter(given), None)) is not None:
            program.copy(seed, fixed)
        else:
            drawn = seed.address.index - request.given_slots
    _add_forward(program, op, plan, values)
    results = tuple(_slot(values[output.name]) for output in op.outputs)
    return Routine(program.finish(), request.inputs, results, drawn, plan)


def _saved(program: Builder, name: str, view: View, recipe: Allocation, is_internal: bool) -> View:
    """An output of forward. An autograd hook may have handed back another layout, or worse."""
    if (view.shape, view.dtype) != recipe[:2]:
        raise BadInputError(
            TypeError(
                f"{name} was saved as {recipe.dtype} {recipe.shape}, "
                f"but came back as {view.dtype} {view.shape}"
            )
        )
    return program.dense(view, recipe.dtype) if is_internal else view


def _output_grad(program: Builder, plan: Plan, name: str, grad: View, is_made: bool) -> View:
    output = plan.metas[name]
    if not is_made:
        raise BadInputError(f"got a gradient for {name}, which this call did not return")
    if grad.device != plan.device or not is_float(grad.dtype):
        raise BadInputError(
            TypeError(
                f"the gradient of {name} must be a float array on {plan.device}, "
                f"got {grad.dtype} on {grad.device}"
            )
        )
    if grad.shape != output.shape:
        raise BadInputError(
            f"the gradient of {name} must have shape {output.shape}, got {grad.shape}"
        )
    return grad if grad.dtype == output.dtype else program.dense(grad, output.dtype)


def backward_routine(
    request: Request, op: Op, policy: Policy, wrt: tuple[str, ...] | None, skip_unused: bool
) -> Routine:
    """The values are forward's arguments, its outputs, and a gradient or None for each of those.

    With `skip_unused`, a constant or an unused tensor gets no gradient rather than an error.
    """
    args, count = request.values[: len(op.args)], len(op.names)
    plan, backward = make_plan(op, args, policy, True), backward_of(op)
    metas = gradient_metas(op, plan.metas)
    known = {*differentiable(op), *constants(op)}
    wanted = [
        x for x in (metas if wrt is None else wrt) if x in metas or not (skip_unused and x in known)
    ]
    for name in wanted:
        if name not in metas:
            raise BadInputError(
                f"wrt names {name!r}, but this call has gradients for {list(metas)}"
            )

    program, values = _builder(request, op, plan), _checked(op, plan, args)
    touched = set(map(list_of, wanted))  # a kernel gets all of a list's gradients, or none
    for output in backward.outputs:
        name, values[output.name] = output.name.removesuffix("_grad"), None
        if name in metas and (list_of(name) in touched or not output.optional):
            room = _gradient_room(plan, output, metas[name])
            values[output.name] = program.output(output.name, room)
    sides = request.values[len(args) : count], request.values[count:]
    for output, recipe, saved, grad in zip(op.outputs, plan.recipes, *sides, strict=True):
        name = output.name
        values[name] = None if recipe is None else saved
        if saved is not None and isinstance(recipe, Allocation):
            is_internal = output.intermediate or name == SEED_OUTPUT
            values[name] = _saved(program, name, saved, recipe, is_internal)
        if grad is not None:
            values[f"{name}_grad"] = _output_grad(program, plan, name, grad, recipe is not None)
    if plan.has_work and wanted:
        _add_backward(program, op, plan, values)
    results = tuple(_slot(values[f"{name}_grad"]) for name in wanted)
    pulled = Pulled(plan.backend, tuple(wanted))
    return Routine(program.finish(), request.inputs, results, None, pulled)

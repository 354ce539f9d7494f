"""Gradients, driven by the spec's backward entries alone."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from framework.base.devices import device_of
from framework.base.dtypes import Tensor, is_float
from framework.base.hooks import NO_GRADIENT
from framework.base.registry import SEED_OUTPUT, Arg, Backward, Op, Output, lookup, resolve
from framework.interop import library_of
from framework.kernels import tracing
from framework.kernels.tracing import Allocation, allocate
from framework.kernels.views import dense
from framework.runtime.arguments import admit_tensor, named, naming
from framework.runtime.dispatch import Execution, execute, prepare
from framework.runtime.planning import Plan, Recipe, kernel_function, name_outputs
from framework.runtime.replay import ARRAYS, attempt
from framework.runtime.selection import enabled, select


class Pullback(Protocol):
    def __call__(self, grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]: ...


def _backward_of(op: Op) -> Backward:
    if op.backward is None:
        raise ValueError(f"{op.name}: the op declares no backward, so it has no gradients")
    return op.backward


def gradient_names(op: Op) -> set[str]:
    """The arguments that can have a gradient."""
    return {output.name.removesuffix("_grad") for output in _backward_of(op).outputs}


def has_gradient(op: Op, output: str) -> bool:
    """Whether backward takes a gradient for this output."""
    return op.backward is not None and f"{output}_grad" in op.backward.args


def is_read_by_backward(op: Op, output: str) -> bool:
    """Whether `gradients` needs this output's data. If not, it may be None in the `Execution`."""
    return op.backward is not None and (op.kernels.lower is not None or output in op.backward.args)


def gradient_metas(op: Op, metas: Mapping[str, Any]) -> dict[str, Any]:
    """The shape and dtype of each gradient that this call has, by argument name."""
    backward = _backward_of(op)
    path, params = backward.infer_meta
    with naming(op):
        inferred = resolve(path)(*(metas[name] for name in params))
    metas = name_outputs(path, backward.outputs, inferred)
    return {name.removesuffix("_grad"): meta for name, meta in metas.items() if meta is not None}


class BackwardPlan(NamedTuple):
    metas: dict[str, Any]
    run: Callable[..., None]


def backward_plan(op: Op, plan: Plan) -> BackwardPlan:
    if BackwardPlan not in plan.derived:
        chosen = select(op, plan.device, plan.metas, [plan.selection.backend], backward=True)
        run = kernel_function(chosen, _backward_of(op).kernels.calls_ops)
        plan.derived[BackwardPlan] = BackwardPlan(gradient_metas(op, plan.metas), run)
    return plan.derived[BackwardPlan]


def _output_grad(execution: Execution, name: str, grad: Any) -> Tensor:
    op, plan, _ = execution
    output = plan.metas[name]
    if plan.recipes[op.position[name] - len(op.args)] is None:
        raise ValueError(f"got a gradient for {name}, which this call did not return")
    grad = admit_tensor(Arg(f"the gradient of {name}", "Tensor"), grad)
    if device_of(grad) != plan.device or not is_float(grad.dtype):
        raise TypeError(
            f"the gradient of {name} must be a float array on {plan.device}, "
            f"got {grad.dtype} on {device_of(grad)}"
        )
    if grad.shape != output.shape:
        raise ValueError(f"the gradient of {name} must have shape {output.shape}, got {grad.shape}")
    return grad.astype(output.dtype, copy=False)


@functools.cache
def _differentiated(op: Op) -> list[tuple[int, str]]:
    """The arguments and outputs that have gradients, with their positions."""
    inputs = gradient_names(op)
    return [pair for pair in enumerate(op.names) if pair[1] in inputs or has_gradient(op, pair[1])]


def _operands(execution: Execution, grads: dict[str, Tensor]) -> tuple[Any, ...]:
    """The backward kernel's arguments. `grads` holds every gradient, as `<name>_grad`."""
    op, plan, values = execution
    backward = _backward_of(op)
    if op.kernels.lower is None:
        known = dict(zip(op.names, values, strict=True)) | grads
        names = (*backward.kernels.params, *(output.name for output in backward.outputs))
        return tuple(known.get(name) for name in names)
    # A gradient is laid out like its tensor, so the same lowering serves both.
    mirrored = list(values)
    for position, name in _differentiated(op):
        if values[position] is not None:
            mirrored[position] = grads.get(f"{name}_grad")
            if mirrored[position] is None and op.variant and op.variant.depends_on(name):
                mirrored[position] = NO_GRADIENT
    return (*plan.lower(values), *plan.lower(mirrored))


def gradients(
    execution: Execution,
    output_grads: Mapping[str, Any],
    wrt: Collection[str] | None = None,
    into: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """The gradients named in `wrt`, from those of the outputs, which are keyed by output name.

    `into` gives places for some of them, with contiguous rows. Nothing zeroes those.
    """
    op, plan, _ = execution
    backward, xp = _backward_of(op), plan.device.xp
    metas, run = backward_plan(op, plan)
    wanted = list(metas if wrt is None else wrt)
    for name in wanted:
        if name not in metas:
            raise ValueError(
                f"{op.name}: wrt names {name!r}, but this call has gradients for {list(metas)}"
            )
    with plan.device.current():
        try:
            grads = {
                f"{name}_grad": _output_grad(execution, name, grad)
                for name, grad in output_grads.items()
                if grad is not None
            }
        except (ValueError, TypeError) as error:
            raise named(op, error) from None
        first = op.outputs[plan.returned[0]].name
        if f"{first}_grad" not in grads:
            grads[f"{first}_grad"] = allocate(
                xp, plan.metas[first].shape, plan.metas[first].dtype, True
            )
        for output in backward.outputs:
            name = output.name.removesuffix("_grad")
            grad = grads[output.name] = into.get(name) if into else None
            if grad is None and name in metas and (name in wanted or not output.optional):
                zeroed = output.zeroed or plan.run is None
                grads[output.name] = allocate(xp, metas[name].shape, metas[name].dtype, zeroed)
        if plan.run is not None and wanted:
            run(*_operands(execution, grads))
    return {name: grads[f"{name}_grad"] for name in wanted}


def _as_forward_left(op: Op, plan: Plan, output: Output, saved: Tensor, recipe: Recipe) -> Tensor:
    """A saved output. An autograd hook may have handed back another layout, or worse."""
    if saved is None or not isinstance(recipe, Allocation):
        return None if recipe is None else saved
    if (saved.shape, saved.dtype) != (recipe.shape, recipe.dtype):
        raise TypeError(
            f"{op.name}: {output.name} was saved as {recipe.dtype} {recipe.shape}, "
            f"but came back as {saved.dtype} {saved.shape}"
        )
    is_internal = output.intermediate or output.name == SEED_OUTPUT
    return dense(plan.device.xp, saved, recipe.dtype) if is_internal else saved


def pull(
    values: list[Any], op: Op, backend: str, wrt: tuple[str, ...] | None, skip_unused: bool
) -> tuple[list[str], list[Tensor]]:
    """The names and values of the gradients in `wrt`, on NumPy or CuPy arrays.

    `values` are a forward call's arguments, its outputs, and a gradient or None for each of those.
    With `skip_unused`, a tensor that the call did not use gets no entry rather than an error.
    """
    count, arrays = len(op.names), values[: len(op.args)]
    plan = prepare(op, arrays, (backend,), True)
    outputs = zip(op.outputs, values[len(arrays) : count], plan.recipes, strict=True)
    arrays += [_as_forward_left(op, plan, *each) for each in outputs]
    if skip_unused and wrt is not None:
        unused = gradient_names(op) - backward_plan(op, plan).metas.keys()
        wrt = tuple(name for name in wrt if name not in unused)
    grads = dict(zip(op.names[len(op.args) :], values[count:], strict=True))
    found = gradients(Execution(op, plan, arrays), grads, wrt)
    return list(found), list(found.values())


def by_output(op: Op, grad: Any) -> list[Any]:
    """A pullback's `grad`, which is one array or a tuple of them, as a value for each output."""
    grads, public = [None] * len(op.outputs), op.public_outputs
    if grad is not None and not isinstance(grad, tuple | list):
        grads[public[0]] = grad
        return grads
    given = list(grad or ())
    accepted = [index for index in public if has_gradient(op, op.outputs[index].name)]
    pairs = {index: each for index, each in zip(public, given, strict=False) if each is not None}
    if len(given) > len(public) or not pairs or not set(pairs) <= set(accepted):
        names = [op.outputs[index].name for index in accepted]
        raise ValueError(f"{op.name}: grad must be an array for each of {names}, in that order")
    return [pairs.get(index) for index in range(len(op.outputs))]


def keep_as_checked(op: Op, plan: Plan, args: list[Any], copied: Any = list) -> None:
    """Make `args` safe from later edits to their attributes, and to indices of a `copied` type."""
    for position, value in plan.attributes:
        args[position] = value
    for position in op.forward_positions.indices:
        if (value := args[position]) is not None and isinstance(value, copied):
            args[position] = admit_tensor(op.args[position], value).copy()


def vjp(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Call `op`, and return its result with a function that gives its gradients.

    `pullback(grad, wrt=None)` returns a dict by argument name. `grad` is the gradient of the first
    output, or `(grad_out, grad_lse)` where the op returns `lse`. `wrt` names the gradients to
    compute, by default all. Inputs and outputs are kept, not copied: do not change them first.
    PyTorch and Paddle tensors come back outside their own autograd.
    """
    if tracing.current.get() is not None:
        return tracing.under(None, lambda: vjp(op, *args, **kwargs))
    record = lookup(op)
    _backward_of(record)
    values = record.bind(*args, **kwargs)
    library, context = library_of(values[record.lead]), (record, enabled.get(), True)
    if library is not None:
        plan, outputs = library.forward(record, values, for_backward=True)
    else:
        replayed = attempt(ARRAYS, execute, values, record.forward_positions, context)
        plan, outputs = replayed or execute(values, *context)
    keep_as_checked(record, plan, values)

    def pullback(grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]:
        if tracing.current.get() is not None:
            return tracing.under(None, pullback, grad, wrt)
        known, backend = [*values, *outputs, *by_output(record, grad)], plan.selection.backend
        wanted = None if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
        if library is not None:
            return library.backward(record, known, backend, wanted)
        context = record, backend, wanted, False
        replayed = attempt(ARRAYS, pull, known, record.backward_positions, context)
        names, grads = replayed or pull(known, *context)
        return dict(zip(names, grads, strict=True))

    return record.result(outputs, plan.returned), pullback

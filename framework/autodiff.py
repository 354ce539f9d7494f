"""Gradients, driven by the spec's backward entries alone."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

from framework.arguments import admit_tensor, named, naming
from framework.devices import device_of
from framework.dispatch import Execution, execute
from framework.dtypes import FLOATS, Tensor
from framework.interop import library_of
from framework.kernels.hooks import NO_GRADIENT
from framework.planning import Plan, kernel_function, name_outputs
from framework.registry import Arg, Backward, Op, lookup, resolve
from framework.selection import select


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
    if not plan.backward:
        chosen = select(op, plan.device, plan.metas, [plan.selection.backend], backward=True)
        run = kernel_function(chosen, _backward_of(op).kernels.calls_ops)
        plan.backward.append(BackwardPlan(gradient_metas(op, plan.metas), run))
    return plan.backward[0]


def _output_grad(execution: Execution, name: str, grad: Any) -> Tensor:
    op, plan, _ = execution
    output = plan.metas[name]
    if plan.recipes[op.position[name] - len(op.args)] is None:
        raise ValueError(f"got a gradient for {name}, which this call did not return")
    grad = admit_tensor(Arg(f"the gradient of {name}", "Tensor"), grad)
    if device_of(grad) != plan.device or grad.dtype not in FLOATS:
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
    execution: Execution, output_grads: Mapping[str, Any], wrt: Collection[str] | None = None
) -> dict[str, Tensor]:
    """The gradients named in `wrt`, from those of the outputs, which are keyed by output name."""
    op, plan, _ = execution
    backward, xp = _backward_of(op), plan.device.xp
    metas, run = backward_plan(op, plan)
    wanted = list(metas) if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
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
            grads[f"{first}_grad"] = xp.zeros(plan.metas[first].shape, plan.metas[first].dtype)
        for output in backward.outputs:
            name = output.name.removesuffix("_grad")
            grads[output.name] = None
            if name in metas and (name in wanted or not output.optional):
                allocate = xp.zeros if output.zeroed or plan.run is None else xp.empty
                grads[output.name] = allocate(metas[name].shape, metas[name].dtype)
        if plan.run is not None and wanted:
            run(*_operands(execution, grads))
    return {name: grads[f"{name}_grad"] for name in wanted}


def by_output(op: Op, grad: Any) -> dict[str, Any]:
    """A pullback's `grad`, which is one array or a tuple in the outputs' order, by output name."""
    names = [output.name for output in op.outputs if not output.intermediate]
    if grad is not None and not isinstance(grad, tuple | list):
        return {names[0]: grad}
    given = list(grad or ())
    accepted = [name for name in names if has_gradient(op, name)]
    pairs = {name: each for name, each in zip(names, given, strict=False) if each is not None}
    if len(given) > len(names) or not pairs or not set(pairs) <= set(accepted):
        raise ValueError(f"{op.name}: grad must be an array for each of {accepted}, in that order")
    return pairs


def vjp(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Call `op`, and return its result with a function that gives its gradients.

    `pullback(grad, wrt=None)` returns a dict by argument name. `grad` is the gradient of the first
    output, or `(grad_out, grad_lse)` where the op returns `lse`. `wrt` names the gradients to
    compute, by default all. Inputs and outputs are kept, not copied: do not change them first.
    PyTorch and Paddle tensors come back outside their own autograd.
    """
    record = lookup(op)
    _backward_of(record)
    values = record.bind(*args, **kwargs)
    if (library := library_of(values[record.position[record.data_type]])) is not None:
        plan, outputs = library.forward(record, values, for_backward=True)

        def library_pullback(grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]:
            backend, grads = plan.selection.backend, by_output(record, grad)
            return library.backward(record, [*values, *outputs], backend, grads, wrt)

        return record.result(outputs, plan.returned), library_pullback
    execution = execute(record, values, for_backward=True)

    def pullback(grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]:
        return gradients(execution, by_output(record, grad), wrt)

    return execution.result, pullback

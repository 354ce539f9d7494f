"""Gradients, driven by the spec's backward entries alone."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from framework.base.dtypes import Tensor
from framework.base.registry import Op, lookup
from framework.runtime.adapter import adapter_of
from framework.runtime.arguments import admit_tensor
from framework.runtime.planning import Plan, backward_of


class Pullback(Protocol):
    def __call__(self, grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]: ...


def has_gradient(op: Op, output: str) -> bool:
    """Whether backward takes a gradient for this output."""
    return op.backward is not None and f"{output}_grad" in op.backward.args


def is_read_by_backward(op: Op, output: str) -> bool:
    """Whether backward needs this output's data. If not, it may be given None."""
    return op.backward is not None and (op.kernels.lower is not None or output in op.backward.args)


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
    for position, arg in op.attributes:
        args[position] = plan.metas[arg.name]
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
    record = lookup(op)
    backward_of(record)
    values = record.bind(*args, **kwargs)
    adapter = adapter_of(values[record.lead])
    plan, outputs = adapter.forward(record, values, for_backward=True)
    keep_as_checked(record, plan, values)

    def pullback(grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]:
        known = [*values, *outputs, *by_output(record, grad)]
        wanted = None if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
        return adapter.backward(record, known, plan.backend, wanted)

    return record.result(outputs, plan.returned), pullback

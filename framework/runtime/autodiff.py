"""Gradients, driven by the spec's backward entries alone."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from framework.base.dtypes import Tensor
from framework.base.registry import Op, lookup
from framework.runtime.adapter import adapter_of
from framework.runtime.arguments import admit_tensor
from framework.runtime.lists import bound, declared, grouped, list_of, spread
from framework.runtime.planning import Plan, backward_of, differentiable, gradient_metas


class Pullback(Protocol):
    def __call__(self, grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]: ...


def has_gradient(op: Op, output: str) -> bool:
    """Whether backward takes a gradient for this output."""
    return op.backward is not None and f"{output}_grad" in op.backward.args


def is_read_by_backward(op: Op, output: str) -> bool:
    """Whether backward needs this output's data. If not, it may be given None."""
    return op.backward is not None and (op.kernels.lower is not None or output in op.backward.args)


def by_output(op: Op, grad: Any, returned: Sequence[int] = ()) -> list[Any]:
    """A pullback's `grad` as a value for each output. It has the form of the call's result."""
    names = op.names[len(op.args) :]
    public, shown = (declared(names[n] for n in some) for some in (op.public_outputs, returned))
    accepted = [name for name in public if has_gradient(op, name)]
    if not isinstance(grad, tuple | list):
        order, grad = [name for name in accepted if name in (shown or public)] or public, [grad]
    else:
        if (
            len(shown) == 1
            and shown[0] in op.members
            and not isinstance((*grad, 0)[0], tuple | list)
        ):
            grad = [grad]
        order = shown if len(grad) <= len(shown) else public
    named = spread(op, dict(zip(order, grad, strict=False)))
    given = [list_of(name) for name, each in named.items() if each is not None]
    if len(grad) > len(order) or not given or not set(given) <= set(accepted):
        raise ValueError(f"{op.name}: grad must be an array for each of {accepted}, in that order")
    return [named.get(name) for name in names]


def keep_as_checked(op: Op, plan: Plan, args: list[Any], copied: Any = list) -> None:
    """Make `args` safe from later edits to their attributes, and to indices of a `copied` type."""
    for position, arg in op.attributes:
        args[position] = plan.metas[arg.name]
    for position in (*op.forward_positions.indices, *op.forward_positions.factors):
        if (value := args[position]) is not None and isinstance(value, copied):
            args[position] = admit_tensor(op.args[position], value).copy()


def _offered(op: Op, plan: Plan) -> dict[str, list[str]]:
    """Each argument that has a gradient in this call, with those of its tensors that do."""
    names = declared(differentiable(op))
    offered: dict[str, list[str]] = {name: [] for name in names}
    for name in gradient_metas(op, plan.metas):
        offered[list_of(name)].append(name)
    return {name: each for name, each in offered.items() if each or op.members.get(name) == ()}


def vjp(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Call `op`, and return its result with a function that gives its gradients.

    `pullback(grad, wrt=None)` returns a dict by argument name. `grad` has the form of the result,
    with None for an output that gets no gradient; a lone array is for the first that has one.
    `wrt` names the gradients to compute, by default all.
    Inputs and outputs are kept, not copied: do not change them first.
    PyTorch and Paddle tensors come back outside their own autograd.
    """
    backward_of(lookup(op))
    record, values = bound(lookup(op), *args, **kwargs)
    adapter = adapter_of(values[record.lead])
    plan, outputs = adapter.forward(record, values, for_backward=True)
    keep_as_checked(record, plan, values)

    def pullback(grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]:
        known = [*values, *outputs, *by_output(record, grad, plan.returned)]
        wanted = None if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
        if not record.members:
            return adapter.backward(record, known, plan.policy, wanted)
        offered = _offered(record, plan)
        wanted = tuple(offered) if wanted is None else wanted
        members = tuple(member for name in wanted for member in offered.get(name, [name]))
        found = grouped(record, adapter.backward(record, known, plan.policy, members))
        return {n: list(found[n]) if n in record.members else found[n] for n in wanted}

    return record.result(outputs, plan.returned), pullback

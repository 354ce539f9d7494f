"""A custom op under `torch.func`, batched gradients, forward mode and second derivatives.

Reverse mode and `vmap` run the kernels. The others run the op's plain form.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from framework.base.registry import SEED_OUTPUT, Op
from framework.interop.tape import NO_SECOND_DERIVATIVE
from framework.interop.torch import schema
from framework.interop.torch.plain import Plain, plain_form
from framework.interop.torch.slices import one_at_a_time, over_slices, slices_first
from framework.runtime.planning import constants

Tensors = tuple[Tensor, ...]
_MOST_LEGACY_LEVELS = 64


class Custom(Protocol):
    op: Op
    forward: Any
    backward: Any

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None: ...

    def gradients(self, ctx: Any, grads: Sequence[Any], is_needed: Any) -> dict[int, Tensor]: ...


def wants_gradient(tensor: Tensor) -> bool:
    """At any level of the transforms."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def may_have_tangents(values: Sequence[Any]) -> bool:
    """Under a transform, those of its outer levels cannot be seen."""
    return forward_ad._current_level >= 0 and (
        torch._C._are_functorch_transforms_active()
        or any(
            forward_ad.unpack_dual(x).tangent is not None for x in values if isinstance(x, Tensor)
        )
    )


def _refuse_tangents(op: Op) -> NoReturn:
    raise NotImplementedError(f"{op.name}: this call has no forward-mode derivative")


def _tensors_of(results: Tensor | Sequence[Tensor]) -> Tensors:
    return (results,) if isinstance(results, Tensor) else tuple(results)


class _Forward(torch.autograd.Function):
    """Takes a custom op and its arguments. Its last result, the policy, is one for all slices."""

    @staticmethod
    def forward(custom: Custom, *values: Any) -> Tensors:
        return _tensors_of(custom.forward(*values))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.custom = inputs[0]
        if not ctx.custom.op.forward_positions.written:
            ctx.custom.save(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.custom.gradients(ctx, grads, is_needed := ctx.needs_input_grad[1:])
        return None, *map(found.get, range(len(is_needed)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        _refuse_tangents(ctx.custom.op)

    @staticmethod
    def vmap(info: Any, in_dims: Any, custom: Custom, *given: Any) -> tuple[Tensors, Any]:
        op, policies = custom.op, []
        (*values, for_backward), mapped = slices_first(given, in_dims[1:])

        def run(values: list[Any]) -> list[Tensor]:
            *results, policy = _Forward.apply(custom, *values, for_backward)
            policies.append(policy)
            return results

        if not (written := op.forward_positions.written):
            outputs = range(len(op.args), len(op.names))
            results = over_slices(op, run, values, mapped, info.batch_size, outputs)
        elif all(p in mapped for p in written if values[p] is not None):
            results = one_at_a_time(run, values, mapped, info.batch_size)
        else:
            raise ValueError(f"{op.name}: under vmap, each tensor that is written must be mapped")
        return (*results, policies[0]), (*[0] * len(results), None)


def forward(custom: Custom, values: Sequence[Any]) -> Any:
    """The forward op's results."""
    op = custom.op
    if has_tangents := may_have_tangents(values):
        given = [*schema.decode(op, values[: len(op.args)]), values[len(op.args)]]
        if plain := plain_form(op, given):
            return plain(given)
    kinds = {level.key() for level in _functorch.get_interpreter_stack() or ()}
    # PyTorch can functionalize an op, but no `Function`.
    if (kinds or has_tangents) and _functorch.TransformType.Functionalize not in kinds:
        return _Forward.apply(custom, *values)
    return custom.forward(*values)


class _Parts(NamedTuple):
    args: Sequence[Any]
    outputs: Sequence[Tensor | None]  # None where backward does not read one
    grads: Sequence[Tensor | None]
    policy: Tensor  # its number
    seed: Tensor | None


class Pull:
    """A call of a backward op, on values that are laid out as `_Parts` says."""

    def __init__(self, custom: Custom, wrt: Sequence[int], has_outputs: bool) -> None:
        self.custom, self.op, self.has_outputs = custom, custom.op, has_outputs
        self.wrt = [p for p in wrt if self.op.names[p] not in constants(self.op)]

    def by_position(self, values: list[Any]) -> dict[int, Any]:
        return dict(zip(self.wrt, self(values), strict=True)) if self.wrt else {}

    def __call__(self, values: list[Any]) -> Sequence[Tensor | None]:
        """The gradient of each argument in `wrt`."""
        if all(grad is None for grad in self._parts(values).grads):
            return [None] * len(self.wrt)
        if any(isinstance(x, Tensor) and _functorch.is_legacy_batchedtensor(x) for x in values):
            return self._batched(values)
        if may_have_tangents(values) and (plain := self.plain_form(values)):
            return self.plainly(plain, values)
        # A second derivative starts from the arguments, so it must not pass through the outputs.
        outputs = slice(len(self.op.args), len(self.op.names))
        values[outputs] = (None if x is None else x.detach() for x in values[outputs])
        return _Backward.apply(self, *values)

    def _parts(self, values: Sequence[Any]) -> _Parts:
        count, end = len(self.op.args), len(self.op.names)
        return _Parts(values[:count], values[count:end], values[end:-2], *values[-2:])

    def on_kernels(self, values: Sequence[Any]) -> Tensors:
        args, outputs, grads, policy, seed = self._parts(values)
        results = [*(args[self.op.lead].new_empty(0) if x is None else x for x in outputs), policy]
        return tuple(self.custom.backward(*args, seed, self.has_outputs, results, grads, self.wrt))

    def _forward_values(self, values: Sequence[Any]) -> list[Any]:
        op, parts = self.op, self._parts(values)
        is_kept = self.has_outputs and SEED_OUTPUT in op.position
        seed = values[op.position[SEED_OUTPUT]] if is_kept else parts.seed
        return [*schema.decode(op, parts.args), seed]

    def plain_form(self, values: Sequence[Any]) -> Plain | None:
        return plain_form(self.op, self._forward_values(values))

    def plainly(self, plain: Plain, values: Sequence[Any]) -> Tensors:
        grads = {n: grad for n, grad in enumerate(self._parts(values).grads) if grad is not None}

        def outputs(given: list[Any]) -> Tensors:
            return tuple(map(plain(given).__getitem__, grads))

        return _pulled(outputs, self._forward_values(values), self.wrt, tuple(grads.values()))

    def over_slices(self, values: Sequence[Any], mapped: Sequence[int], size: int) -> Tensors:
        return over_slices(self.op, self, values, mapped, size, self.wrt)

    def _batched(self, values: list[Any]) -> Tensors:
        """`is_grads_batched` has an older `vmap`, in which a tensor does not tell its level."""
        for level in range(1, _MOST_LEGACY_LEVELS):
            # A tensor without this level is expanded to the size that is given, here 0.
            opened = {
                position: whole
                for position, x in enumerate(values)
                if isinstance(x, Tensor) and len(whole := torch._remove_batch_dim(x, level, 0, 0))
            }
            if opened:
                break
        given = [opened.get(position, x) for position, x in enumerate(values)]
        found = self.over_slices(given, [*opened], len(next(iter(opened.values()))))
        return tuple(torch._add_batch_dim(grad, 0, level) for grad in found)


def _pulled(function: Any, values: Sequence[Any], wrt: Sequence[int], grads: Tensors) -> Tensors:
    """The gradients of `function(values)`, for the values at some positions."""

    def of_varied(*varied: Tensor) -> Tensors:
        changed = dict(zip(wrt, varied, strict=True))
        return function([changed.get(position, x) for position, x in enumerate(values)])

    varied, is_recorded = [values[position] for position in wrt], torch.is_grad_enabled()
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return torch.func.vjp(of_varied, *varied)[1](grads)
    with torch.enable_grad():  # `torch.func` refuses to run under hooks for saved tensors
        varied = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in varied]
        pairs = [x for x in zip(of_varied(*varied), grads, strict=True) if x[0].requires_grad]
    if not pairs:
        return tuple(map(torch.zeros_like, varied))
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, varied, grads, None, is_recorded, materialize_grads=True)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(pull: Pull, *values: Any) -> Tensors:
        return pull.on_kernels(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.pull, *values = inputs
        ctx.others = [None if isinstance(x, Tensor) else x for x in values]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pull, pairs = ctx.pull, zip(ctx.saved_tensors, ctx.others, strict=True)
        values = [other if tensor is None else tensor for tensor, other in pairs]
        if (plain := pull.plain_form(values)) is None:
            raise RuntimeError(NO_SECOND_DERIVATIVE.format(pull.op.name))
        wrt = [p for p, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        found = _pulled(lambda given: pull.plainly(plain, given), values, wrt, grads)
        return None, *map(dict(zip(wrt, found, strict=True)).get, range(len(values)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        _refuse_tangents(ctx.pull.op)

    @staticmethod
    def vmap(info: Any, in_dims: Any, pull: Pull, *given: Any) -> tuple[Tensors, int]:
        return pull.over_slices(*slices_first(given, in_dims[1:]), info.batch_size), 0

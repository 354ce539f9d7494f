"""Eager calls as nodes of PyTorch's autograd."""

import itertools
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad, profiler

from framework.interop.tape import NO_SECOND_DERIVATIVE, Tape
from framework.interop.torch.custom_ops import custom_op

Gradients = tuple[torch.Tensor | None, ...]


class _Final(torch.autograd.Function):
    """Ties gradients to what they depend on, so that differentiating them fails loudly."""

    @staticmethod
    def forward(ctx: Any, name: str, grads: Gradients, *sources: torch.Tensor | None) -> Gradients:
        ctx.op_name = name
        return grads

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Gradients:
        raise RuntimeError(NO_SECOND_DERIVATIVE.format(ctx.op_name))


def final(name: str, grads: Gradients, *sources: torch.Tensor | None) -> Gradients:
    """For a backward that has no derivative. Grad mode is on there only under `create_graph`."""
    return _Final.apply(name, grads, *sources) if torch.is_grad_enabled() else grads


def _is_plain_pass(grads: Gradients) -> bool:
    """Whether nothing records, watches or batches this backward pass."""
    return not (
        torch.is_grad_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(grad is not None and is_legacy_batchedtensor(grad) for grad in grads)
    )


class Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        returned, constant, saved = tape.forward()
        ctx.tape = tape
        if constant:
            ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(returned)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Gradients:
        tape, saved, wanted = ctx.tape, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if not _is_plain_pass(grads):
            wrt, custom = [*itertools.compress(tape.inputs, wanted)], custom_op(tape.op)
            found = custom.eager_gradients(tape.known(saved, grads), tape.policy, wrt)
            return None, *map(found.get, tape.inputs)
        if profiler._is_profiler_enabled:
            with profiler.record_function(f"framework::{tape.op.name}_grad"):
                return None, *tape.backward(saved, grads, wanted)
        return None, *tape.backward(saved, grads, wanted)

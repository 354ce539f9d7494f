"""Eager calls as nodes of PyTorch's autograd."""

from typing import Any

import torch

from framework.interop.tape import NO_SECOND_DERIVATIVE, Tape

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
    """What a backward function returns. Grad mode is on there only under `create_graph`."""
    return _Final.apply(name, grads, *sources) if torch.is_grad_enabled() else grads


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
        saved = ctx.saved_tensors
        found = ctx.tape.backward(saved, grads, ctx.needs_input_grad[1:])
        return None, *final(ctx.tape.op.name, tuple(found), *saved, *grads)

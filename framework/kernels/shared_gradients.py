"""Gradients that sum over many scores: of sinks, of a broadcast mask, and of a hook's tensors."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from framework.base.dtypes import ACCUMULATOR, Tensor
from framework.kernels.lowering.problem import Problem

_OWN_ARGUMENTS = ("query", "key", "value", "mask", "sinks")
_FEW_NUMBERS = 32  # more than this are most unlikely all to cancel


def _add(grad: Tensor, share: Tensor) -> None:
    grad[...] = (grad.astype(share.dtype) + share).astype(grad.dtype)


@contextlib.contextmanager
def adding_both_uses(
    grads: Problem, zeros: Callable[..., Tensor], call: Callable[..., None]
) -> Iterator[Problem]:
    """Where a hook reads one of attention's own tensors, its share is found apart, and added.

    `zeros` and `call` are a builder's, or for arrays their plain counterparts.
    """
    hook, shares = grads.hook, {}
    for number, grad in enumerate(grads.hook_tensors):
        if hook and grad is not None and hook.code.tensors[number].name in _OWN_ARGUMENTS:
            shares[number] = zeros(grad.shape, ACCUMULATOR[grad.dtype])
    if hook is None or not shares:
        yield grads
        return
    apart = tuple(shares.get(number, grad) for number, grad in enumerate(hook.tensors))
    yield dataclasses.replace(grads, hook=hook._replace(tensors=apart))
    for number, share in shares.items():
        call(_add, hook.tensors[number], share)


def needs_exact_deltas(problem: Problem, grads: Problem) -> bool:
    """Whether `dO . O` from an output that was rounded to a half type is too coarse.

    Kernels subtract the gradient of `lse` from `dO . O`, so a correction can go in there.
    """
    return problem.query.itemsize <= 2 and may_cancel(grads)


def may_cancel(grads: Problem) -> bool:
    """A gradient of a few numbers may be what is left when large terms cancel. Errors do not."""
    mask = grads.mask
    return (
        any(grad is not None for grad in grads.hook_tensors)
        or any(grad is not None and grad.size <= _FEW_NUMBERS for grad in (grads.sinks, mask))
        or (mask is not None and mask.shape[3] == 1)
    )

"""The union of two attention results over disjoint keys."""

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import Tensor


def _per_row(figure: Tensor) -> Tensor:
    """`[B, H, S]` lined up with `[B, S, H, D]`. Packed rows have no `B`."""
    return figure.swapaxes(-1, -2)[..., None]


def _shares(lse_a: Tensor, lse_b: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each part's share of the weight, and the merged log-sum-exp, in the dtype of `lse`."""
    xp = device_of(lse).xp
    lse_a, lse_b = lse_a.astype(lse.dtype), lse_b.astype(lse.dtype)
    top = xp.maximum(lse_a, lse_b)
    shift = xp.where(top == -np.inf, 0, top)
    a, b = xp.exp(lse_a - shift), xp.exp(lse_b - shift)
    total = xp.where(top == -np.inf, 1, a + b)
    return a / total, b / total, top + xp.log(total)


@np.errstate(all="ignore")
def forward(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    share_a, share_b, lse[...] = _shares(lse_a, lse_b, lse)
    merged = out_a.astype(lse.dtype, copy=False) * _per_row(share_a)
    merged += out_b.astype(lse.dtype, copy=False) * _per_row(share_b)
    out[...] = merged.astype(out.dtype, copy=False)


@np.errstate(all="ignore")
def backward(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    lse_grad: Tensor | None,
    *grads: Tensor,
) -> None:
    share_a, share_b, _ = _shares(lse_a, lse_b, lse)
    out_grad = out_grad.astype(lse.dtype, copy=False)
    gap = (out_grad * (out_a.astype(lse.dtype) - out_b.astype(lse.dtype))).sum(axis=-1)
    pull = share_a * share_b * gap.swapaxes(-1, -2)
    total_grad = 0 if lse_grad is None else lse_grad
    results = (
        *(out_grad * _per_row(share_a), share_a * total_grad + pull),
        *(out_grad * _per_row(share_b), share_b * total_grad - pull),
    )
    for grad, result in zip(grads, results, strict=True):
        grad[...] = result.astype(grad.dtype, copy=False)

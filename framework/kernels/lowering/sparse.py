"""What `sparse_attention` lowers to, and the checks of a pattern that is on the host."""

from typing import NamedTuple

import numpy as np

from framework.base.dtypes import BOOL, Tensor
from framework.base.hooks import BadInputError
from framework.base.view import View, unbroadcast
from framework.kernels.lowering.indices import on_host, refuse_outside
from framework.kernels.program import Builder


class SparseProblem(NamedTuple):
    """Each query row takes a softmax over its stored columns that both masks keep.

    Kernels are `forward(problem)` and `backward(problem, grads)`, as for a `Problem`. NumPy indices
    and masks have been checked. With CuPy ones, a row gives NaN if its offsets are out of order or
    range, if one of its columns is out of range, or if it meets a negative mask value.
    """

    query: Tensor  # [B, H, Sq, D]
    key: Tensor  # [B, Hk, Sk, D]
    value: Tensor  # [B, Hk, Sk, Dv]
    offsets: Tensor  # [B or 1, H or 1, Sq + 1], any integer dtype
    columns: Tensor  # [B or 1, H or 1, entries]; those past the last offset are not read
    key_mask: Tensor | None  # [B or 1, Sk or 1], bool or any float dtype; 0 hides
    pair_mask: Tensor | None  # [Sq or 1, Sk or 1], likewise
    out: Tensor  # [B, H, Sq, Dv]
    state: Tensor | None  # [B, H, Sq, 2], as in `Problem`

    @property
    def scale(self) -> float:
        return (self.query.shape[3] or 1) ** -0.5

    @property
    def patterns(self) -> tuple[int, ...]:
        """The batch size and the heads that the offsets and the columns have between them."""
        return tuple(map(max, self.offsets.shape[:2], self.columns.shape[:2]))


def _check_offsets(offsets: np.ndarray, entries: int) -> None:
    refuse_outside(
        offsets[..., 0], "the first of sparse_csr_offset", 0, 0, "row pointers start at 0"
    )
    falls = offsets[..., 1:] < offsets[..., :-1]
    if falls.any():
        b, h, row = np.argwhere(falls)[0]
        raise BadInputError(
            "sparse_csr_offset must hold row pointers, which never decrease; got "
            f"{offsets[b, h, row]} and then {offsets[b, h, row + 1]} for row {row}"
        )
    refuse_outside(offsets[..., -1], "sparse_csr_offset", 0, entries, "sparse_csr_columns' size")


def _check_columns(columns: np.ndarray, offsets: np.ndarray, keys: int) -> None:
    # Read as unsigned, a negative column is huge, so that one pass tests both bounds.
    bound = min(keys, np.iinfo(columns.dtype).max + 1)
    if columns.size == 0 or int(columns.view(f"u{columns.itemsize}").max()) < bound:
        return
    used = np.arange(columns.shape[2]) < offsets[..., -1:]
    columns, used = np.broadcast_arrays(columns, used)
    refuse_outside(columns[used], "sparse_csr_columns", 0, keys - 1, "the keys")


def _check_mask(name: str, mask: np.ndarray) -> None:
    # NumPy compares half types slowly, so look for a sign bit first.
    if mask.view(f"i{mask.itemsize}").min() < 0 and (negative := mask[mask < 0]).size:
        raise BadInputError(
            f"{name} must hold 0 to hide and a positive value to keep, got {negative[0]}; "
            f"for an additive mask, pass {name} == 0"
        )


def lower(program: Builder, *operands: View) -> SparseProblem:
    problem = SparseProblem(*operands)
    offsets, columns = problem.offsets, problem.columns
    if on_host(offsets):
        program.check(_check_offsets, unbroadcast(offsets), columns.shape[2])
        if on_host(columns):
            program.check(_check_columns, columns, offsets, problem.key.shape[2])
    for name, mask in (("key_padding_mask", problem.key_mask), ("attn_mask", problem.pair_mask)):
        if mask is not None and on_host(mask) and mask.dtype != BOOL and mask.size:
            program.check(_check_mask, name, unbroadcast(mask))
    return problem

"""The one record that every attention op lowers to, and that every backend understands.

A backend has `forward(program, problem)` and `backward(program, problem, grads)`, whose tensors are
views. `math` has no `program`, and gets arrays.
`grads` is the same lowering applied to the gradients: `grads.out` and `grads.lse` are read, and
`grads.query`, `.key`, `.value`, `.mask`, `.sinks` and `.hook_tensors` are written. `lse`, `mask`,
`sinks` and each hook tensor are None where there is no gradient; those three kinds of output arrive
zeroed. Kernels run only when some output has elements, so `H` and `Hk` are positive, while lengths
and head sizes may be 0.
"""

from dataclasses import dataclass
from typing import NamedTuple

from framework.base.dtypes import Tensor
from framework.base.hooks import NO_GRADIENT, BoundHook
from framework.base.view import Slot
from framework.kernels.dropout import Dropout


class Rows(NamedTuple):
    """Which rows of a tensor belong to each sequence.

    Kernels neither read nor write other rows, so an op with lengths declares `zeroed` outputs.
    Index arrays have any integer dtype and strides. One on the host is checked first, even in a GPU
    call. One on a GPU is not: lengths outside `[0, longest]`, or rows outside the tensor, give NaN.
    """

    lengths: Tensor  # [sequences]
    longest: int
    starts: Tensor | None = None  # [sequences], ascending: all lie in batch entry 0, from this row

    @property
    def bound(self) -> int:
        """`longest`, or less if the lengths are known to be."""
        ceiling = self.lengths.memory.ceiling
        return self.longest if ceiling is None else min(self.longest, ceiling)


@dataclass(slots=True)
class Problem:
    """`out = dropout(softmax(hook(scale * Q K^T) + mask, over the visible keys)) V`.

    Tensors are views with any strides. Query `i` of sequence `b` sits at position
    `p = i + offset[b]` and sees the keys `p - left <= j <= p + right` that the mask and the hook
    keep. Dropout and the mask are indexed by `i`, the hook by `p`.

    Key and value each have the query's dtype, or float16, bfloat16, int8, float8_e4m3fn, or uint8
    that holds 128 more than its value.
    Packed queries make `out`, `state` and `lse` packed too, in batch entry 0.
    """

    holds_tensors = True

    query: Tensor  # [B, Sq, H, D]
    key: Tensor  # [B, Sk, Hk, D], or [pages, page size, Hk, D] with a block table
    value: Tensor  # like key, with head size Dv
    out: Tensor  # [B, Sq, H, Dv]
    scale: float
    # [B, H, Sq, 2], accumulator dtype: (m, l) with weight = exp(score - m) / l, the sink counted
    # in l. m is at or near the row's maximum. A row with no key and no sink has (-inf, 0).
    state: Tensor | None = None
    right: int | None = None  # 0 for causal; None leaves the side open
    mask: Tensor | None = None  # bool or any float dtype; rank 4, each axis 1 or [B, H, Sq, Sk]
    dropout: Dropout | None = None
    left: int | None = None
    offset: int | Slot | Tensor | None = 0  # None means key length minus query length
    queries: Rows | None = None
    keys: Rows | None = None
    block_table: Tensor | None = None  # [B, pages per sequence]; `keys` is then set
    sinks: Tensor | None = None  # [H], any float dtype
    hook: BoundHook | None = None
    lse: Tensor | None = None  # [B, H, Sq], accumulator dtype
    weights: Tensor | None = None  # [B, H, Sq, Sk] after dropout; only `math` is asked for it
    # float32, shaped like the key without its last axis, with zero strides where it repeats. An
    # element's value is what is stored times its row's scale. It may grow with the key.
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None
    # A key-padding mask is summed in another order, so a mask must not become one just because it
    # was cut to the one row that this batch needs.
    mask_had_rows: bool = False

    @property
    def has_own_storage(self) -> bool:
        """Whether keys or values are scaled, or are not in the query's dtype."""
        is_scaled = self.key_scale is not None or self.value_scale is not None
        return is_scaled or not self.query.dtype == self.key.dtype == self.value.dtype

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of sequences, and upper bounds on their query and key lengths."""
        batch, query_length = self.query.shape[:2]
        if self.queries is not None:
            batch, query_length = self.queries.lengths.shape[0], self.queries.longest
        return batch, query_length, self.key.shape[1] if self.keys is None else self.keys.longest

    @property
    def pads_keys(self) -> bool:
        """Whether the mask is a key-padding mask, whose hidden keys may hold NaN."""
        mask = self.mask
        if mask is None or self.mask_had_rows:
            return False
        return all(mask.shape[axis] == 1 or mask.strides[axis] == 0 for axis in (1, 2))

    @property
    def hook_tensors(self) -> tuple[Tensor | None, ...]:
        """On `grads`: for each of the hook's tensors, the gradient to fill, or None."""
        if self.hook is None:
            return ()
        return tuple(
            tensor if number in self.hook.code.scatters and tensor is not NO_GRADIENT else None
            for number, tensor in enumerate(self.hook.tensors)
        )

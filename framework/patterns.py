"""Builds the two index arrays of `sparse_attention`.

Each function returns a `Pattern` of NumPy arrays, to be passed as
`sparse_attention(query, key, value, *pattern)`. Its rows are sorted and hold no column twice.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.base.dtypes import BOOL, Tensor
from framework.base.registry import Arg
from framework.runtime.arguments import admit_attribute

__all__ = ["Pattern", "from_mask", "from_parts", "from_scipy"]


class Pattern(NamedTuple):
    offset: np.ndarray  # [batch or 1, heads or 1, query length + 1]
    columns: np.ndarray  # [batch or 1, heads or 1, entries of the fullest head]


def _from_cells(cells: Sequence[np.ndarray], shape: tuple[int, ...]) -> Pattern:
    """`cells` has, for each head, the ascending values of `row * keys + column` that it stores."""
    batch, heads, rows, keys = shape
    entries = max(map(len, cells), default=0)
    dtype = np.int32 if max(entries, keys) < 2**31 else np.int64
    offset, columns = (np.zeros((len(cells), size), dtype) for size in (rows + 1, entries))
    for head, stored in enumerate(cells):
        offset[head] = np.searchsorted(stored, np.arange(rows + 1) * keys)
        columns[head, : len(stored)] = stored % max(keys, 1)
    return Pattern(offset.reshape(batch, heads, rows + 1), columns.reshape(batch, heads, entries))


def from_mask(mask: Tensor) -> Pattern:
    """The True entries of `[query length, key length]`, which heads and then batch may precede."""
    mask = np.asarray(mask.get() if hasattr(mask, "__cuda_array_interface__") else mask)
    if mask.dtype != BOOL:
        raise TypeError(
            f"from_mask: mask must be bool (True keeps), got {mask.dtype}; pass mask != 0 for a "
            "0/1 mask, or mask == 0 for an additive one"
        )
    if not 2 <= mask.ndim <= 4:
        raise ValueError(
            "from_mask: mask must be [query length, key length], with heads or batch and heads in "
            f"front; got shape {mask.shape}"
        )
    mask = mask[(None,) * (4 - mask.ndim)]
    return _from_cells([np.flatnonzero(head) for heads in mask for head in heads], mask.shape)


def from_scipy(matrix: Any) -> Pattern:
    """The nonzero entries of a SciPy sparse matrix in any format, for every batch and head."""
    if not hasattr(matrix, "tocoo"):
        raise TypeError(
            f"from_scipy: matrix must be a SciPy sparse matrix, got {type(matrix).__name__}; "
            "for a dense one, use from_mask"
        )
    if len(matrix.shape) != 2:
        raise ValueError(
            f"from_scipy: matrix must be [query length, key length], got shape {matrix.shape}"
        )
    row, column = matrix.nonzero()
    cells = np.unique(row.astype(np.int64) * matrix.shape[1] + column)
    return _from_cells([cells], (1, 1, *matrix.shape))


def _count(name: str, value: int, most: int = 2**30) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"from_parts: {name} must be an integer, got {value!r}") from None
    if not 0 <= number <= most:
        raise ValueError(f"from_parts: {name} must be from 0 to {most}, got {number}")
    return number


def _band(length: int, window: Any, causal: bool) -> np.ndarray:
    try:
        sides = admit_attribute(Arg("window", "Window"), window)
    except TypeError as error:
        raise TypeError(f"from_parts: {error}") from None
    left, right = (length if side is None else _count("window", side, 2**62) for side in sides)
    row = np.arange(length)
    first = np.maximum(row - left, 0)
    widths = np.minimum(row + (0 if causal else right), length - 1) + 1 - first
    earlier = np.cumsum(widths) - widths
    return np.repeat(row * length + first - earlier, widths) + np.arange(widths.sum())


def _crosses(length: int, tokens: int | Sequence[int]) -> np.ndarray:
    if np.ndim(tokens) == 0:
        tokens = range(_count("global_tokens", tokens, length))  # type: ignore[arg-type]
    listed = [_count("each of global_tokens", token, length - 1) for token in np.ravel(tokens)]
    chosen, every = np.array(listed, np.int64)[:, None], np.arange(length)
    return np.concatenate([chosen * length + every, every * length + chosen], axis=None)


def _scattered(length: int, count: int, causal: bool, rng: np.random.Generator) -> np.ndarray:
    cells = [np.empty(0, np.int64)]
    for row in range(length if count else 0):
        keys = row + 1 if causal else length
        cells.append(row * length + rng.choice(keys, min(count, keys), replace=False))
    return np.concatenate(cells)


def from_parts(
    length: int,
    *,
    window: int | tuple[int | None, int | None] | None = None,
    global_tokens: int | Sequence[int] = 0,
    random_keys: int = 0,
    causal: bool = False,
    heads: int = 1,
    seed: int = 0,
) -> Pattern:
    """The union of up to three parts over `length` tokens, in memory that follows the entries.

    - `window`: `w` or `(left, right)` keeps keys `i - left` to `i + right`.
    - `global_tokens`: positions that see and are seen by every token, or a count of leading ones.
    - `random_keys`: this many distinct keys for each row, drawn from `seed`, and drawn anew for
      each of `heads`. They may fall within the other parts.
    - `causal`: keeps only `j <= i`, and draws the random keys from among those.
    """
    length, heads = _count("length", length), _count("heads", heads)
    random_keys = _count("random_keys", random_keys, length)
    rng = np.random.default_rng(_count("seed", seed, 2**64))
    fixed = _crosses(length, global_tokens)
    if causal and length:
        fixed = fixed[fixed % length <= fixed // length]
    if window is not None:
        fixed = np.concatenate([fixed, _band(length, window, causal)])
    cells = [np.union1d(fixed, _scattered(length, random_keys, causal, rng)) for _ in range(heads)]
    return _from_cells(cells, (1, heads, length, length))

"""Turns lengths, prefix sums and page tables into `Rows`, checking those that are on the host."""

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import INT64, Tensor
from framework.kernels.lowering.problem import Rows


def extremes(values: Tensor) -> tuple[int, int]:
    if values.size > 64:
        return int(values.min()), int(values.max())
    listed = values.ravel().tolist()  # for so few, faster than NumPy's reductions
    return min(listed), max(listed)


def check_range(name: str, values: Tensor, low: int, high: int, meaning: str = "") -> None:
    """Refuse host values outside `[low, high]`. Kernels check device values, with no sync."""
    if not isinstance(values, np.ndarray) or values.size == 0:
        return
    least, most = extremes(values)
    if least < low or most > high:
        raise ValueError(
            f"{name} must be from {low} to {high}{meaning and f' ({meaning})'}, "
            f"got {least if least < low else most}"
        )


def padded_rows(name: str, lengths: Tensor, longest: int) -> Rows:
    check_range(name, lengths, 0, longest, "the rows that are stored")
    return Rows(lengths, longest)


def packed_rows(name: str, bounds: Tensor, total: int, longest: int, padded: bool = False) -> Rows:
    """Sequences from prefix sums. If `padded`, each one starts at a multiple of `longest`."""
    bounds = bounds.astype(INT64, copy=False)
    lengths = bounds[1:] - bounds[:-1]
    check_range(f"each step of {name}", lengths, 0, longest, "the longest sequence")
    starts = device_of(bounds).xp.arange(lengths.shape[0]) * longest if padded else bounds[:-1]
    if isinstance(bounds, np.ndarray):
        check_range(name, starts, 0, 2**62)
        check_range(
            f"the row where a sequence of {name} ends", starts + lengths, 0, total, "the tokens"
        )
        longest = int(lengths.max(initial=0))
    return Rows(lengths, min(longest, total), starts)


def check_pages(table: Tensor, lengths: Tensor, pool: Tensor, firsts: Tensor = 0) -> None:
    """Refuse a bad host page among those that hold positions `firsts` to `lengths - 1`."""
    pages, page_size = pool.shape[:2]
    if not isinstance(table, np.ndarray) or not isinstance(lengths, np.ndarray) or not table.size:
        return
    least, most = extremes(table)
    if least >= 0 and most < pages:
        return
    start = np.arange(table.shape[1]) * page_size
    ends, firsts = lengths[:, None], np.reshape(firsts, (-1, 1))
    used = (start < ends) & (start + page_size > firsts) & (firsts < ends)
    check_range("a page number in block_table", table[used], 0, pages - 1, "the pool's pages")

"""Turns lengths, prefix sums and page tables into `Rows`, checking those that are on the host."""

import numpy as np

from framework.base.devices import CPU, device_of
from framework.base.dtypes import INT64, Tensor
from framework.base.hooks import BadInputError
from framework.base.view import View
from framework.kernels.lowering.problem import Rows
from framework.kernels.program import Builder

STORED = "the rows that are stored"


def on_host(*views: View | None) -> bool:
    """Kernels check values on a GPU themselves, with no sync."""
    return all(view is None or view.device is CPU for view in views)


def extremes(values: np.ndarray) -> tuple[int, int]:
    if values.size > 64:
        return int(values.min()), int(values.max())
    listed = values.ravel().tolist()  # for so few, faster than NumPy's reductions
    return min(listed), max(listed)


def refuse_outside(values: np.ndarray, name: str, low: int, high: int, meaning: str = "") -> None:
    least, most = extremes(values) if values.size else (low, high)
    if values.size and (least < low or most > high):
        raise BadInputError(
            f"{name} must be from {low} to {high}{meaning and f' ({meaning})'}, "
            f"got {least if least < low else most}"
        )


def check_range(
    program: Builder, name: str, values: View | None, low: int, high: int, meaning: str = ""
) -> None:
    if values is None or not on_host(values):
        return
    if (ceiling := values.memory.ceiling) is None or low > 0 or ceiling > high:
        program.check(refuse_outside, values, name, low, high, meaning)


def padded_rows(
    program: Builder, name: str, lengths: View, longest: int, meaning: str = STORED
) -> Rows:
    check_range(program, name, lengths, 0, longest, meaning)
    return Rows(lengths, longest)


def steps_of(bounds: Tensor) -> Tensor:
    bounds = bounds.astype(INT64, copy=False)
    return bounds[1:] - bounds[:-1]


def _multiples(bounds: Tensor, longest: int) -> Tensor:
    return device_of(bounds).xp.arange(bounds.shape[0] - 1) * longest


def _refuse_bad_sums(
    bounds: np.ndarray, name: str, total: int, longest: int, padded: bool, meaning: str
) -> None:
    lengths = steps_of(bounds)
    refuse_outside(lengths, f"each step of {name}", 0, longest, meaning)
    starts = _multiples(bounds, longest) if padded else bounds[:-1].astype(INT64, copy=False)
    refuse_outside(starts, name, 0, 2**62)
    ends = f"the row where a sequence of {name} ends"
    refuse_outside(starts + lengths, ends, 0, total, "the tokens")


def check_sums(program: Builder, name: str, bounds: View, total: int) -> None:
    if on_host(bounds):
        program.check(_refuse_bad_sums, bounds, name, total, total, False, STORED)


def packed_rows(
    program: Builder,
    name: str,
    bounds: View,
    total: int,
    longest: int,
    padded: bool = False,
    meaning: str = "the longest sequence",
) -> Rows:
    """Sequences from prefix sums. If `padded`, each one starts at a multiple of `longest`."""
    if on_host(bounds):
        program.check(_refuse_bad_sums, bounds, name, total, longest, padded, meaning)
    starts = bounds[:-1]
    lengths = program.derive(starts.shape, INT64, steps_of, bounds)
    if padded:
        starts = program.derive(starts.shape, INT64, _multiples, bounds, longest)
    steepest = bounds.memory.steepest
    return Rows(lengths, min(longest, total, longest if steepest is None else steepest), starts)


def used_pages(table: np.ndarray, lengths: np.ndarray, page_size: int, firsts: Tensor) -> Tensor:
    """The pages that hold positions `firsts` to `lengths - 1`."""
    start = np.arange(table.shape[1]) * page_size
    ends, firsts = lengths[:, None], np.reshape(firsts, (-1, 1))
    return table[(start < ends) & (start + page_size > firsts) & (firsts < ends)]


def refuse_bad_pages(
    table: np.ndarray,
    lengths: np.ndarray,
    pool: tuple[int, ...],
    firsts: Tensor = 0,
    name: str = "block_table",
) -> None:
    """Among those pages, in a pool of this shape."""
    used = used_pages(table, lengths, pool[1], firsts)
    refuse_outside(used, f"a page number in {name}", 0, pool[0] - 1, "the pool's pages")


def has_only_pages(table: np.ndarray, pages: int) -> bool:
    """Then there is no need to find out which entries are used."""
    least, most = extremes(table) if table.size else (0, -1)
    return least >= 0 and most < pages

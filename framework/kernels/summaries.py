"""The extremes of ever longer runs of an integer tensor, so that a long box is bounded quickly."""

import math
from typing import Any

from framework.base.devices import device_of
from framework.base.dtypes import Tensor
from framework.base.numbers import ceil_div

RUN = 32  # cells of one level in a cell of the next
MOST_SEARCHED = 128  # cells of a row; a longer search moves up a level. See hook_primitives.cuh.


def _coarser(xp: Any, cells: Tensor, extreme: str) -> Tensor:
    rows, whole = cells.shape[0], cells.shape[1] // RUN * RUN
    parts = [cells[:, :whole].reshape(rows, whole // RUN, RUN), cells[:, None, whole:]]
    return xp.concatenate([getattr(part, extreme)(axis=2) for part in parts if part.size], axis=1)


def summary_size(shape: tuple[int, ...]) -> int:
    cells, total = shape[-1], 0
    while cells > MOST_SEARCHED:
        cells = ceil_div(cells, RUN)
        total += 2 * cells
    return math.prod(shape[:-1]) * total


def summary(tensor: Tensor) -> Tensor:
    """Level after level, each `[least or largest, row, cell]`, with rows along the last axis."""
    xp, levels = device_of(tensor).xp, []
    least = largest = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    while least.shape[1] > MOST_SEARCHED:
        least, largest = _coarser(xp, least, "min"), _coarser(xp, largest, "max")
        levels += [least.ravel(), largest.ravel()]
    return xp.concatenate(levels)

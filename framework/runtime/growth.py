"""Lets one program serve a cache whose length, and so whose strides, change from call to call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from framework.base.numbers import coarse_ceiling
from framework.base.registry import Op
from framework.base.view import ALIGNMENT, Slot, View

_LEAST_KEYS, _MOST_QUERIES = 32, 16  # other calls have few shapes, or outlast a build by far


class Growth(NamedTuple):
    key: tuple[Any, ...]  # the call's, for all the lengths up to a ceiling
    length: int
    tensors: list[tuple[int, int, tuple[int, ...]]]  # position, axis, and strides as in the key

    def words(self, units: Sequence[int]) -> list[int]:
        """The slots after the inputs'. A unit is the bytes in one step of a tensor's strides."""
        words = [self.length]
        for (_, _, strides), unit in zip(self.tensors, units, strict=True):
            words += strides if unit == 1 else [stride * unit for stride in strides]
        return words

    def applied(self, values: list[Any], first: int) -> list[Any]:
        """`values`, with views that read those slots from `first` on."""
        values = list(values)
        for number, (position, axis, _) in enumerate(self.tensors):
            view: View = values[position]
            before, after = view.shape[:axis], view.shape[axis + 1 :]
            strides = (Slot(first + 1 + 4 * number + n) for n in range(4))
            values[position] = replace(
                view,
                shape=(*before, coarse_ceiling(self.length), *after),
                growing=tuple(zip((*before, Slot(first), *after), strides, strict=True)),
            )
        return values


def growth_of(op: Op, key: list[Any]) -> Growth | None:
    """`key` has each tensor's shape, strides, dtype, and place if that is a GPU."""
    query, cache = key[op.lead], key[op.grows[0][0]]
    if cache is None or len(cache[0]) != 4 or len(query[0]) != 4:
        return None
    if (length := cache[0][op.grows[0][1]]) <= _LEAST_KEYS or query[0][1] > _MOST_QUERIES:
        return None
    for position in op.forward_positions.indices:
        if key[position] is not None and key[position][0]:
            return None
    key, tensors, ceiling = key.copy(), [], coarse_ceiling(length)
    for position, axis in op.grows:
        if (layout := key[position]) is None:
            continue
        shape, strides, dtype, place = layout
        if len(shape) == 4 and shape[axis] == length:
            first, second, third, last = strides
            known = first != 0, second != 0, third != 0, last
            if place:
                place = place, first % ALIGNMENT, second % ALIGNMENT, third % ALIGNMENT
            key[position] = shape[:axis], ceiling, shape[axis + 1 :], known, dtype, place
            tensors.append((position, axis, strides))
        elif shape[-1:] != (1,):
            return None
    return Growth(tuple(key), length, tensors)

"""Lets one program serve a cache whose length, and so whose strides, change from call to call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from framework.base.numbers import coarse_ceiling
from framework.base.registry import Op
from framework.base.view import ALIGNMENT, Slot, View
from framework.infermeta.meta_tensor import MetaTensor
from framework.runtime.lists import LEAST_CEILING
from framework.runtime.planning import Plan, infer

_LEAST_KEYS, _MOST_QUERIES = 8, 16  # other calls have few shapes, or outlast a build by far
# A variant's other index arrays are only read by its expressions.
_CHECKED_AGAINST_KEYS = ("kv_lens", "q_offset", "block_table", "cu_seqlens_q", "cu_seqlens_k")


class Growth(NamedTuple):
    key: tuple[Any, ...]  # the call's, for all the lengths up to a ceiling, which comes last
    words: list[int]  # the length, and then each tensor's strides as in the key
    tensors: list[tuple[int, int]]  # position and axis

    def in_bytes(self, units: Sequence[int]) -> list[int]:
        """The slots after the inputs'. A unit is the bytes in one step of a tensor's strides."""
        if max(units) == 1:
            return self.words
        return [self.words[0], *(n * units[at // 4] for at, n in enumerate(self.words[1:]))]

    def refuse_dependent_outputs(self, op: Op, args: list[Any], plan: Plan) -> None:
        """The program allocates the same outputs for every length."""
        args = list(args)
        for position, axis in self.tensors:
            shape, dtype = args[position].shape, args[position].dtype
            args[position] = MetaTensor((*shape[:axis], None, *shape[axis + 1 :]), dtype)
        metas = infer(op, args)
        for name in (op.outputs[index].name for index in plan.returned):
            if metas[name] != plan.metas[name]:
                raise ValueError(f"{op.name}: the shape of {name} depends on an axis in `growing`")

    def applied(self, values: list[Any], first: int) -> list[Any]:
        """`values`, with views that read those slots from `first` on."""
        values = list(values)
        for number, (position, axis) in enumerate(self.tensors):
            view: View = values[position]
            before, after = view.shape[:axis], view.shape[axis + 1 :]
            strides = (Slot(first + 1 + 4 * number + n) for n in range(view.ndim))
            values[position] = replace(
                view,
                shape=(*before, self.key[-1], *after),
                growing=tuple(zip((*before, Slot(first), *after), strides, strict=True)),
            )
        return values


def _needs_exact_shapes(op: Op, key: list[Any]) -> bool:
    if len(shape := key[op.lead][0]) != 4 or shape[1] > _MOST_QUERIES:
        return True
    for position in op.forward_positions.indices:
        is_table = op.variant is not None and op.names[position] not in _CHECKED_AGAINST_KEYS
        if key[position] is not None and key[position][0] and not is_table:
            return True
    return False


def growth_of(op: Op, key: list[Any]) -> Growth | None:
    """`key` has each tensor's shape, strides, dtype, and place if that is a GPU."""
    position, axis = op.grows[0]
    if (cache := key[position]) is None or len(shape := cache[0]) != 4:
        return None
    if (length := shape[axis]) <= (1 if op.members else _LEAST_KEYS):
        return None
    if not op.checks_growth and _needs_exact_shapes(op, key):
        return None
    key, words, tensors = key.copy(), [length], []
    for tensor in op.grows:
        position, axis = tensor
        if (layout := key[position]) is None:
            continue
        shape, strides, dtype, place = layout
        if is_scale := position in op.forward_positions.factors:  # it lacks the last axis
            if len(shape) < 3 - axis or shape[axis - 3] == 1:
                continue
            if len(shape) != 3 or shape[axis] != length or (cache[3] and not place):
                return None
            shape, strides = (*shape, 1), (*strides, 0)
        if len(shape) == 4 and shape[axis] == length:
            first, second, third, last = strides
            if place and axis % 4 != 3 and not is_scale:  # the others are read one by one
                place = place, first % ALIGNMENT, second % ALIGNMENT, third % ALIGNMENT
            others = shape[axis - 1], shape[axis - 2], shape[axis - 3]
            key[position] = others, not first, not second, not third, last, dtype, place
            words += strides
            tensors.append(tensor)
        elif shape[-1:] != (1,):
            return None
    key.append(coarse_ceiling(max(length, LEAST_CEILING) if op.members else length))
    return Growth(tuple(key), words, tensors)

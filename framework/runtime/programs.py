"""The one way of a call: its key, the routine that is kept under it, and a frame to run that in.

A key is the op, the attributes, each tensor's layout, and the thread count. It holds no address
and no length, only coarse bounds on the lengths that are on the host.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from framework.base.devices import CPU
from framework.base.dtypes import Tensor
from framework.base.hooks import BadInputError
from framework.base.registry import Op, Positions
from framework.kernels.cpu.host.limits import get_num_threads
from framework.kernels.cuda.host import switches
from framework.runtime.arguments import admit_attribute, named, naming
from framework.runtime.building import Request, forward_routine
from framework.runtime.frame import Frame, Routine, load
from framework.runtime.growth import Growth, growth_of
from framework.runtime.planning import make_plan

if TYPE_CHECKING:
    from framework.runtime.adapter import Adapter

MOST_ROUTINES = 512
_PLAIN = (type(None), bool, int, float, str, np.generic)

Key = tuple[Any, ...]
Kept = TypeVar("Kept")
# `forward_routine` or `backward_routine`, and its arguments after the request.
Context = tuple[Callable[..., Routine], Op, Any, Any, bool]


class _Entry(NamedTuple):
    routine: Routine
    idle: list[Frame]
    growing_words: Sequence[int] = ()


class _Growing(NamedTuple):
    """The entry for all the lengths up to a ceiling."""

    routine: Routine
    idle: list[Frame]
    stride_units: list[int]
    latest: list[Key]  # it also stands under the last length's own key, for a model's other layers


_entries: OrderedDict[Key, Any] = OrderedDict()


def _remember(key: Key, entry: Kept) -> Kept:
    # One at a time: emptying the table and filling it again would set off garbage collections.
    _entries[key] = entry
    if len(_entries) > MOST_ROUTINES:
        _entries.popitem(last=False)
    return entry


def _settle_attributes(op: Op, values: list[Any]) -> bool:
    """Replace attributes that a key cannot hold, such as lists and tensors. Gives whether any."""
    unsettled = [
        (position, arg)
        for position, arg in op.attributes
        if not isinstance(value := values[position], _PLAIN)
        and not (type(value) is tuple and all(isinstance(x, _PLAIN) for x in value))
    ]
    if unsettled:
        with naming(op):
            for position, arg in unsettled:
                values[position] = admit_attribute(arg, values[position])
    return bool(unsettled)


def built(request: Request, context: Context) -> Routine:
    build, op, *options = context
    try:
        return build(request, op, *options)
    except BadInputError as error:
        raise named(op, error) from None


def describe(
    adapter: "Adapter", values: list[Any], positions: Positions, context: Context
) -> tuple[list[Any], list[int]]:
    """A call's key, and its tensors' addresses.

    Tensors in `values` that kernels cannot read as they are, such as lists, are replaced there.
    """
    op = context[1]
    # True, 1, 1.0 and 1 + 0j are equal, though an argument may take only some of them.
    key: list[Any] = [
        *values,
        *map(type, op.attributes_in(values)),
        context,
        adapter,
        get_num_threads(),
    ]
    for position in op.sequences:
        if type(value := values[position]) is tuple:
            key += map(type, value)
    words = adapter.describe_data(op, values, positions.data, key)
    for position in positions.indices:
        if values[position] is not None:
            words.append(adapter.describe_indices(op, values, position, key))
    for position in positions.factors:
        if values[position] is not None:
            words.append(adapter.describe_factors(op, values, position, key))
    if (lead := key[op.lead]) is not None and lead[3]:
        key.append(switches.current())
    return key, words


def _for_length(growing: _Growing, growth: Growth, key: Key) -> _Entry:
    routine, idle, units, latest = growing
    for earlier in latest:
        _entries.pop(earlier, None)
    latest[:] = (key,)
    return _remember(key, _Entry(routine, idle, growth.in_bytes(units)))


def _new_entry(
    adapter: "Adapter", values: list[Any], positions: Positions, context: Context, key: list[Any]
) -> _Entry | None:
    """None if `values` had to change first."""
    build, op, policy, *_ = context
    may_grow = op.grows and build is forward_routine and key[op.lead]
    growth = growth_of(op, key) if may_grow else None
    if growth is not None and (growing := _entries.get(growth.key)) is not None:
        return _for_length(growing, growth, tuple(key))
    if _settle_attributes(op, values):
        return None
    request = adapter.request(op, values, positions, key)
    if (
        growth is None
        or make_plan(op, request.values[: len(op.args)], policy, False).backend == "math"
    ):
        return _remember(tuple(key), _Entry(built(request, context), []))
    units = [adapter.stride_unit(request.values[position]) for position, _ in growth.tensors]
    request = request._replace(growth=growth, given_slots=request.given_slots + len(growth.words))
    growing = _remember(growth.key, _Growing(built(request, context), [], units, []))
    return _for_length(growing, growth, tuple(key))


def run(
    adapter: "Adapter", values: list[Any], positions: Positions, context: Context
) -> tuple[Any, list[Tensor]]:
    """Gives the routine's `about` and its results."""
    op = context[1]
    for position in positions.written:
        if values[position] is not None:
            adapter.mark_written(op, position, values[position])
    key, words = describe(adapter, values, positions, context)
    try:
        entry = _entries.get(tuple(key))
    except TypeError:  # an attribute has no hash
        if not _settle_attributes(op, values):
            raise
        return run(adapter, values, positions, context)
    if entry is None and (entry := _new_entry(adapter, values, positions, context, key)) is None:
        return run(adapter, values, positions, context)

    routine, idle, growing_words = entry
    program = routine.program
    words += growing_words
    for source, target, distances in program.apart:
        if words[source] - words[target] in distances:
            position = routine.inputs[source]
            values[position] = adapter.copy(values[position])
            return run(adapter, values, positions, context)
    for slot in program.filled:
        tensor = values[position := routine.inputs[slot]]
        adapter.owner(tensor).mark_written(op, position, tensor)
    try:
        frame = idle.pop()
    except IndexError:  # the first call, or each frame is in use
        frame = adapter.within(program.device, False, load, routine, adapter)
    try:
        if program.device is CPU:
            results = frame.run(values, words)
        else:
            results = adapter.within(program.device, frame.calls_python, frame.run, values, words)
    except BadInputError as error:
        raise named(op, error) from None
    except MemoryError as error:
        raise MemoryError(
            f"{op.name}: out of memory on backend {routine.about.backend}: {error}"
        ) from None
    idle.append(frame)
    return routine.about, results

"""The one way of a call: its key, the routine that is kept under it, and a frame to run that in.

A key is the op, the attributes, each tensor's layout, and the thread count. It holds no address
and no length, only coarse bounds on the lengths that are on the host.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from framework.base.devices import CPU
from framework.base.dtypes import Tensor
from framework.base.hooks import BadInputError
from framework.base.registry import Op, Positions
from framework.kernels.cpu.host.limits import get_num_threads
from framework.kernels.cuda.host import switches
from framework.runtime.arguments import admit_attribute, named, naming
from framework.runtime.building import Request
from framework.runtime.frame import Frame, Routine
from framework.runtime.growth import Growth, growth_of
from framework.runtime.planning import make_plan
from framework.runtime.selection import backend_name

if TYPE_CHECKING:
    from framework.runtime.adapter import Adapter

MOST_ROUTINES = 512
_PLAIN = (type(None), bool, int, float, str, np.generic)

# `forward_routine` or `backward_routine`, and its arguments after the request.
Context = tuple[Callable[..., Routine], Op, Any, Any, bool]


class _Entry(NamedTuple):
    routine: Routine
    idle: list[Frame]
    stride_units: list[int] | None = None  # for a growing cache


_entries: OrderedDict[tuple[Any, ...], _Entry] = OrderedDict()


def _remember(key: tuple[Any, ...], entry: _Entry) -> _Entry:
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
                admit = (
                    backend_name
                    if arg.name == "backend"
                    else functools.partial(admit_attribute, arg)
                )
                values[position] = admit(values[position])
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
    op, key = context[1], [*values, context, adapter, get_num_threads()]
    # True, 1, 1.0 and 1 + 0j are equal, though an argument may take only some of them.
    for position in op.numeric:
        key.append(kind := type(value := values[position]))
        if kind is tuple:
            key += map(type, value)
    words = adapter.describe_data(op, values, positions.data, key)
    for position in positions.indices:
        if values[position] is not None:
            words.append(adapter.describe_indices(op, values, position, key))
    return key, words


def _build(
    adapter: "Adapter",
    values: list[Any],
    positions: Positions,
    context: Context,
    key: list[Any],
    growth: Growth | None,
) -> _Entry:
    request, (_, op, order, *_) = adapter.request(context[1], values, positions, key), context
    if growth is not None:
        if make_plan(op, request.values[: len(op.args)], order, False).backend != "math":
            units = [adapter.stride_unit(request.values[p]) for p, _ in growth.tensors]
            slots = request.given_slots + len(growth.words)
            request = request._replace(growth=growth, given_slots=slots)
            return _remember(growth.key, _Entry(built(request, context), [], units))
        if (entry := _entries.get(tuple(key))) is not None:
            return entry
    return _remember(tuple(key), _Entry(built(request, context), []))


def run(
    adapter: "Adapter", values: list[Any], positions: Positions, context: Context
) -> tuple[Any, list[Tensor]]:
    """Gives the routine's `about` and its results."""
    op, growth = context[1], None
    for position in positions.written:
        adapter.mark_written(op, position, values[position])
    key, words = describe(adapter, values, positions, context)
    if (lead := key[op.lead]) is not None:
        if lead[3]:
            key.append(switches.current())
        if op.grows and context[3] is False:  # forward, with nothing kept for backward
            growth = growth_of(op, key)
    try:
        entry = _entries.get(tuple(key) if growth is None else growth.key)
    except TypeError:  # an attribute has no hash
        entry = None
    if entry is None:
        if _settle_attributes(op, values):
            return run(adapter, values, positions, context)
        entry = _build(adapter, values, positions, context, key, growth)

    routine, idle, units = entry
    program = routine.program
    if units is not None:
        words += growth.in_bytes(units)  # type: ignore[union-attr]
    for source, target, distances in program.apart:
        if words[source] - words[target] in distances:
            position = routine.inputs[source]
            values[position] = adapter.copy(values[position])
            return run(adapter, values, positions, context)
    try:
        frame = idle.pop()
    except IndexError:  # the first call, or each frame is in use
        frame = adapter.within(program.device, False, Frame, routine, adapter)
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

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
from framework.runtime.building import Request, forward_routine
from framework.runtime.frame import Frame, Routine
from framework.runtime.growth import Growth, growth_of
from framework.runtime.planning import make_plan
from framework.runtime.selection import backend_name

if TYPE_CHECKING:
    from framework.runtime.adapter import Adapter

MOST_ROUTINES = 512
_PLAIN = (type(None), bool, int, float, str, np.generic)


class _Entry(NamedTuple):
    routine: Routine
    idle: list[Frame]
    stride_units: tuple[int, ...] = ()  # see `Growth.words`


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


def built(build: Callable[..., Routine], request: Request, context: tuple[Any, ...]) -> Routine:
    try:
        return build(request, *context)
    except BadInputError as error:
        raise named(context[0], error) from None


def _build(
    adapter: "Adapter",
    build: Callable[..., Routine],
    values: list[Any],
    positions: Positions,
    context: tuple[Any, ...],
    key: list[Any],
    words: list[int],
    growth: Growth | None,
) -> _Entry:
    request = adapter.request(context[0], values, positions, key)
    if growth is not None:
        op, order, *_ = context
        if make_plan(op, request.values[: len(op.args)], order, False).backend != "math":
            units = tuple(adapter.stride_unit(request.values[p]) for p, _, _ in growth.tensors)
            words += growth.words(units)
            request = request._replace(growth=growth, given_slots=len(words))
            return _remember(growth.key, _Entry(built(build, request, context), [], units))
    return _remember(tuple(key), _Entry(built(build, request, context), []))


def run(
    adapter: "Adapter",
    build: Callable[..., Routine],
    values: list[Any],
    positions: Positions,
    context: tuple[Any, ...],
) -> tuple[Any, list[Tensor]]:
    """Gives the `about` and the results of `build(request, *context)`, which starts with the op.

    Tensors in `values` that kernels cannot read as they are, such as lists, are replaced there.
    """
    # True, 1 and 1.0 are equal, though an argument may take only some of them.
    key = [*values, *context, *map(type, values), adapter, get_num_threads()]
    if tuple in key[-2 - len(values) :]:
        key += [type(x) for value in values if type(value) is tuple for x in value]
    words, op = adapter.describe(context[0], values, positions, key), context[0]
    if (lead := key[op.lead]) is not None and lead[3]:
        key.append(switches.current())
    try:
        entry = _entries.get(tuple(key))
    except TypeError:  # an attribute has no hash
        entry = None
    if entry is None:
        if _settle_attributes(op, values):
            return run(adapter, build, values, positions, context)
        grows = op.grows and lead and build is forward_routine and not context[2]
        growth = growth_of(op, key) if grows else None
        if growth is not None and (entry := _entries.get(growth.key)) is not None:
            words += growth.words(entry.stride_units)
        else:
            entry = _build(adapter, build, values, positions, context, key, words, growth)

    routine, idle, _ = entry
    program = routine.program
    for source, target, distances in program.apart:
        if words[source] - words[target] in distances:
            position = routine.inputs[source]
            values[position] = adapter.copy(values[position])
            return run(adapter, build, values, positions, context)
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

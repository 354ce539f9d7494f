"""Skips the host code of a call that has been made before.

A call's key is its attributes, the layout of each tensor, and the values of its host index arrays.
The second time that a key is seen, the call is traced on phantoms. From then on it only allocates,
writes its tensors' addresses into the recorded launches, and runs them. A call whose host code
needs its tensors' data fails to trace, and stays on the direct path.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.base.addresses import data_pointer
from framework.base.devices import CPU, Device, device_of, is_native
from framework.base.dtypes import INT64, Tensor
from framework.base.registry import Positions
from framework.base.view import ALIGNMENT, Phantom
from framework.kernels import tracing
from framework.kernels.cpu.host import workspace
from framework.kernels.tracing import Allocation, Trace
from framework.runtime import random
from framework.runtime.bounded import remember
from framework.runtime.script import Allocator, Script

MOST_INDICES = 1024  # in a host array that is part of a key
_MOST_SCRIPTS, _MOST_SEEN = 256, 8192
_PLAIN = (type(None), bool, int, float, str, np.generic)
# What a phantom or a bad call may cause. Anything else, such as a handler's timeout, is passed on.
_UNTRACEABLE = (AttributeError, LookupError, MemoryError, RuntimeError, TypeError, ValueError)

# From a call's values and then its context, gives anything constant, and the tensors that it made.
# Different host code never has the same context.
HostCode = Callable[..., tuple[Any, list[Tensor]]]


class Arrays:
    """What a replay needs to know of NumPy and CuPy arrays. A tensor library overrides it."""

    def sign(self, key: list[Any], positions: Sequence[int]) -> list[int] | None:
        """Replace the tensors in `key` by their layouts, and give their addresses."""
        addresses = []
        for position in positions:
            array = key[position]
            if type(array) is np.ndarray:
                key[position] = (array.shape, array.strides, array.dtype)
                addresses.append(data_pointer(id(array) >> 3))
            elif array is not None:
                if type(array) is not getattr(sys.modules.get("cupy"), "ndarray", None):
                    return None
                addresses.append(address := array.data.ptr)
                place = type(array), array.device.id, address % ALIGNMENT
                key[position] = (array.shape, array.strides, array.dtype, place)
        return addresses

    def host_indices(self, value: Any) -> tuple[Any, ...] | None:
        """The values of a small index argument that is on the host."""
        array = np.array(value) if type(value) in (int, list, tuple) else value
        if type(array) is not np.ndarray or array.size > MOST_INDICES:
            return None
        return type(value), array.dtype, array.shape, array.tobytes()

    def to_array(self, tensor: Tensor) -> Tensor:
        return tensor

    def allocator(self, device: Device, allocation: Allocation) -> Allocator:
        shape, dtype, zeroed = allocation
        make = device.xp.zeros if zeroed else device.xp.empty
        if device is CPU:
            return lambda: (array := make(shape, dtype), data_pointer(id(array) >> 3))
        return lambda: (array := make(shape, dtype), array.data.ptr)

    def next_seed(self, device: Device) -> tuple[Tensor, int]:
        seed_offset, address = self.allocator(device, Allocation((2,), INT64, False))()
        random.draw(device, seed_offset)
        return seed_offset, address

    def run(self, like: Tensor, function: Callable[[], Any]) -> Any:
        """Call `function` on the device, stream or threads that suit `like`."""
        with device_of(like).current():
            return function()


ARRAYS = Arrays()


_scripts: OrderedDict[tuple[Any, ...], Script | None] = OrderedDict()  # None if untraceable
_seen: set[int] = set()  # hashes, so that a key that never returns costs little and holds nothing


def is_plain(value: object) -> bool:
    """Whether `value` cannot change after it becomes part of a key."""
    return all(map(is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


def types_of(values: Sequence[Any]) -> list[type]:
    """For a key, in which True, 1 and 1.0 would be one, though an argument may take only some."""
    types = [*map(type, values)]
    if tuple in types:
        types += [type(x) for value in values if type(value) is tuple for x in value]
    return types


def _trace(
    kind: Arrays,
    code: HostCode,
    values: Sequence[Any],
    positions: Positions,
    context: Sequence[Any],
) -> Script | None:
    phantoms, inputs = list(values), [p for p in positions.data if values[p] is not None]
    for position in positions.indices:
        if hasattr(value := values[position], "shape") and not is_native(value):
            value = kind.to_array(value)
        if position not in inputs and is_native(value):
            phantoms[position] = value.copy()
    for slot, position in enumerate(inputs):
        phantoms[position] = Phantom.of(kind.to_array(values[position]), slot)
    like = phantoms[inputs[0]]
    trace = Trace(like.memory, len(inputs))
    constant, outputs = tracing.under(trace, code, phantoms, *context)
    device, returned = device_of(like), {x.memory.slot for x in outputs if x is not None}
    allocators = {
        slot: kind.allocator(device, trace.allocations[slot])
        for slot in returned & trace.allocations.keys()
    }
    # A script holds all its temporaries at once, where the host code may reuse their memory.
    held = sum(x.nbytes for slot, x in trace.allocations.items() if slot not in allocators)
    if device is CPU and held > workspace.MOST_KEPT:
        return None
    if trace.seed_slot is not None:
        allocators[trace.seed_slot] = functools.partial(kind.next_seed, device)
    return Script(trace, device, inputs, constant, outputs, allocators, kind.allocator)


def _is_repeated(key: tuple[Any, ...]) -> bool:
    if (mark := hash(key)) in _seen:
        _seen.discard(mark)
        return True
    if len(_seen) >= _MOST_SEEN:
        _seen.clear()
    _seen.add(mark)
    return False


def _learn(
    key: tuple[Any, ...],
    kind: Arrays,
    code: HostCode,
    values: Sequence[Any],
    positions: Positions,
    context: Sequence[Any],
) -> Script | None:
    tensors = {*positions.data, *positions.indices}
    if not all(is_plain(value) for p, value in enumerate(values) if p not in tensors):
        return None
    try:
        script = kind.run(
            values[positions.data[0]], lambda: _trace(kind, code, values, positions, context)
        )
    except _UNTRACEABLE:  # if the call is bad, the direct path says why
        script = None
    remember(_scripts, key, script, _MOST_SCRIPTS)
    return script


def attempt(
    kind: Arrays, code: HostCode, values: list[Any], positions: Positions, context: tuple[Any, ...]
) -> tuple[Any, list[Tensor]] | None:
    """What `code(values, *context)` would give, as tensors of `kind`. None if it must be run."""
    signed, (data, indices, written) = values.copy(), positions
    try:
        for position in indices:
            if (value := values[position]) is not None:
                signed[position] = kind.host_indices(value)
                if signed[position] is None:
                    signed[position], data = value, (*data, position)
        for position in written:
            if type(value := values[position]) is np.ndarray and not value.flags.writeable:
                return None
        if (addresses := kind.sign(signed, data)) is None:
            return None
        signed += context
        signed += types_of(values)
        script: Any = _scripts.get(key := tuple(signed), False)
    except (RuntimeError, TypeError, ValueError):  # a tensor with no layout, or a list attribute
        return None
    if script is False and _is_repeated(key):
        script = _learn(key, kind, code, values, Positions(data, indices, written), context)
    if not script:
        return None
    for first, second, distances in script.apart:
        if addresses[first] - addresses[second] in distances:
            return None
    try:
        for read, value in script.settings:
            if read() != value:
                _scripts.pop(key, None)
                return None
        if not script.lock.acquire(False):
            return None
        if script.on_host:
            played = script.play(values, addresses)
        else:
            played = kind.run(values[data[0]], functools.partial(script.play, values, addresses))
        script.lock.release()
    except BaseException as error:
        _scripts.pop(key, None)  # after Ctrl-C, there is no telling who holds its lock
        if isinstance(error, MemoryError):  # which the direct path explains
            return None
        raise
    return played

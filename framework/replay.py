"""Skips the host code of a call that has been made before.

A call's key is its attributes, the layout of each tensor, and the values of its host index arrays.
The second time that a key is seen, the call is traced on phantoms. From then on it only allocates,
writes its tensors' addresses into the recorded launches, and runs them. A call whose host code
needs its tensors' data fails to trace, and stays on the direct path.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from framework import random
from framework.devices import CPU, Device, device_of, is_native
from framework.dtypes import INT64, Tensor
from framework.kernels import tracing
from framework.kernels.cpu.records import DATA_POINTERS, round_up
from framework.kernels.phantom import ALIGNMENT, Phantom
from framework.kernels.tracing import Allocation, Trace
from framework.registry import Positions, resolve

MOST_INDICES = 1024  # in a host array that is part of a key
_MOST_SCRIPTS, _MOST_SEEN = 1024, 8192
_TEMPORARY_ALIGNMENT = 256
_PLAIN = (type(None), bool, int, float, str, np.generic)
_TEMPORARIES = {
    "cpu": "framework.kernels.cpu.workspace:temporary",
    "cuda": "framework.kernels.cuda.arguments:temporary",
}

Allocator = Callable[[], tuple[Tensor, int]]  # gives a new tensor and its address
# From a call's values and then its context, gives anything constant, and the tensors that it made.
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
                addresses.append(DATA_POINTERS[id(array) >> 3])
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
            return lambda: (array := make(shape, dtype), DATA_POINTERS[id(array) >> 3])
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


class Script:
    """A finished trace. Its launches' words are its own, so one thread plays it at a time."""

    def __init__(
        self,
        kind: Arrays,
        device: Device,
        trace: Trace,
        inputs: Sequence[int],
        result: tuple[Any, list[Tensor]],
    ) -> None:
        self.lock, self.on_host = threading.Lock(), device is CPU
        self.settings, self._kept = tuple(trace.settings.items()), trace.kept
        self._constant, outputs = result
        self._blank: list[Tensor] = [None] * len(outputs)
        self._launches = trace.launches

        # A traced slot's place: which address in `play`'s list, and how far past it.
        places = {slot: (slot, 0) for slot in range(len(inputs))}
        left = dict(trace.allocations)
        makers: list[tuple[int | None, Allocator]] = []
        self._written: list[tuple[int, int]] = []
        for index, output in enumerate(outputs):
            if output is None:
                continue
            if (slot := output.memory.slot) < len(inputs):
                self._written.append((index, inputs[slot]))
                continue
            places[slot], make = (
                (len(inputs) + len(makers), 0),
                kind.allocator(device, left.pop(slot)),
            )
            is_seed = slot == trace.seed_slot
            makers.append((index, functools.partial(kind.next_seed, device) if is_seed else make))
        for zeroed in (False, True):
            size, slots = 0, [slot for slot in left if left[slot].zeroed == zeroed]
            for slot in slots:
                places[slot] = len(inputs) + len(makers), size
                size += round_up(left[slot].nbytes, _TEMPORARY_ALIGNMENT)
            if slots:
                temporary = resolve(_TEMPORARIES[device.kind])
                makers.append((None, functools.partial(temporary, device, size, zeroed)))
        self._makers = makers

        self._pointers, self._expansions = [], []
        for cells, at, address in trace.addresses:
            number, start = places[address.memory.slot]
            if address.expand is None:
                self._pointers.append((cells, at, number, start + address.offset))
            else:
                self._expansions.append((cells, at, number, start + address.offset, address.expand))

    def play(self, values: Sequence[Any], addresses: list[int]) -> tuple[Any, list[Tensor]]:
        outputs, temporaries = self._blank.copy(), []
        for index, make in self._makers:
            tensor, address = make()
            addresses.append(address)
            if index is None:
                temporaries.append(tensor)
            else:
                outputs[index] = tensor
        for index, position in self._written:
            outputs[index] = values[position]
        for cells, at, number, offset in self._pointers:
            cells[at] = addresses[number] + offset
        for cells, at, number, offset, expand in self._expansions:
            words = expand(addresses[number] + offset)
            cells[at : at + len(words)] = words
        for launch in self._launches:
            launch()
        return self._constant, outputs


_scripts: dict[tuple[Any, ...], Script | None] = {}  # None for a call that cannot be traced
_seen: set[int] = set()  # hashes, so that a key that never returns costs little and holds nothing


def is_plain(value: object) -> bool:
    """Whether `value` cannot change after it becomes part of a key."""
    return all(map(is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


def _trace(
    kind: Arrays,
    code: HostCode,
    values: Sequence[Any],
    positions: Positions,
    context: Sequence[Any],
) -> Script:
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
    token = tracing.current.set(trace)
    try:
        return Script(kind, device_of(like), trace, inputs, code(phantoms, *context))
    finally:
        tracing.current.reset(token)


def _learn(
    key: tuple[Any, ...],
    kind: Arrays,
    code: HostCode,
    values: Sequence[Any],
    positions: Positions,
    context: Sequence[Any],
) -> Script | None:
    if (mark := hash(key)) not in _seen:
        if len(_seen) >= _MOST_SEEN:
            _seen.clear()
        _seen.add(mark)
        return None
    tensors = {*positions.data, *positions.indices}
    if not all(is_plain(value) for p, value in enumerate(values) if p not in tensors):
        return None
    try:
        script = kind.run(
            values[positions.data[0]], lambda: _trace(kind, code, values, positions, context)
        )
    except Exception:  # if the call is bad, the direct path says why
        script = None
    if len(_scripts) >= _MOST_SCRIPTS:
        _scripts.clear()
    _scripts[key] = script
    return script


def attempt(
    kind: Arrays, code: HostCode, values: Sequence[Any], positions: Positions, *context: Hashable
) -> tuple[Any, list[Tensor]] | None:
    """What `code(values, *context)` would give, as tensors of `kind`. None if it must be run."""
    signed, data = [*values, code, context], positions.data
    try:
        for position in positions.indices:
            if (value := values[position]) is not None:
                if (indices := kind.host_indices(value)) is None:
                    data += (position,)
                else:
                    signed[position] = indices
        for position in positions.written:
            if type(value := values[position]) is np.ndarray and not value.flags.writeable:
                return None
        if (addresses := kind.sign(signed, data)) is None:
            return None
        script: Any = _scripts.get(key := tuple(signed), False)
    except (RuntimeError, TypeError, ValueError):  # a tensor with no layout, or a list attribute
        return None
    if script is False:
        script = _learn(key, kind, code, values, positions._replace(data=data), context)
    if script is None or not script.lock.acquire(False):
        return None
    try:
        for read, value in script.settings:
            if read() != value:
                _scripts.pop(key, None)
                return None
        if script.on_host:
            return script.play(values, addresses)
        return kind.run(values[data[0]], lambda: script.play(values, addresses))
    except MemoryError:  # which the direct path explains
        return None
    finally:
        script.lock.release()

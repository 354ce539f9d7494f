"""A finished trace: what to allocate, where each address goes, and what to launch."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framework.base.devices import Device
from framework.base.dtypes import BYTE, Tensor
from framework.kernels.cpu.host import workspace
from framework.kernels.cpu.host.records import round_up
from framework.kernels.tracing import Allocation, Trace

_ALIGNMENT = 256  # of each temporary

Allocator = Callable[[], tuple[Tensor, int]]  # gives a new tensor and its address


class Script:
    """The launches' words are the script's own, so only the holder of `lock` may play it."""

    __slots__ = (
        "_blank",
        "_borrowed",
        "_constant",
        "_expansions",
        "_kept",
        "_launches",
        "_makers",
        "_pointers",
        "_written",
        "apart",
        "lock",
        "on_host",
        "settings",
    )

    def __init__(
        self,
        trace: Trace,
        device: Device,
        inputs: Sequence[int],
        constant: Any,
        outputs: Sequence[Tensor],
        allocators: Mapping[int, Allocator],
        allocator_of: Callable[[Device, Allocation], Allocator],
    ) -> None:
        """`inputs` are the first slots' positions. `allocators` are those of outputs, by slot."""
        self.lock, self.on_host = threading.Lock(), device.kind == "cpu"
        self.settings, self._constant = tuple(trace.settings.items()), constant
        self._launches, self._kept, self.apart = trace.launches, trace.kept, trace.apart
        slots = {index: x.memory.slot for index, x in enumerate(outputs) if x is not None}
        self._written = [(index, inputs[s]) for index, s in slots.items() if s < len(inputs)]
        self._makers = [(index, allocators[s]) for index, s in slots.items() if s >= len(inputs)]

        # Each slot's place: which of `play`'s addresses, and how far past it.
        whole = [*range(len(inputs)), *(slots[index] for index, _ in self._makers)]
        places = {slot: (number, 0) for number, slot in enumerate(whole)}
        # Temporaries share two blocks, which `play` holds after the outputs.
        self._blank: list[Tensor] = [None] * (len(outputs) + 2)
        self._borrowed = 0  # which of `play`'s addresses, if any, is the workspace's
        for zeroed in (False, True):
            size, placed = 0, len(places)
            for slot, allocation in trace.allocations.items():
                if slot not in allocators and allocation.zeroed == zeroed:
                    places[slot] = len(inputs) + len(self._makers), size
                    size += round_up(allocation.nbytes, _ALIGNMENT)
            if len(places) > placed:
                block: Allocator = functools.partial(workspace.temporary, size, zeroed)
                if not self.on_host:  # from the tensors' own library, which knows of its graphs
                    block = allocator_of(device, Allocation((size,), BYTE, zeroed))
                if self.on_host and not zeroed:
                    self._borrowed = len(inputs) + len(self._makers)
                self._makers.append((len(outputs) + zeroed, block))

        self._pointers, self._expansions = [], []
        for cells, at, address in trace.addresses:
            number, start = places[address.memory.slot]
            if address.expand is None:
                self._pointers.append((cells, at, number, start + address.offset))
            else:
                self._expansions.append((cells, at, number, start + address.offset, address.expand))

    def play(self, values: Sequence[Any], addresses: list[int]) -> tuple[Any, list[Tensor]]:
        """`addresses` are those of the inputs. Gives the constant and the outputs."""
        made = self._blank.copy()
        for index, make in self._makers:
            made[index], address = make()
            addresses.append(address)
        for cells, at, number, offset in self._pointers:
            cells[at] = addresses[number] + offset
        if self._expansions or self._written:
            for cells, at, number, offset, expand in self._expansions:
                words = expand(addresses[number] + offset)
                cells[at : at + len(words)] = words
            for index, position in self._written:
                made[index] = values[position]
        for launch in self._launches:
            launch()
        if self._borrowed:
            workspace.temporaries.give_back((made[-2], addresses[self._borrowed]))
        del made[-2:]
        return self._constant, made

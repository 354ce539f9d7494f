"""Stands in for CuPy's device memory: allocators, and a pool that hands freed blocks out again."""

import contextlib
import threading
import weakref
from collections import deque

import numpy as np

from framework.base.numbers import round_up
from tests.emulator import compiler, streams
from tests.emulator.streams import EmulatorError

# A NaN in all four float dtypes, and one that no arithmetic makes from scratch.
POISON = np.array([0xF5, 0xFF], np.uint8)
LARGEST_FILLED = 1 << 28  # a larger block is new and holds zeros, which cost nothing until touched
_UNIT, _LARGEST_REUSED, _MOST_FREE = 512, 1 << 20, 256

machine_lock = threading.RLock()
_in_use = {}  # blocks by address
_visible_device = 0  # whose blocks kernels can reach


class Block:
    """What the driver allocates. Only the bytes that were asked for are in bounds."""

    def __init__(self, capacity, queue):
        spacious = np.zeros(capacity + _UNIT, np.uint8)
        self.bytes = spacious[-spacious.ctypes.data % _UNIT :][:capacity]
        self.address, self.size = self.bytes.ctypes.data, 0
        self.queue = queue

    def open(self, size):
        if size <= LARGEST_FILLED:
            self.bytes[: size + size % 2].view(np.uint16).fill(POISON.view(np.uint16)[0])
        with machine_lock:
            self.size, _in_use[self.address] = size, self
            if self.queue.device == _visible_device:
                compiler.machine().emulator_map(self.address, self.address + size)

    def close(self):
        with machine_lock:
            self.size = 0
            del _in_use[self.address]
            compiler.machine().emulator_unmap(self.address)


_blocks = {}  # by address, those that the host has been given and has not freed


def block_at(address):
    """The live block that holds `address`, or None."""
    if address in _blocks:
        return _blocks[address]
    return next((b for b in [*_blocks.values()] if 0 <= address - b.address < b.bytes.size), None)


def reach(address, size, device):
    """Device memory as bytes, for work that is running now."""
    for block in [*_in_use.values()]:
        start = address - block.address
        if 0 <= start <= block.size - size and block.queue.device == device:
            return block.bytes[start : start + size]
    raise EmulatorError(f"out of bounds: {size} bytes at {address:#x}")


def show_only(device):
    """Let kernels reach one device's memory. The caller holds `machine_lock`."""
    global _visible_device
    if device != _visible_device:
        _visible_device = device
        for block in [*_in_use.values()]:
            if block.queue.device == device:
                compiler.machine().emulator_map(block.address, block.address + block.size)
            else:
                compiler.machine().emulator_unmap(block.address)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id
        self._block = block_at(ptr)
        if size and (self._block is None or self._block.queue.device != device_id):
            raise EmulatorError(f"{ptr:#x} is not memory of device {device_id}")


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


class MemoryPool:
    """A freed block is safe for work already queued on its own stream, and for nothing else."""

    def __init__(self):
        self._free, self._used_bytes = deque(maxlen=_MOST_FREE), 0

    def malloc(self, size, queue=None):
        device, queue = streams.get_device(), queue or streams.current_queue()
        streams.contexts.add(device)
        if not size:
            return MemoryPointer(UnownedMemory(0, 0, None, device), 0)
        capacity = round_up(size, _UNIT)
        with machine_lock:
            fitting = [b for b in [*self._free] if b.queue is queue and b.bytes.size == capacity]
            block = fitting[-1] if fitting else Block(capacity, queue)
            if block in self._free:
                self._free.remove(block)
            _blocks[block.address] = block
            self._used_bytes += size
        queue.in_turn(lambda: block.open(size))
        mem = UnownedMemory(block.address, size, None, device)
        weakref.finalize(mem, self._take_back, block, size).atexit = False
        return MemoryPointer(mem, 0)

    def _take_back(self, block, size):
        block.queue.in_turn(block.close)
        with machine_lock:
            del _blocks[block.address]
            self._used_bytes -= size
            if size <= _LARGEST_REUSED:
                self._free.append(block)

    def used_bytes(self):
        return self._used_bytes


default_pool = MemoryPool()
_local = threading.local()


def get_allocator():
    return getattr(_local, "allocator", default_pool.malloc)


@contextlib.contextmanager
def using_allocator(allocator):
    before, _local.allocator = get_allocator(), allocator
    try:
        yield
    finally:
        _local.allocator = before

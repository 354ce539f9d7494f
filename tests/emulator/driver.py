"""Stands in for CuPy's devices, streams, graphs and raw kernels."""

import contextlib
import ctypes
import threading
import weakref
from pathlib import Path
from types import MappingProxyType

import numpy as np

from framework.kernels.cache import cached
from tests.emulator import compiler

_DEFAULT_SHARED_BYTES = 48 << 10
_machine_lock = threading.RLock()
_mapped = set()


class EmulatorError(AssertionError):
    """Something that would be a fault, a race or a stall on a GPU."""


class _ThreadState(threading.local):
    def __init__(self):
        self.streams = []
        self.forbids_sync = False


_state = _ThreadState()


@contextlib.contextmanager
def no_host_sync():
    """Fail on anything that would make the host wait for the GPU."""
    before, _state.forbids_sync = _state.forbids_sync, True
    try:
        yield
    finally:
        _state.forbids_sync = before


def host_sync(cause):
    if _state.forbids_sync or get_current_stream().is_capturing():
        raise EmulatorError(f"host sync: {cause}")


def map_memory(array):
    """Let kernels reach the allocation behind a NumPy array, for as long as it lives."""
    owner = base = array
    while (base := getattr(base, "base", None)) is not None:
        owner = base if isinstance(base, np.ndarray) else owner
    begin, end = np.lib.array_utils.byte_bounds(owner)
    with _machine_lock:
        if begin not in _mapped:
            _mapped.add(begin)
            compiler.machine().emulator_map(begin, end)
            weakref.finalize(owner, _unmap, begin)


def _unmap(begin):
    with _machine_lock:
        _mapped.discard(begin)
        compiler.machine().emulator_unmap(begin)


class Device(contextlib.AbstractContextManager):
    """An H100 with few multiprocessors, so that small problems both fill it and fail to."""

    compute_capability = "90"
    attributes = MappingProxyType(
        {"MultiProcessorCount": 4, "MaxSharedMemoryPerBlockOptin": 232448, "L2CacheSize": 1 << 18}
    )

    def __init__(self, device=None):
        self.id = device or 0

    def __exit__(self, *error):
        return None

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def synchronize(self):
        host_sync("Device.synchronize")


class Graph:
    """Replays kernel launches. Array operations are not recorded: they run once, at capture."""

    def __init__(self):
        self.launches = []

    def launch(self, stream=None):
        for launch in self.launches:
            launch()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)
        self.graph = None

    def __enter__(self):
        _state.streams.append(self)
        return self

    def __exit__(self, *error):
        _state.streams.pop()

    def is_capturing(self):
        return self.graph is not None

    def begin_capture(self):
        self.graph = Graph()

    def end_capture(self):
        graph, self.graph = self.graph, None
        return graph

    def synchronize(self):
        host_sync("Stream.synchronize")


Stream.null = Stream(null=True)


def get_current_stream():
    return _state.streams[-1] if _state.streams else Stream.null


class _Entry(ctypes.Structure):
    _fields_ = (
        ("addresses", ctypes.c_void_p * 3),
        ("argument_count", ctypes.c_int),
        ("argument_sizes", ctypes.c_int * 32),
    )


def _argument_bytes(value):
    if isinstance(value, np.ndarray) and value.size != 1:
        raise TypeError("a NumPy array is passed by value, and must have one element")
    if isinstance(value, np.ndarray | np.generic | int | float):
        return np.asarray(value).tobytes()
    return np.uint64(0 if value is None else value.data.ptr).tobytes()


def _dim3(sizes):
    return (ctypes.c_uint * 3)(*(max(size, 1) for size in (*sizes, 1, 1)[:3]))


class _Function:
    def __init__(self, library, name):
        self.name = name
        self.entry = _Entry.in_dll(library, f"{name}_entry")
        self.max_dynamic_shared_size_bytes = _DEFAULT_SHARED_BYTES

    def __call__(self, grid, block, args, *, shared_mem=0):
        values = [_argument_bytes(value) for value in args]
        sizes = self.entry.argument_sizes[: self.entry.argument_count]
        if (given := [len(value) for value in values]) != sizes:
            raise EmulatorError(f"{self.name} takes arguments of {sizes} bytes, not {given}")
        most_shared = Device.attributes["MaxSharedMemoryPerBlockOptin"]
        if shared_mem > min(self.max_dynamic_shared_size_bytes, most_shared):
            raise EmulatorError(f"{self.name} may not have {shared_mem} bytes of shared memory")
        if np.prod(block) > 1024 or grid[0] >= 2**31 or max(grid[1:], default=0) > 65535:
            raise EmulatorError(f"{self.name} cannot run a grid of {grid} with blocks of {block}")

        def launch():
            pointers = (ctypes.c_char_p * len(values))(*values)
            with _machine_lock:
                fault = compiler.machine().emulator_launch(
                    ctypes.byref(self.entry), _dim3(grid), _dim3(block), shared_mem, pointers
                )
            if fault:
                raise EmulatorError(f"{self.name}, {fault.decode()}")

        if (graph := get_current_stream().graph) is not None:
            graph.launches.append(launch)
        else:
            launch()


def _build(code):
    program = compiler.createProgram(code, "unit.cu", (), ())
    compiler.compileProgram(program, ())
    return compiler.getCUBIN(program)


class RawModule:
    def __init__(self, *, code=None, path=None, options=()):
        compiler.machine()
        if path is None:
            built = cached(repr((code, compiler.getVersion())), lambda: _build(code))
        else:
            built = Path(path).read_bytes()
        self.library = compiler.open_library(built)

    def get_function(self, name):
        return _Function(self.library, name)


def RawKernel(code, name, options=()):
    return RawModule(code=code, options=options).get_function(name)

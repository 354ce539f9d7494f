"""Stands in for CuPy's raw kernels."""

import ctypes
from pathlib import Path

import numpy as np

from framework.kernels.cache import cached
from tests.emulator import compiler, memory
from tests.emulator.streams import Device, EmulatorError, current_queue, get_device

_DEFAULT_SHARED_BYTES = 48 << 10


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
        self.name, self.device = name, get_device()
        self.entry = _Entry.in_dll(library, f"{name}_entry")
        self.max_dynamic_shared_size_bytes = _DEFAULT_SHARED_BYTES

    def __call__(self, grid, block, args, *, shared_mem=0):
        if get_device() != self.device:
            raise EmulatorError(f"{self.name} was loaded on another device than the current one")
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
            with memory.machine_lock:
                memory.show_only(self.device)
                fault = compiler.machine().emulator_launch(
                    ctypes.byref(self.entry), _dim3(grid), _dim3(block), shared_mem, pointers
                )
            if fault:
                raise EmulatorError(f"{self.name}, {fault.decode()}")

        current_queue().submit(launch)


def _build(code):
    program = compiler.createProgram(code, "unit.cu", (), ())
    compiler.compileProgram(program, ("-arch=sm_90",))
    return compiler.getCUBIN(program)


class RawModule:
    def __init__(self, *, code=None, path=None, options=()):
        compiler.machine()
        if path is None:
            built = cached(repr((code, compiler.getVersion())), lambda: _build(code))
        else:
            built = Path(path).read_bytes()
        self.library = compiler.load(built, int(Device().compute_capability))

    def get_function(self, name):
        return _Function(self.library, name)


def RawKernel(code, name, options=()):
    return RawModule(code=code, options=options).get_function(name)

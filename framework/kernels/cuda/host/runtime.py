"""The one way that a CUDA kernel is compiled, loaded and started.

A kernel is `extern "C"`, has a one-dimensional grid and block, and takes one `Struct`.
"""

import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framework.base.devices import Device
from framework.base.dtypes import (
    ACCUMULATOR,
    BFLOAT16,
    BOOL,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    Tensor,
)
from framework.kernels.cache import cached
from framework.kernels.cuda.host.structs import macros_for

# Division within 2 units in the last place has no slow path to spill registers around.
_OPTIONS = ("-std=c++17", "--prec-div=false", "--device-as-default-execution-space")
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_C_TYPES = {
    BOOL: "bool",
    FLOAT8: "Float8",
    FLOAT16: "Half",
    BFLOAT16: "BFloat16",
    FLOAT32: "float",
    FLOAT64: "double",
    **{np.dtype(f"i{2**n}"): f"signed {c}" for n, c in enumerate(("char", "short", "int"))},
    **{np.dtype(f"u{2**n}"): f"unsigned {c}" for n, c in enumerate(("char", "short", "int"))},
    np.dtype(np.int64): "i64",
    np.dtype(np.uint64): "u64",
}


class Unit(NamedTuple):
    """A source file of this folder, and what it is specialised on."""

    file: str
    constants: tuple[tuple[str, DType | bool | int], ...] = ()  # a dtype becomes a type alias
    generated: tuple[tuple[str, str], ...] = ()  # (name, text) of files that are not on disk

    @property
    def real(self) -> Any:
        """The dtype of `Real`, if it has one."""
        return dict(self.constants).get("Real")

    def sources(self) -> tuple[str, dict[str, str]]:
        """The text to compile, and every file that it includes."""
        definitions = [_definition(name, value) for name, value in self.constants]
        main = "\n".join(['#include "numbers.cuh"', *definitions, f'#include "{self.file}"', ""])
        generated = dict(self.generated)
        included: dict[str, str] = {}
        wanted = _INCLUDE.findall(main)
        while wanted:
            if (name := wanted.pop()) not in included:
                included[name] = generated[name] if name in generated else _read(name)
                wanted += _INCLUDE.findall(included[name])
        included["records.cuh"] = macros_for(included.values())
        return f'#include "records.cuh"\n{main}', included


def typed_unit(file: str, dtype: DType) -> Unit:
    """One that is specialised on its elements alone."""
    return Unit(file, (("Element", dtype), ("Real", ACCUMULATOR[dtype])))


@functools.cache
def _read(name: str) -> str:
    """A file is included by its name alone, whichever folder it is in."""
    (path,) = Path(__file__).parents[1].rglob(name)
    return path.read_text(encoding="utf-8")


def _definition(name: str, value: DType | bool | int) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {_C_TYPES[value]};"
    return f"[[maybe_unused]] constexpr {type(value).__name__} {name} = {str(value).lower()};"


def compile_unit(nvrtc: Any, unit: Unit, architecture: str, *options: str) -> tuple[bytes, str]:
    """A cubin or PTX, and the compiler's log. CuPy would choose the architecture itself."""
    main, included = unit.sources()
    texts = [text.encode() for text in included.values()]
    program = nvrtc.createProgram(main, "unit.cu", texts, [name.encode() for name in included])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", *_OPTIONS, *options])
        get_image = nvrtc.getCUBIN if architecture.startswith("sm_") else nvrtc.getPTX
        # CuPy drops the last byte as if it ended a string, but in a cubin it is the ELF file's.
        return get_image(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(f"{unit.file} does not compile for {architecture}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def architecture_for(nvrtc: Any, capability: int) -> str:
    """A GPU that NVRTC does not know gets PTX for an earlier one, which the driver compiles."""
    known = nvrtc.getSupportedArchs()
    if capability in known:
        return "sm_90a" if capability == 90 else f"sm_{capability}"
    if capability < min(known):
        raise RuntimeError(
            f"the GPU has compute capability {capability / 10}, "
            f"but the installed NVRTC compiles for {min(known) / 10} or later"
        )
    return f"compute_{max(each for each in known if each < capability)}"


def image(device: Device, unit: Unit) -> bytes:
    """What the driver loads. From the disk cache, if it is there."""
    nvrtc = device.xp.cuda.nvrtc
    architecture = architecture_for(nvrtc, device.capability)
    key = repr((unit.sources(), architecture, _OPTIONS, nvrtc.getVersion()))
    return cached(key, lambda: compile_unit(nvrtc, unit, architecture)[0])


class Kernel(NamedTuple):
    unit: Unit
    name: str
    threads: int
    shared_bytes: int = 0


@functools.cache
def load(device: Device, kernel: Kernel) -> Any:
    """CuPy's function, on a device that must be current."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, kernel.name)  # the driver tells a cubin from PTX by its content
        path.write_bytes(image(device, kernel.unit))
        function = device.xp.RawModule(path=str(path)).get_function(kernel.name)
        # Also makes sure that the file is read before it is deleted.
        function.max_dynamic_shared_size_bytes = kernel.shared_bytes
    return function


def starter(device: Device, kernel: Kernel, blocks: int, words: Tensor) -> Callable[[], None]:
    """Queues the kernel on the current stream, with what the int64 array `words` holds then."""
    # CuPy passes an array of one element by value. Named fields would cost each launch Python.
    argument = words.view(f"V{words.nbytes}")
    sizes = (blocks,), (kernel.threads,)
    return functools.partial(
        load(device, kernel), *sizes, (argument,), shared_mem=kernel.shared_bytes
    )


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    l2_bytes: int


@functools.cache
def limits(device: Device) -> Limits:
    attributes = device.xp.cuda.Device(device.ordinal).attributes
    names = ("MultiProcessorCount", "MaxSharedMemoryPerBlockOptin", "L2CacheSize")
    return Limits(*(attributes[name] for name in names))

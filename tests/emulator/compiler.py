"""Stands in for `cupy.cuda.nvrtc`. A "cubin" is the name of an architecture, and g++'s library."""

import ctypes
import functools
import hashlib
import platform
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from framework.kernels.cache import cached

_HERE = Path(__file__).parent
_COMMON = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-pipe")
_KERNEL_FLAGS = (
    *("-O1", "-fsanitize=thread,integer-divide-by-zero", "-fno-math-errno", "-ffp-contract=off"),
    *("--param=tsan-instrument-func-entry-exit=0", "-fvisibility-inlines-hidden"),
    *("-fno-asynchronous-unwind-tables", f"-I{_HERE}", "-include", "builtins.h"),
)
_KERNEL_NAME = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\s*\(")


class NVRTCError(Exception):
    pass


@dataclass
class _Program:
    source: str
    headers: dict
    log: str = ""
    architecture: str = ""
    library: bytes = b""


def _run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise NVRTCError(done.stderr)


@functools.cache
def getVersion():
    """Changes with the emulator, so that it shares no cache entry with NVRTC or an older self."""
    files = [Path(__file__), *_HERE.glob("*.h"), *_HERE.glob("*.c*")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files)))
    return "emulator", platform.machine(), digest.hexdigest()


def getSupportedArchs():
    return 75, 80, 86, 89, 90


def createProgram(source, name, headers, include_names):
    names = [name.decode() for name in include_names]
    return _Program(source, dict(zip(names, (text.decode() for text in headers), strict=True)))


def compileProgram(program, options):
    (program.architecture,) = (x.removeprefix("-arch=") for x in options if x.startswith("-arch="))
    if _capability(program.architecture) not in getSupportedArchs():
        program.log = "nvrtc: error: invalid value for --gpu-architecture (-arch)"
        raise NVRTCError(program.log)
    names = _KERNEL_NAME.findall("\n".join([program.source, *program.headers.values()]))
    entries = [
        f'extern "C" const emulator::Entry {name}_entry = emulator::entry_of<{name}>({name});'
        for name in names
    ]
    files = {
        **program.headers,
        **{name: (_HERE / name).read_text() for name in ("ptx.cuh", "hopper_ptx.cuh")},
        "unit.cpp": "\n".join([program.source, *entries]),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        try:
            _run(folder, "g++", *_COMMON, *_KERNEL_FLAGS, "-c", "unit.cpp")
            _run(folder, "ld", "-shared", "-Bsymbolic", "unit.o", "-o", "unit.so")
        except NVRTCError as error:
            program.log = str(error)
            raise
        program.library = Path(folder, "unit.so").read_bytes()


def _capability(architecture):
    return int(re.search(r"\d+", architecture).group())


def getCUBIN(program):
    is_real = program.architecture.startswith("sm_")
    return program.architecture.encode() + b"\n" + program.library if is_real else b""


def getPTX(program):
    return f"compute_{_capability(program.architecture)}\n".encode() + program.library


def load(image, capability):
    """A cubin runs on its own generation of GPUs, and PTX on any later one too."""
    architecture, _, library = image.partition(b"\n")
    built_for = _capability(architecture.decode())
    is_cubin = architecture.startswith(b"sm_")
    if built_for > capability or (is_cubin and built_for // 10 != capability // 10):
        raise RuntimeError("CUDA_ERROR_NO_BINARY_FOR_GPU: no kernel image is available")
    return open_library(library)


def getProgramLog(program):
    return program.log


def destroyProgram(program):
    program.headers.clear()


def _build_machine():
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-O3", "-shared", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition")
        link = ("-Wl,-Bsymbolic,--no-as-needed", "-lm", "-o", "machine.so")
        _run(folder, "g++", *_COMMON, *flags, _HERE / "machine.cpp", *link)
        return Path(folder, "machine.so").read_bytes()


def open_library(code, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@functools.cache
def machine():
    """The emulated GPU, loaded so that kernels' libraries find its functions."""
    library = open_library(cached(repr(getVersion()), _build_machine), ctypes.RTLD_GLOBAL)
    library.emulator_map.argtypes = [ctypes.c_size_t] * 2
    library.emulator_unmap.argtypes = [ctypes.c_size_t]
    library.emulator_launch.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_void_p]
    library.emulator_launch.restype = ctypes.c_char_p
    return library

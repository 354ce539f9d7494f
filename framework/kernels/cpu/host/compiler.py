"""Gives the address of a compiled kernel, from the disk cache if it is there.

The cache holds object code, so a warm start loads LLVM but never imports Numba.
"""

import atexit
import functools
import gc
import hashlib
import importlib
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

from framework.base.dtypes import FLOAT32, DType, is_bfloat16
from framework.base.hooks import Hook
from framework.base.shelter import sheltered
from framework.base.system import SYSTEM
from framework.kernels.cache import cached
from framework.kernels.cpu.host import loader
from framework.kernels.cpu.host.instruction_sets import InstructionSet, best_for

_CPU = "framework.kernels.cpu"
# What kernels read outside that package, and the files inside it that no kernel reads.
_SHARED_SOURCES = (
    *("kernels/dropout.py", "kernels/summaries.py", "base/addresses.py", "base/dtypes.py"),
    *("kernels/lowering/normal.py", "kernels/lowering/rotation.py", "kernels/lowering/step.py"),
)
_HOST_ONLY = ("launch.py", "job.py", "schedule.py", "loader.py")


class Processor(NamedTuple):
    name: str
    features: str
    triple: str  # the architecture, the system and the object format

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def instructions(self) -> InstructionSet:
        return best_for(self.features)

    @property
    def vector_bytes(self) -> int:
        return self.instructions.vector_bytes


class Build(NamedTuple):
    """What a kernel is specialised on. Kernels read it through `simd.build`."""

    dtype: DType = FLOAT32
    hook: Hook | None = None
    flags: tuple[str, ...] = ()
    storage: tuple[DType, DType] | None = None  # of keys and values that are scaled or narrow

    @property
    def is_paired(self) -> bool:
        """Whether products run on pairs of bfloat16."""
        # The narrow kernel does not round what it reads, but bfloat16 holds any 8-bit element.
        stored = self.storage if self.storage and "narrow" in self.flags else ()
        may_pair = processor().instructions.multiplies_pairs and "sparse" not in self.flags
        return may_pair and all(is_bfloat16(x) or x.itemsize == 1 for x in (self.dtype, *stored))


def _llvm() -> Any:
    return importlib.import_module("llvmlite.binding")


def _host() -> Processor:
    llvm = _llvm()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features().flatten()
    if triple.startswith(("aarch64", "arm64")):
        # LLVM lists no features on macOS, and infers SVE from a core's name even where it is off.
        pairs = "+bf16" if SYSTEM.has_arm_bfloat16() else ""
        features = ",".join(filter(None, (features, "+neon,-sve", pairs)))
    return Processor(llvm.get_host_cpu_name(), features, triple + SYSTEM.triple_suffix)


# Plainer processors to build for. Each is named for the one feature that the host must have.
_PLAINER = {
    "avx2": ("haswell", "+sse2,+avx,+avx2,+fma,+f16c"),
    "avx": ("sandybridge", "+sse2,+avx"),
    "sse2": ("x86-64", "+sse2"),
}


@functools.cache
def processor() -> Processor:
    """This machine's, or the plainer one that FRAMEWORK_CPU names."""
    host = sheltered(_host)
    choice = os.environ.get("FRAMEWORK_CPU", "native")
    if choice in _PLAINER and host.has(choice):
        return Processor(*_PLAINER[choice], host.triple)
    if choice != "native":
        raise ValueError(
            f"FRAMEWORK_CPU must be native, or avx2, avx or sse2 if the CPU has it; got {choice!r}"
        )
    return host


def target_machine() -> Any:
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features, triple = processor()
    if processor().instructions.adds_int16_products:
        features += ",+fast-dpwssd"  # or on Intel's cores LLVM splits most such instructions in two
    target = llvm.Target.from_triple(triple)
    # Not the small code model: in a crowded address space, code and constants land far apart.
    return target.create_target_machine(name, features, opt=3, codemodel="large", jit=True)


@functools.cache
def _sources_digest() -> str:
    cpu = Path(__file__).parents[1]
    files = sorted(file for file in cpu.rglob("*.py") if not file.name.endswith(_HOST_ONLY))
    files += (cpu.parents[1] / name for name in _SHARED_SOURCES)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _compile(path: str, job: type | None, build: Build) -> bytes:
    was_collecting = gc.isenabled()
    gc.disable()  # collections would take a fifth of the time, and free little
    try:
        return importlib.import_module(f"{_CPU}.simd.linker").object_code(path, job, build)
    finally:
        if was_collecting:
            gc.enable()


def _cached(path: str, job: type | None, build: Build) -> bytes:
    key = repr((path, build, processor(), _llvm().llvm_version_info))
    return cached(key + _sources_digest(), lambda: _compile(f"{_CPU}.{path}", job, build))


def compile_and_load(path: str, job: type | None, build: Build) -> int:
    """`kernel` for a function outside this package, whose changes the cache would not see."""
    return loader.load(_compile(path, job, build), target_machine())


_entries: dict[tuple[str, Build], int] = {}
_lock = threading.RLock()
# A child forked in mid-compile would inherit LLVM's and Numba's locks held by no one.
SYSTEM.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@atexit.register
def _finish_compiling() -> None:
    """After Ctrl-C a compile goes on, and LLVM must not be torn down under it."""
    with _lock:
        pass


def _entry(path: str, job: type | None, build: Build) -> int:
    with _lock:
        if (path, build) not in _entries:
            _entries[path, build] = loader.load(_cached(path, job, build), target_machine())
        return _entries[path, build]


def kernel(path: str, job: type | None, build: Build) -> int:
    """The C function `void (void *)` for `module:function`, a `@native` function under `cpu/`.

    With a job class, the function is `task(job, index, scratch)`, and `pool.launch` runs it once
    for each index. With None, it is called once, on the pointer as `Ints`.
    """
    return _entries.get((path, build)) or sheltered(_entry, path, job, build)

"""Kernels build for other systems, call only the C library, and fail cleanly where they cannot."""

import ctypes
import sys

import llvmlite.binding as llvm
import pytest

from framework.base import addresses, system
from framework.base.dtypes import BFLOAT16, FLOAT16
from framework.kernels.cache import cached
from framework.kernels.cpu.attention.records import Job
from framework.kernels.cpu.host import compiler, loader
from framework.kernels.cpu.host.compiler import Build, Processor
from tests.platforms import cross

ELF_ARM, ELF_X86 = (b"\x7fELF", 18, b"\xb7\0"), (b"\x7fELF", 18, b"\x3e\0")
MACH_O_ARM = b"\xcf\xfa\xed\xfe", 4, b"\x0c\0\0\x01"
WINDOWS = "x86_64-pc-windows-msvc" + system.Windows.triple_suffix
C_LIBRARY = {"floorf", "memcpy", "memmove", "memset"}


@pytest.mark.parametrize(
    ("processor", "dtype", "header", "supplied"),
    [
        (Processor("generic", "+neon,+bf16", cross.ARM_LINUX), BFLOAT16, ELF_ARM, set()),
        (cross.APPLE, FLOAT16, MACH_O_ARM, {"bzero"}),
        (Processor("x86-64", "+sse2", WINDOWS), FLOAT16, ELF_X86, {"__chkstk"}),
    ],
    ids=["arm-linux", "macos", "windows"],
)
def test_attention_and_the_pool_build(processor, dtype, header, supplied):
    kernels = ("attention.forward:task", Job, Build(dtype)), ("host.workers:serve", None, Build())
    with cross.Server(processor) as server:
        for path, job, build in kernels:
            code = server.compile(f"framework.kernels.cpu.{path}", job, build)
            magic, at, machine = header
            assert code.startswith(magic) and code.startswith(machine, at)
            assert loader.imports(code) <= C_LIBRARY | supplied


def calling(name, machine):
    text = f"""
declare i32 @{name}()
define i32 @kernel() nounwind {{
  %result = call i32 @{name}()
  ret i32 %result
}}"""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_object(module)


@pytest.mark.parametrize("triple", [cross.ARM_LINUX, cross.APPLE.triple, WINDOWS])
def test_the_imports_of_each_format_are_found(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(codemodel="large", jit=True)
    assert loader.imports(calling("__helper", machine)) == {"__helper"}


def test_a_symbol_that_the_process_lacks_is_an_error():
    entry = loader.load(calling("Py_IsInitialized", machine := compiler.target_machine()), machine)
    assert ctypes.CFUNCTYPE(ctypes.c_int)(entry)() == 1
    with pytest.raises(RuntimeError, match="calls no_such_helper, which no library"):
        loader.load(calling("no_such_helper", machine := compiler.target_machine()), machine)


def test_an_unknown_layout_of_arrays_is_refused(monkeypatch):
    monkeypatch.setattr(addresses, "data_pointer", lambda word: word)
    with pytest.raises(ImportError, match="cannot find an array's data"):
        addresses._check_data_pointer()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_the_cache_works_with_only_what_macos_has(tmp_path, monkeypatch):
    pytest.importorskip("platformdirs")
    monkeypatch.setattr("framework.kernels.cache.SYSTEM", system.Posix())
    monkeypatch.delenv("FRAMEWORK_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached("key", lambda: b"old") == cached("key", lambda: b"new") == b"old"
    assert len([*(tmp_path / "framework").iterdir()]) == 1

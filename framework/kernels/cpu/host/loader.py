"""Puts a kernel's object code into this process."""

import importlib
import struct
from collections.abc import Iterator
from typing import Any

ENTRY = "kernel"
_ELF, _MACH_O = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"  # both 64-bit and little-endian
_SYMBOL_TABLE = 2  # as a type of ELF section, and as a Mach-O command
_UNDEFINED_EXTERNAL = 1  # as a type of Mach-O symbol


def _text(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _rows(form: str, code: bytes, start: int, count: int) -> list[tuple[int, ...]]:
    return [*struct.iter_unpack(form, code[start : start + count * struct.calcsize(form)])]


def _elf_imports(code: bytes) -> Iterator[str]:
    first_section, count = struct.unpack_from("<40xQ12xH", code)
    sections = _rows("<4xI16xQQI12xQ", code, first_section, count)
    for kind, start, size, names_section, symbol_size in sections:
        if kind == _SYMBOL_TABLE:
            names = sections[names_section][1]
            for name, section in _rows("<I2xH16x", code, start, size // symbol_size):
                if name and not section:
                    yield _text(code, names + name)


def _mach_o_imports(code: bytes) -> Iterator[str]:
    (commands,), command = struct.unpack_from("<16xI", code), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, command)
        if kind == _SYMBOL_TABLE:
            start, count, names = struct.unpack_from("<8xIII", code, command)
            for name, symbol_kind in _rows("<IB11x", code, start, count):
                if symbol_kind == _UNDEFINED_EXTERNAL:
                    yield _text(code, names + name).removeprefix("_")
        command += size


def imports(code: bytes) -> set[str]:
    """The C names that object code uses, and does not define."""
    if code.startswith(_ELF):
        return set(_elf_imports(code))
    if code.startswith(_MACH_O):
        return set(_mach_o_imports(code))
    raise RuntimeError("the CPU kernels need a 64-bit little-endian system, with ELF or Mach-O")


def load(code: bytes, target_machine: Any) -> int:
    """The address of the code's entry."""
    llvm = importlib.import_module("llvmlite.binding")
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine)
    # LLVM would leave a call to address 0, and say nothing.
    if missing := sorted(name for name in imports(code) if not llvm.address_of_symbol(name)):
        raise RuntimeError(
            f"a CPU kernel calls {', '.join(missing)}, which no library in this process supplies"
        )
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry = engine.get_function_address(ENTRY)
    engine.detach()  # never freed: a worker may still be in this code while the process exits
    return entry

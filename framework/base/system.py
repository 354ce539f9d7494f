"""All that differs between operating systems. `SYSTEM` is the one that is running."""

import ctypes
import importlib
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# What goes before a file's name, and the `dir_fd` that goes with it.
Folder = tuple[Path, int | None]


class System:
    """What every system offers, or can do without."""

    cuda_driver = "libcuda.so.1"
    triple_suffix = ""  # makes LLVM's name for this process into that of code which it can load
    current_core: Callable[[], int] | None = None  # only where threads can be bound to cores

    def cache_folder(self, name: str) -> Path:
        return importlib.import_module("platformdirs").user_cache_path(name, appauthor=False)

    def cores(self) -> set[int]:
        """Those that this thread may run on."""
        return set(range(os.cpu_count() or 1))

    def loaded_files(self) -> set[str]:
        return set()

    def was_forked(self) -> bool:
        """Whether this process is a fork, even one from before this module was imported."""
        return False

    def has_arm_bfloat16(self) -> bool:
        """Whether an Arm processor has BFDOT, which LLVM does not report."""
        return False


class Posix(System):
    """macOS, and whatever has no class of its own."""

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    def yield_function(self) -> int:
        """The address of a C function that offers the core to another thread."""
        return address_of(ctypes.CDLL(None).sched_yield)

    @contextmanager
    def opened(self, path: Path) -> Iterator[Folder]:
        """By descriptor, so that the folder that is checked is the one that is used."""
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield Path(), descriptor
        finally:
            os.close(descriptor)

    def is_private(self, status: os.stat_result) -> bool:
        """Whether only this user and root can write a file or folder."""
        is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid in (os.geteuid(), 0) and not is_shared


class Linux(Posix):
    _FORKED_WITHOUT_EXEC = 0x40  # among a process's flags
    _AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14

    def __init__(self) -> None:
        self.current_core = ctypes.PyDLL(None).sched_getcpu

    def cache_folder(self, name: str) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), name)

    def cores(self) -> set[int]:
        return os.sched_getaffinity(0)

    def loaded_files(self) -> set[str]:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        return {line[line.index("/") :] for line in maps if "/" in line}

    def was_forked(self) -> bool:
        if not (status := Path("/proc/self/stat")).exists():
            return False
        flags = int(status.read_bytes().rpartition(b")")[2].split()[6])
        return bool(flags & self._FORKED_WITHOUT_EXEC)

    def has_arm_bfloat16(self) -> bool:
        return bool(
            ctypes.CDLL(None).getauxval(ctypes.c_ulong(self._AT_HWCAP2)) & self._HWCAP2_BF16
        )


class Windows(System):
    cuda_driver = "nvcuda.dll"
    triple_suffix = "-elf"  # LLVM's loader cannot place COFF's sections; the calls stay Windows's

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """There is no fork."""

    def yield_function(self) -> int:
        return address_of(ctypes.CDLL("kernel32").SwitchToThread)

    @contextmanager
    def opened(self, path: Path) -> Iterator[Folder]:
        yield path, None

    def is_private(self, status: os.stat_result) -> bool:
        """A status holds no access list. A user's own folders are private by default."""
        return True


def address_of(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


SYSTEM: Posix | Windows = (
    Windows() if sys.platform == "win32" else Linux() if sys.platform == "linux" else Posix()
)

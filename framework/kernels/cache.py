"""Compiled kernels on disk, in the user's cache folder, so that an install may be read-only."""

import contextlib
import functools
import hashlib
import os
import secrets
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO

from framework.base.system import SYSTEM, Folder

_DIGEST_SIZE = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("FRAMEWORK_CACHE_DIR"):
        return Path(chosen)
    return SYSTEM.cache_folder("framework")


def _open_folder(stack: contextlib.ExitStack) -> Folder | None:
    """None unless it is private, since what is loaded from the cache gets run."""
    path = directory()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        place, descriptor = folder = stack.enter_context(SYSTEM.opened(path))
        if SYSTEM.is_private(os.stat(place, dir_fd=descriptor)):
            return folder
    except OSError:
        return None
    warnings.warn(
        f"other users can write to {path}, so kernels are compiled afresh and not kept there; "
        "set FRAMEWORK_CACHE_DIR to a folder that only you can write to",
        RuntimeWarning,
        stacklevel=1,
    )
    return None


def _sealed(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code


def _open(folder: Folder, name: str, mode: str) -> IO[bytes]:
    place, descriptor = folder
    return open(
        place / name, mode, opener=functools.partial(os.open, mode=0o644, dir_fd=descriptor)
    )


def _read(folder: Folder, name: str) -> bytes | None:
    with contextlib.suppress(OSError), _open(folder, name, "rb") as file:
        stored, is_private = file.read(), SYSTEM.is_private(os.fstat(file.fileno()))
        if is_private and stored == _sealed(name, stored[_DIGEST_SIZE:]):
            return stored[_DIGEST_SIZE:]
    return None


def _write(folder: Folder, name: str, code: bytes) -> None:
    (place, descriptor), draft = folder, f"{name}.{secrets.token_hex(8)}"
    with contextlib.suppress(OSError):
        file = _open(folder, draft, "xb")
        try:
            with file:
                file.write(_sealed(name, code))
            os.replace(place / draft, place / name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
        except BaseException:
            os.unlink(place / draft, dir_fd=descriptor)
            raise


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, kept under `key`, which must name everything that it depends on.

    A damaged entry is built again. A folder that cannot be written, or that others can write, only
    costs the rebuild.
    """
    with contextlib.ExitStack() as stack:
        if (folder := _open_folder(stack)) is None:
            return build()
        name = hashlib.sha256(key.encode()).hexdigest()
        if (code := _read(folder, name)) is None:
            _write(folder, name, code := build())
        return code

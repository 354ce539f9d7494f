"""Compiled kernels on disk, in the user's cache folder, so that an install may be read-only."""

import contextlib
import hashlib
import os
import secrets
import stat
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("FRAMEWORK_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "framework")


def _is_trusted(descriptor: int) -> bool:
    """Whether only this user and root can write it. What is loaded from the cache gets run."""
    status = os.fstat(descriptor)
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _open_folder() -> int | None:
    """A descriptor, so that the folder that was checked is the one that is used."""
    path = directory()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    if _is_trusted(folder):
        return folder
    os.close(folder)
    warnings.warn(
        f"other users can write to {path}, so kernels are compiled afresh and not kept there; "
        "set FRAMEWORK_CACHE_DIR to a folder that only you can write to",
        RuntimeWarning,
        stacklevel=1,
    )
    return None


def _sealed(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code


def _read(folder: int, name: str) -> bytes | None:
    with (
        contextlib.suppress(OSError),
        open(os.open(name, os.O_RDONLY, dir_fd=folder), "rb") as file,
    ):
        stored = file.read()
        if _is_trusted(file.fileno()) and stored == _sealed(name, stored[_DIGEST_SIZE:]):
            return stored[_DIGEST_SIZE:]
    return None


def _write(folder: int, name: str, code: bytes) -> None:
    draft, flags = f"{name}.{secrets.token_hex(8)}", os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with contextlib.suppress(OSError):
        descriptor = os.open(draft, flags, 0o644, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_sealed(name, code))
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(draft, dir_fd=folder)
            raise


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, kept under `key`, which must name everything that it depends on.

    A damaged entry is built again. A folder that cannot be written, or that others can write, only
    costs the rebuild.
    """
    if (folder := _open_folder()) is None:
        return build()
    try:
        name = hashlib.sha256(key.encode()).hexdigest()
        if (code := _read(folder, name)) is None:
            _write(folder, name, code := build())
        return code
    finally:
        os.close(folder)

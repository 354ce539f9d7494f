"""Environment variables that turn a family of kernels on or off. Each call reads them afresh."""

import os

HOPPER = "FRAMEWORK_HOPPER"  # 0 keeps every call on the portable kernels
UNPROVEN = "FRAMEWORK_UNPROVEN_KERNELS"  # 1 allows kernels that have run only on the emulator


def is_on(name: str, default: bool) -> bool:
    choice = os.environ.get(name, "")
    if choice not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {choice!r}")
    return choice == "1" if choice else default


def current() -> tuple[str | None, ...]:
    """For a program's key."""
    return os.environ.get(HOPPER), os.environ.get(UNPROVEN)


def runs_unproven() -> bool:
    return is_on(UNPROVEN, default=False)

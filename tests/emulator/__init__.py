"""Runs the CUDA kernels on the host, through their real launch code. See docs/cuda.md."""

from framework.testing import Target
from framework.testing.targets import through_bytes
from tests.emulator import arrays
from tests.emulator.module import emulating
from tests.emulator.streams import EmulatorError, no_host_sync

EMULATOR = Target(
    "emulator", through_bytes(arrays.array), through_bytes(arrays.to_host), context=emulating
)

__all__ = ["EMULATOR", "EmulatorError", "no_host_sync"]

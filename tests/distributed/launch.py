"""Runs a module's checks on real processes that talk over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def loopback_environment():
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    return os.environ | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}


def launch(module, size, directory):
    """Each rank's output. A rank that has not ended in time is killed."""
    logs = [directory / f"rank{rank}.log" for rank in range(size)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", module, str(rank), str(size), str(directory / "store")]
            with log.open("w") as file:
                options = {"stdout": file, "stderr": file, "env": loopback_environment()}
                processes.append(subprocess.Popen(command, cwd=ROOT, **options))
        for process in processes:
            process.wait(timeout=500)
    finally:
        for process in processes:
            process.kill()
    return [log.read_text() for log in logs]

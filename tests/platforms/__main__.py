"""Runs `checks.py` on other machines, one at a time, from the folder that `install.sh` filled."""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from framework.kernels.cpu.host.compiler import processor
from tests.support import ROOT

# Which of the checks run, as pytest's -k has it.
BASICS = "test_host or test_training"
SHORT = f"{BASICS} or test_one_sample and in_float32"
EVERYTHING = "not test_one_sample"


class Machine(NamedTuple):
    python: list  # the command that starts it
    instruction_set: str
    environment: dict
    full: str
    short: str | None = None


def debian_libraries(folder):
    places = (folder / "tools" / top / "lib/x86_64-linux-gnu" for top in ("usr", ""))
    return {"LD_LIBRARY_PATH": os.pathsep.join(map(str, places))}


def wine(folder):
    return [folder / "tools/usr/lib/wine/wine64"], debian_libraries(folder) | {
        "LC_ALL": "C.UTF-8",
        "WINEDEBUG": "-all",
        # Microsoft's C library; no installers or debugger; and no WMI, where Wine 8 aborts Python.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe,wbemprox=",
        "WINEPREFIX": folder / "windows/wine",
    }


def machines(folder):
    native = processor().instructions.name
    host = {"HOST_PYTHON": shlex.join(["env", "-u", "PYTHONPATH", sys.executable])}
    on_arm = host | {"PYTHONPATH": folder / "arm/wheels"}
    wine64, on_wine = wine(folder)

    def arm(cpu):
        qemu = folder / "tools/usr/bin/qemu-aarch64-static"
        return [qemu, "-cpu", cpu, "-L", folder / "arm", folder / "arm/usr/bin/python3"]

    def x86(cpu):
        return [folder / "tools/usr/bin/qemu-x86_64-static", "-cpu", cpu, sys.executable]

    return {
        "arm": Machine(arm("neoverse-n1"), "NEON", on_arm, EVERYTHING, SHORT),
        "arm-bf16": Machine(
            arm("max,sve=off"),
            "NEON BF16",
            on_arm,
            full="expected_row or in_bfloat16 and not test_one_sample",
            short="expected_row or in_bfloat16 and not test_registry",
        ),
        "mach-o": Machine(
            arm("max,sve=off"),
            "NEON",
            on_arm | {"MACH_O": 1},
            full="test_host or in_float32 and not test_registry",
        ),
        "windows": Machine(
            [*wine64, folder / "windows/python.exe"], native, on_wine, EVERYTHING, SHORT
        ),
        "nehalem": Machine(x86("Nehalem"), "SSE2", host, SHORT, SHORT),
        "sandy-bridge": Machine(x86("SandyBridge"), "AVX", host, BASICS),
        "newest-python": Machine(
            [folder / "newest/bin/python"],
            native,
            {"PYTHONPATH": folder / "newest/wheels"},
            full=SHORT,
        ),
    }


def run(command, environment, place):
    """Through pipes, as Python under Wine cannot start on a terminal or a file."""
    inherited = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "PYTHONPATH")
    }
    env = inherited | {name: str(value) for name, value in environment.items()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=place, env=env | {"PWD": str(place)}, **pipes) as process:
        while text := process.stdout.read1():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    return process.returncode == 0


def passes(name, machine, selection, folder):
    checkout = folder / "our checkout, déplacé"
    checkout.unlink(missing_ok=True)
    checkout.symlink_to(ROOT)
    if name == "windows" and not machine.environment["WINEPREFIX"].exists():
        run([machine.python[0], "winecfg", "-v", "win10"], machine.environment, folder)
    environment = machine.environment | {
        "FRAMEWORK_CACHE_DIR": folder / f"kernels for {name}",
        "INSTRUCTION_SET": machine.instruction_set,
        "OPENBLAS_NUM_THREADS": 1,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1,
    }
    options = "-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short", "-k", selection
    command = [*machine.python, "-m", "pytest", "tests/platforms/checks.py", *options]
    return run(command, environment, checkout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("machines", nargs="*", help=", ".join(machines(Path())))
    parser.add_argument("--short", action="store_true", help="fewer checks, on fewer machines")
    parser.add_argument("-k", help="the checks to run instead, as in pytest")
    options = parser.parse_intermixed_args()
    known, failed = machines(folder := options.folder.resolve()), []
    if unknown := set(options.machines) - set(known):
        parser.error(f"no machine is called {', '.join(unknown)}")
    for name in options.machines or [n for n in known if known[n].short or not options.short]:
        machine, start = known[name], time.monotonic()
        selection = options.k or (options.short and machine.short) or machine.full
        print(f"== {name}: {selection}", flush=True)
        if not passes(name, machine, selection, folder):
            failed.append(name)
        print(f"== {name} took {time.monotonic() - start:.0f} s", flush=True)
    if not (options.machines or options.short or options.k):
        mca = folder / "tools/usr/lib/llvm-19/bin/llvm-mca"
        command = [sys.executable, "-m", "tests.platforms.inner_loops", mca]
        if not run(command, debian_libraries(folder), ROOT):
            failed.append("Arm's inner loops")
    return f"failed on {', '.join(failed)}" if failed else 0


sys.exit(main())

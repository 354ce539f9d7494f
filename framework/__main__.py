"""`python -m framework`: the devices, backends and ops of this installation."""

import importlib

import framework
from framework.base import registry
from framework.kernels import cache
from framework.kernels.cpu.host.compiler import processor
from framework.runtime.selection import BACKENDS


def _gpus() -> list[str]:
    try:
        runtime = importlib.import_module("cupy").cuda.runtime
        found = [runtime.getDeviceProperties(n) for n in range(runtime.getDeviceCount())]
    except ImportError:
        return ["cuda: none (CuPy is not installed)"]
    except RuntimeError as error:
        return [f"cuda: none ({error})"]
    return [
        f"cuda:{ordinal}: {gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}"
        for ordinal, gpu in enumerate(found)
    ]


def _row(op: registry.Op) -> tuple[str, ...]:
    def backends(device: str) -> str:
        offered = {
            b for kernel in op.choices() if device in kernel.devices for b in kernel.backends
        }
        return ", ".join(name for name in BACKENDS if name in offered) or "-"

    return op.name, backends("cpu"), backends("cuda"), "yes" if op.backward else "no"


def main() -> None:
    cpu = processor()
    print(f"framework {framework.__version__}\n\nDevices")
    threads = framework.get_num_threads()
    print(f"  cpu: {cpu.name}, {8 * cpu.vector_bytes}-bit vectors, {threads} threads")
    for line in _gpus():
        print(f"  {line}")
    print(f"\nBackends, in order: {', '.join(BACKENDS)}\nKernel cache: {cache.directory()}\n")
    rows = [("Op", "cpu", "cuda", "Gradients"), *map(_row, registry.built_in())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


if __name__ == "__main__":
    main()

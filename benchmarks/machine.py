"""What the hardware can do, and what the library costs to start."""

import functools
import importlib.metadata
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import framework
from benchmarks.timing import turn
from framework.base.dtypes import BFLOAT16, FLOAT32, FLOAT64
from framework.kernels.cpu.host import compiler, pool
from framework.kernels.cpu.host.records import JOB_OFFSET

_STEPS, _STREAM_BYTES = 200_000, 1 << 29
_FIRST_CALL = """
import time
start = time.perf_counter()
import numpy as np, framework
q = np.ones((1, 256, 4, 64), np.float32)
framework.scaled_dot_product_attention(q, q, q)
print(time.perf_counter() - start)
"""


class Probe(NamedTuple):
    data: int  # an address
    steps: int


def cpu_limits() -> dict[str, float]:
    """Peak FLOP/s for each dtype's products, and bytes read from memory each second."""
    from benchmarks.probes import CHAINS, PAGE

    threads, cpu = framework.get_num_threads(), compiler.processor()
    data, found = np.ones(_STREAM_BYTES // 4, np.float32), {}

    def seconds(name: str, dtype: np.dtype, steps: int, tasks: int) -> float:
        entry = compiler.compile_and_load(f"benchmarks.probes:{name}", Probe, compiler.Build(dtype))
        words = np.array([0] * (JOB_OFFSET // 8) + [*Probe(data.ctypes.data, steps)], np.int64)
        start = pool.starter(entry, words, tasks, threads, PAGE, is_long=False, team=None)
        return min(turn(start) for _ in range(7))

    for dtype in (FLOAT32, BFLOAT16, FLOAT64):
        factors = cpu.vector_bytes // (
            4 if dtype == BFLOAT16 and not cpu.instructions.multiplies_pairs else dtype.itemsize
        )
        tasks = 16 * threads
        found[dtype.name] = (
            2 * factors * CHAINS * _STEPS * tasks / seconds("multiply", dtype, _STEPS, tasks)
        )
    found["float16"] = found["float32"]
    found["memory"] = _STREAM_BYTES / seconds("stream", FLOAT32, 256, _STREAM_BYTES // (256 * PAGE))
    return found


def cuda_limits() -> dict[str, float]:
    source, target = torch.empty((2, 1 << 30), dtype=torch.uint8, device="cuda")
    return {
        "memory": 2 * source.numel() / turn(lambda: target.copy_(source), torch.cuda.synchronize)
    }


def start_up() -> tuple[float, float]:
    """Seconds for import and the first call: with an empty cache, and with a filled one."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"FRAMEWORK_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALL]
        cold, *warm = (float(subprocess.check_output(command, env=env)) for _ in range(4))
    return cold, statistics.median(warm)


def new_lengths() -> dict[str, float]:
    """Seconds for a small decode step whose length is new, and for the same step again."""
    query, cache = np.ones((1, 1, 9, 64), np.float32), np.ones((1, 1024, 3, 64), np.float32)
    steps: dict[str, Callable[[int], Any]] = {
        "`kv_lens`": lambda n: framework.attention(query, cache, cache, kv_lens=[n]),
        "key shape": lambda n: framework.attention(query, cache[:, :n], cache[:, :n]),
    }
    found = {}
    for name, step in steps.items():
        step(100)
        # Each length comes twice running. The time to build its program falls on the first.
        calls = (functools.partial(step, length) for length in range(256, 768))
        times = np.mean([timeit.repeat(call, repeat=2, number=1) for call in calls], axis=0)
        found[f"new {name}"], found[f"repeated {name}"] = times
    return found


def processor() -> str:
    cpu = compiler.processor()
    threads, bits = framework.get_num_threads(), 8 * cpu.vector_bytes
    return f"{threads} threads of a {cpu.name} CPU with {bits}-bit vectors"


def description(device: str) -> str:
    names = {"torch", "onnxruntime", "paddlepaddle", "transformers", "numpy", "numba"}
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(
        f"{n} {v}"
        for n, v in sorted(installed.items())
        if n in names or ("cupy" in n and device == "cuda")
    )
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}; {versions}"
    return f"{processor()}; {versions}"

"""The CPU kernels under threads, fork, signals, damaged caches and scarce memory."""

import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework
from framework import scaled_dot_product_attention as sdpa
from framework.kernels import cache
from framework.kernels.cpu.host import compiler, limits
from framework.testing import assert_close
from tests.support import ROOT, normal, python, qkv

pytestmark = pytest.mark.usefixtures("restore_threads")
PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import framework
from framework import scaled_dot_product_attention as sdpa
from tests.support import qkv
framework.set_num_threads(2)
inputs = qkv(1, 200, 200, 4, 4, 32)
"""


def script(body, **options):
    return python("-c", PRELUDE + body, **options).stdout


def test_many_threads_get_their_own_right_answers():
    framework.set_num_threads(3)
    problems = [qkv(1, queries, 300, 4, 2, 32) for queries in (1, 3, 50, 130, 257) * 2]

    def forward_and_backward(inputs):
        out, pullback = framework.vjp(sdpa, **inputs, is_causal=True)
        return out, pullback(out)

    expected = [forward_and_backward(inputs) for inputs in problems]
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_equal(
            list(threads.map(forward_and_backward, problems * 10)), expected * 10
        )


def test_fork_while_another_thread_is_in_a_call():
    body = """
expected, stop = sdpa(**inputs), threading.Event()
def keep_busy():
    while not stop.is_set():
        sdpa(**inputs)
busy = threading.Thread(target=keep_busy)
busy.start()
for _ in range(10):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if np.array_equal(sdpa(**inputs), expected) else 1)
    print(os.waitpid(child, 0)[1], end="")
stop.set()
"""
    assert script(body) == "0" * 10


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_ctrl_c_ends_a_call_that_would_take_hours(direction):
    body = f"""
from framework.kernels.cpu.attention import launch
from framework.runtime.adapter import run_on_arrays
from framework.kernels.lowering.problem import Problem
expected, pullback = framework.vjp(sdpa, **inputs)
pullback(expected)
row = np.ones((1, 1, 1, 16), np.float32)
long, out = np.broadcast_to(row, (1, 2**23, 1, 16)), np.zeros((4, 1, 2**23, 1, 16), np.float32)
problem = Problem(long, long, long, out[0], 1.0, np.zeros((1, 1, 2**23, 2), np.float32))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    if {direction == "forward"}:
        sdpa(long, long, long)
    else:
        run_on_arrays(launch.backward, problem, Problem(*out[1:], long, 1.0))
except KeyboardInterrupt:
    print(np.array_equal(sdpa(**inputs), expected))
"""
    assert script(body, timeout=200) == "True\n"


def test_a_warm_start_needs_no_numba_and_a_new_length_no_compile():
    body = """
from framework.kernels.cpu.host.compiler import _entries
sdpa(**inputs)
for length, size in ((77, 8), (1000, 80)):
    sdpa(**qkv(2, length, length + 1, 2, 1, size), attn_mask=np.ones((length, 1), bool))
print('numba' in sys.modules, sum(path.startswith('attention.forward') for path, _ in _entries))
"""
    framework.set_num_threads(2)
    sdpa(**qkv(1, 200, 200, 4, 4, 32))
    assert script(body) == "False 1\n"


def test_racing_processes_and_a_truncated_cache(tmp_path):
    body = """
part, lse = np.ones((1, 64, 64, 32), np.float32), np.zeros((1, 64, 64), np.float32)
print(framework.merge_attention(part, lse, 3 * part, lse)[0].mean())
"""

    def run(_=None):
        return script(body, FRAMEWORK_CACHE_DIR=tmp_path)

    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(run, range(2))) == {"2.0\n"}
    whole = {file: file.stat().st_size for file in tmp_path.iterdir()}
    assert whole
    for file, size in whole.items():
        file.write_bytes(file.read_bytes()[: size // 2])
    assert run() == "2.0\n"
    assert all(file.stat().st_size > size // 2 for file, size in whole.items())


def test_the_cache_lies_outside_the_install_and_may_be_unwritable(tmp_path, monkeypatch):
    monkeypatch.delenv("FRAMEWORK_CACHE_DIR", raising=False)
    assert not cache.directory().is_relative_to(ROOT / "framework")
    (tmp_path / "file").touch()
    monkeypatch.setenv("FRAMEWORK_CACHE_DIR", str(tmp_path / "file/cache"))
    assert cache.cached("key", lambda: b"code") == b"code"


def test_code_for_one_processor_is_never_loaded_on_another(monkeypatch):
    keys = []

    def note_the_key(key, build):
        keys.append(key)
        raise LookupError

    monkeypatch.setattr(compiler, "cached", note_the_key)
    linux, windows = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc-elf"
    for cpu in (
        ("znver4", "+avx2", linux),
        ("znver4", "+avx2,+avx512f", linux),
        ("haswell", "+avx2", linux),
        ("haswell", "+avx2", windows),
    ):
        monkeypatch.setattr(compiler, "processor", lambda cpu=cpu: compiler.Processor(*cpu))
        with pytest.raises(LookupError):
            compiler.kernel("some:task", None, compiler.Build())
    assert len(set(keys)) == 4


@pytest.mark.skipif(not compiler.processor().has("avx2"), reason="needs AVX2")
def test_an_avx2_build_is_right():
    body = """
from framework.kernels.cpu.host.compiler import processor
from framework.testing import CPU, opcheck
from tests.support import check
print(processor().vector_bytes, opcheck(sdpa, [CPU], ['float32']) > 0)
check(CPU, framework.attention, **qkv(2, 70, 90, 4, 2, 24, 'bfloat16'), softcap=5.0, window=(30, 2))
"""
    assert script(body, FRAMEWORK_CPU="avx2") == "32 True\n"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "150000 100000\n"}, 1.5),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, math.inf),
        (
            {
                "proc/self/cgroup": "0::/pod/app\n",
                "sys/fs/cgroup/pod/cpu.max": "200000 100000\n",
                "sys/fs/cgroup/pod/app/cpu.max": "400000 100000\n",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n3:cpu,cpuacct:/docker/abc\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
        ({}, math.inf),
    ],
)
def test_container_limit(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.container_limit(tmp_path) == cores


def test_thread_settings_are_honoured(monkeypatch):
    monkeypatch.setattr(limits, "_threads", 0)
    monkeypatch.setattr(limits, "container_limit", lambda: 0.5)
    inputs = qkv(1, 999, 999, 4, 4, 32)
    assert "on 1 threads" in str(framework.explain(sdpa, **inputs).program)
    framework.set_num_threads(5)
    assert "on 5 threads" in str(framework.explain(sdpa, **inputs).program)


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_32768_tokens_train_in_under_100_mb():
    framework.set_num_threads(16)
    inputs = qkv(1, 32768, 32768, 1, 1, 64)

    def train(arrays):
        out, pullback = framework.vjp(framework.attention, **arrays, window=(512, 0), dropout_p=0.1)
        return [out, *pullback(out).values()]

    train(qkv(1, 256, 256, 1, 1, 64))
    results, peak = peak_bytes(lambda: train(inputs))
    assert peak - sum(array.nbytes for array in results) < 100e6


def test_131072_tokens_run_in_linear_memory():
    inputs = qkv(1, 131072, 131072, 1, 1, 16)
    ends = (np.arange(131072) // 1024 + 1).reshape(1, 1, -1, 1) * 1024
    last = {name: array[:, -1024:] for name, array in inputs.items()}
    expected = framework.flashmask_attention(
        **last, startend_row_indices=ends[:, :, -1024:], causal=True
    )
    out, peak = peak_bytes(
        lambda: framework.flashmask_attention(**inputs, startend_row_indices=ends, causal=True)
    )
    assert peak < 3 * out.nbytes
    assert_close(out[:, -1024:], expected, 2e-5)


def test_views_masks_and_groups_are_not_copied():
    packed, mask = normal(2, 3, 4, 1024, 64), normal(1024, 1024) > 0
    q, k, v = (packed[:, n].swapaxes(1, 2) for n in range(3))
    arguments = q, k[:, ::-1, :1], v[:, :, :1], np.broadcast_to(mask, (2, 4, 1024, 1024))
    sdpa(*arguments)
    out, peak = peak_bytes(lambda: sdpa(*arguments))
    assert peak < 1.1 * out.nbytes


def test_100000_calls_do_not_grow():
    body = """
import resource
q, cache = np.ones((1, 1, 1, 16), np.float32), np.ones((1, 50, 1, 16), np.float32)
def resident_after(calls):
    for n in range(calls):
        sdpa(q, cache[:, : 1 + n % 50], cache[:, : 1 + n % 50], scale=n / 7 if n % 5 == 0 else None)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = resident_after(30_000)
print(resident_after(100_000) - before)
"""
    assert int(script(body)) < 2048  # KiB


def test_a_request_that_cannot_fit_is_a_clear_error():
    huge = np.broadcast_to(np.float32(1), (2**20, 2**20, 8, 64))
    with pytest.raises(MemoryError, match=r"scaled_dot_product_attention: out of memory.*PiB"):
        sdpa(huge, huge, huge)


def test_a_quarter_of_32768_dense_tokens_train_in_a_quarter_of_100_mb():
    """Scratch memory is reused between calls, so each size is measured on a new thread."""
    framework.set_num_threads(2)

    def extra_bytes(length):
        inputs = qkv(1, length, length, 1, 1, 64)

        def train():
            out, pullback = framework.vjp(sdpa, **inputs)
            return [out, *pullback(out).values()]

        with ThreadPoolExecutor(1) as thread:
            results, peak = thread.submit(peak_bytes, train).result()
        return peak - sum(array.nbytes for array in results)

    extra_bytes(256)
    assert extra_bytes(8192) * 4 < 100e6


def test_only_bfloat16_loads_ml_dtypes():
    code = """
import sys, numpy as np, framework
q = np.ones((1, 200, 4, 32), np.float32)
framework.vjp(framework.attention, q, q, q, mask=q[0, :, 0, 0])[1](q)
print('ml_dtypes' in sys.modules, framework.MetaTensor([1], 'bfloat16').dtype)
"""
    python("-c", code)  # compiling loads it too
    assert python("-c", code).stdout == "False bfloat16\n"

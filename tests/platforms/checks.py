"""What runs on each machine of `make test-platforms`. It needs only the library and pytest:

python -m pytest --noconftest tests/platforms/checks.py
"""

import ctypes
import os
import shlex
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

import framework
from codegen.__main__ import main as generate
from framework import scaled_dot_product_attention as sdpa
from framework.base import registry
from framework.base.dtypes import FLOATS
from framework.base.system import address_of
from framework.kernels import cache
from framework.kernels.cpu.host import compiler, loader
from framework.testing import CPU, cases, opcheck
from tests.platforms import cross
from tests.support import ROOT, check, qkv

COMPILE_HERE = compiler._compile
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: f"in_{dtype}")
each_op = pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)


def with_c_functions(code):
    """Mach-O code finds Linux's C library under its own spelling."""
    for name in loader.imports(code):
        llvm.add_symbol(f"_{name}", address_of(ctypes.CDLL(None)[name]))
    return code


@pytest.fixture(scope="module", autouse=True)
def compiled_outside_the_emulator():
    framework.set_num_threads(2)
    if "MACH_O" in os.environ:
        cross.become(cross.APPLE)
        cached = compiler._cached
        compiler._cached = lambda *kernel: with_c_functions(cached(*kernel))
    if "HOST_PYTHON" not in os.environ:
        yield
        return
    with cross.Server(compiler.processor(), shlex.split(os.environ["HOST_PYTHON"])) as server:
        compiler._compile = server.compile
        yield


def merged():
    part, lse = np.ones((1, 5, 3, 20), np.float32), np.zeros((1, 3, 5), np.float32)
    return framework.merge_attention(part, lse, 3 * part, lse)[0]


@pytest.mark.skipif("INSTRUCTION_SET" not in os.environ, reason="no row is expected")
def test_host_has_the_expected_row():
    assert compiler.processor().instructions.name == os.environ["INSTRUCTION_SET"]


@each_dtype
@pytest.mark.parametrize("queries", [70, 2], ids=["wide", "narrow"])
def test_training(queries, dtype):
    check(CPU, sdpa, **qkv(2, queries, 90, 4, 2, 27, dtype), is_causal=queries > 2)


@each_dtype
def test_training_in_a_window(dtype):
    """Its edges fall between the lanes of a register tile's rows."""
    for left in (21, 22):
        check(CPU, framework.attention, **qkv(1, 140, 140, 1, 1, 8, dtype), window=(left, 0))


@each_dtype
@each_op
def test_one_sample(op, dtype):
    valid = [case for case in cases(op, CPU, [dtype]) if "raises" not in case.sample]
    min(valid, key=lambda case: case.backend == "math").check()


@each_dtype
@each_op
def test_registry(op, dtype):
    assert opcheck(op.function, [CPU], [dtype]) > 0


def test_host_gives_the_same_bits_to_many_callers_with_more_threads_than_cores():
    inputs = qkv(1, 200, 200, 4, 2, 16)
    framework.set_num_threads(2 * os.cpu_count() + 3)
    try:
        expected = check(CPU, sdpa, **inputs)["out"]
        with ThreadPoolExecutor(3) as callers:
            outs = [*callers.map(lambda _: sdpa(**inputs), range(6))]
    finally:
        framework.set_num_threads(2)
    np.testing.assert_equal(outs, [expected] * 6)


def test_host_ends_a_long_call_at_ctrl_c():
    inputs = qkv(1, 200, 200, 4, 2, 16)
    expected, long = sdpa(**inputs), np.broadcast_to(np.float32(1), (1, 2**22, 1, 16))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    threading.Timer(2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        sdpa(long, long, long)
    np.testing.assert_equal(sdpa(**inputs), expected)


def test_host_flushes_subnormals_only_inside_kernels():
    zeros = np.zeros((1, 70, 1, 16), np.float32)
    tiny = np.full_like(zeros, 1e-40)
    assert not sdpa(zeros, zeros, tiny).any()
    assert (tiny * 2).all()


def test_host_keeps_and_mends_its_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEWORK_CACHE_DIR", str(folder := tmp_path / "crème brûlée"))
    code = bytes(range(256)) + b"\r\n"
    assert cache.cached("key", lambda: code) == cache.cached("key", lambda: b"other") == code
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"new") == cache.cached("key", lambda: b"other") == b"new"
    monkeypatch.delenv("FRAMEWORK_CACHE_DIR")
    assert cache.directory().is_relative_to(os.path.expanduser("~"))


def test_host_generates_an_op_from_a_path_with_accents(tmp_path):
    spec = tmp_path / "préfixe à part.yaml"
    spec.write_bytes((ROOT / "examples/variants/prefix_lm.yaml").read_bytes())
    assert generate([str(spec), "--out", str(spec.with_name("généré.py"))]) == 0
    assert "def " in spec.with_name("généré.py").read_text("utf-8")


def test_compiling_here(tmp_path, monkeypatch):
    """Numba itself, which takes minutes under an emulator."""
    monkeypatch.setenv("FRAMEWORK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_compile", COMPILE_HERE)
    monkeypatch.setattr(compiler, "_entries", {})
    assert (merged() == 2).all()
    assert [*(tmp_path / "cache").iterdir()]

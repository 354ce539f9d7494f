"""Kernels that are built for plain processors, under Numba's settings, and from shared folders."""

import os

import pytest

from framework.kernels import cache
from framework.kernels.cpu.host import compiler
from tests.support import python


@pytest.mark.skipif(not compiler.processor().has("sse2"), reason="needs x86")
def test_float16_without_f16c():
    code = """
import numpy as np, framework
from framework.kernels.cpu.host.compiler import processor
from framework.testing import CPU
from tests.support import check, normal, qkv
assert not processor().has('f16c')

def mean_of(a, b, weight):
    lse = np.zeros((1, 1, a.shape[1]), np.float32)
    return framework.merge_attention(a, lse, b, lse + weight)[0]

every = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1, 1, 64)
np.testing.assert_array_equal(mean_of(every, every, 0), every)
with np.errstate(all='ignore'):
    for shift in (1, 3, 5000):  # neighbours give ties
        other = np.roll(every, shift)
        expected = ((every.astype('f8') + other) / 2).astype('f4').astype('f2')
        np.testing.assert_array_equal(mean_of(every, other, 0), expected)

check(CPU, framework.attention, **qkv(1, 70, 90, 4, 2, 24, 'f2'), mask=normal(70, 90, dtype='f2'))
# Sums that round to the largest float16, or overflow it.
zeros, grad = np.zeros((1, 70, 1, 4), 'f2'), np.zeros((1, 70, 1, 4), 'f2')
grad[0, :2, 0] = [[65504, 65504, -65504, 65504], [15, 16, -16, 65504]]
pullback = framework.vjp(framework.attention, zeros, zeros[:, :1], zeros[:, :1])[1]
print(*pullback(grad)['value'].ravel().tolist())
"""
    assert python("-c", code, FRAMEWORK_CPU="sse2").stdout == "65504.0 inf -inf inf\n"


@pytest.mark.skipif(not compiler.processor().has("sse2"), reason="needs x86")
def test_windows_of_keys_where_a_vector_has_two_lanes():
    code = """
import framework
from framework.testing import CPU
from tests.support import assert_results_close, qkv, reference, run
for left in range(20, 24):
    inputs = qkv(1, 140, 140, 1, 1, 8, 'f8') | {'window': (left, 0)}
    found = run(CPU, framework.attention, **inputs)
    assert_results_close(found, reference(framework.attention, **inputs))
"""
    python("-c", code, FRAMEWORK_CPU="sse2")


def test_numba_disable_jit_applies_to_the_users_code_alone(tmp_path):
    code = """
import numba, numpy as np, framework
part, lse = np.ones((1, 4, 2, 32), np.float32), np.zeros((1, 2, 4), np.float32)
print(framework.merge_attention(part, lse, 3 * part, lse)[0].mean())
print(type(numba.njit(lambda: 0)).__name__)
"""
    done = python("-c", code, NUMBA_DISABLE_JIT=1, FRAMEWORK_CACHE_DIR=tmp_path)
    assert done.stdout == "2.0\nfunction\n"


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """The file of a cache that holds b"old" under "key"."""
    monkeypatch.setenv("FRAMEWORK_CACHE_DIR", str(tmp_path / "cache"))
    mask = os.umask(0)
    try:
        cache.cached("key", lambda: b"old")
    finally:
        os.umask(mask)
    assert cache.cached("key", lambda: b"new") == b"old"
    (file,) = (tmp_path / "cache").iterdir()
    return file


def open_to_others(path, how):
    if how != "owner":
        path.chmod(how)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        pytest.skip("only root can give a file away")


@pytest.mark.parametrize("how", [0o770, 0o707, 0o1777, "owner"])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(entry, how):
    stored = entry.read_bytes()
    open_to_others(entry.parent, how)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert cache.cached("key", lambda: b"new") == b"new"
    assert [file.read_bytes() for file in entry.parent.iterdir()] == [stored]


@pytest.mark.parametrize("how", [0o660, 0o606, "owner"])
def test_an_entry_that_others_can_write_is_replaced(entry, how):
    open_to_others(entry, how)
    assert cache.cached("key", lambda: b"new") == b"new"
    assert cache.cached("key", lambda: b"newer") == b"new"


def test_a_folder_that_others_can_only_read_is_used(entry):
    entry.parent.chmod(0o755)
    assert cache.cached("key", lambda: b"new") == b"old"

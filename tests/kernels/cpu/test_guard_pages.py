"""Inputs that are read-only and lie against unreadable pages, so that a stray access is fatal."""

import ctypes
import mmap

import numpy as np
import pytest

import framework
from framework.base.dtypes import FLOATS
from framework.kernels.cpu.host.compiler import processor
from framework.testing import CPU, assert_close
from tests.support import assert_results_close, normal, python, qkv, reference, run

PAGE = mmap.PAGESIZE


def protect(memory, access):
    start = ctypes.c_void_p(memory.ctypes.data)
    assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(memory.nbytes), access) == 0


def guarded(array, rng):
    """The same values in a random layout, with a guard page just before or just after them."""
    order, room = rng.permutation(array.ndim), -(-array.nbytes // PAGE) * PAGE
    order = order if rng.random() < 0.4 else np.arange(array.ndim)
    flips = tuple(slice(None, None, rng.choice([1, 1, 1, -1])) for _ in order)
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    start = PAGE + (room - array.nbytes if rng.random() < 0.7 else 0)
    stored = memory[start : start + array.nbytes].view(array.dtype)
    view = stored.reshape(array.transpose(order).shape).transpose(np.argsort(order))[flips]
    view[...] = array
    protect(memory, 0)
    protect(memory[PAGE:-PAGE], mmap.PROT_READ)
    return view


def random_call(rng, dtype):
    batch, key_heads, group = rng.integers(1, 3, 3).tolist()
    queries, keys = int(rng.choice([1, 3, 17, 70])), int(rng.integers(2, 150))
    size, value_size = rng.choice([1, 7, 16, 24, 33, 64], 2).tolist()

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    call = {"query": normal(batch, queries, key_heads * group, size)}
    rows, kind = (batch, keys), rng.integers(4)
    if kind == 0:
        page = int(rng.integers(1, 20))
        rows = (batch * -(-keys // page), page)
        call["block_table"] = rng.permutation(rows[0]).reshape(batch, -1)
        call["kv_lens"] = np.full(batch, keys)
    elif kind == 1:
        call["mask"] = normal(queries, keys)
    elif kind == 2:
        call["mask"] = normal(batch, 1, rng.choice([1, queries]), keys) > -1
    call |= {"key": normal(*rows, key_heads, size), "value": normal(*rows, key_heads, value_size)}
    grad = None if kind == 0 else normal(*call["query"].shape[:3], value_size)
    return call | {"grad": grad, "causal": bool(rng.integers(2)) and queries < keys}


def attend_between_guards(dtypes, count):
    rng = np.random.default_rng(0)
    target = CPU._replace(to_device=lambda array: guarded(array, rng))
    for number in range(count):
        call = random_call(rng, dtypes[number % len(dtypes)])
        expected, state = reference(framework.attention, **call), rng.bit_generator.state
        for _ in range(2):  # the same program, on new memory
            rng.bit_generator.state = state
            assert_results_close(run(target, framework.attention, **call), expected)


def test_inputs_against_guard_pages():
    attend_between_guards(FLOATS, 80)


@pytest.mark.skipif(not processor().has("avx2"), reason="needs AVX2")
def test_inputs_against_guard_pages_without_avx512s_masked_loads():
    code = f"import {__name__} as t; t.attend_between_guards(['f4'], 60); print('done')"
    assert python("-c", code, FRAMEWORK_CPU="avx2").stdout == "done\n"


@pytest.mark.parametrize("size", [40, 48, 64])
def test_rows_that_are_rounded_where_they_lie(size):
    rng = np.random.default_rng(size)
    target = CPU._replace(to_device=lambda array: guarded(array, rng))
    attention = qkv(1, 68, 68, 1, 1, size) | {"grad": normal(1, 68, 1, size)}
    linear = {"x": normal(77, size), "weight": normal(size, 70)}
    for op, call in [(framework.attention, attention), (framework.fused_linear, linear)] * 10:
        with framework.precision("high"):
            found = run(target, op, **call)
        for name, expected in reference(op, **call).items():
            assert_close(found[name], expected, 5e-4, name)


def test_a_read_past_an_input_is_fatal():
    code = """
import ctypes, numpy as np
from tests.kernels.cpu.test_guard_pages import guarded
x = guarded(np.ones(1024, 'f4'), np.random.default_rng(0))
print(x.sum(), flush=True)
ctypes.string_at(x.ctypes.data, 4100)
"""
    done = python("-c", code, check=False)
    assert (done.stdout, done.returncode < 0) == ("1024.0\n", True)

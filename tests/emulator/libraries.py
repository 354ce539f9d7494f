"""Stands in for the C libraries that are called past CuPy: the CUDA driver and cuBLAS."""

import ctypes
import functools
import itertools
import weakref
from ctypes import CFUNCTYPE, c_int, c_int64, c_size_t, c_uint, c_uint64
from types import SimpleNamespace

import numpy as np

from framework.base.dtypes import ACCUMULATOR, BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.emulator import compiler, memory, streams
from tests.emulator.streams import EmulatorError

_DATA_TYPES = {0: FLOAT32, 1: FLOAT64, 2: FLOAT16, 14: BFLOAT16}
_COMPUTE_TYPES = {68: FLOAT32, 70: FLOAT64}
_destructors, _handles = {}, itertools.count(1)  # of user objects
_cublas_queues = {}  # by handle


def _c_function(*argument_types):
    """Takes its arguments through C, as a library's function does that has no `argtypes`."""

    def wrap(function):
        def call(*arguments):
            if len(arguments) != len(argument_types):
                raise EmulatorError(f"{function.__name__} got {len(arguments)} arguments")
            received = []
            receiver = CFUNCTYPE(None, *argument_types)(lambda *values: received.extend(values))
            ctypes.cast(receiver, CFUNCTYPE(None))(*arguments)
            function(*received)
            return 0

        return call

    return wrap


@_c_function(c_int, c_size_t, c_size_t)
def _context_state(device, flags, active):
    c_uint.from_address(flags).value = 0
    c_int.from_address(active).value = device in streams.contexts


@_c_function(*[c_size_t] * 6)
def _capture_info(stream, status, number, graph, *dependencies):
    captured = streams.queue_of(stream, streams.get_device()).graph
    c_int.from_address(status).value = captured is not None
    if captured is not None:
        c_uint64.from_address(number).value = c_size_t.from_address(graph).value = captured.handle


@_c_function(c_size_t, c_size_t, CFUNCTYPE(None, c_size_t), c_uint, c_uint)
def _create_user_object(created, pointer, destroy, references, flags):
    assert (references, flags) == (1, 1)
    c_size_t.from_address(created).value = handle = next(_handles)
    _destructors[handle] = functools.partial(destroy, pointer)


@_c_function(c_size_t, c_size_t, c_uint, c_uint)
def _retain_user_object(graph, user_object, references, moves):
    assert (references, moves) == (1, 1)
    weakref.finalize(streams.graphs[graph], _destructors.pop(user_object))


@functools.cache
def driver():
    return SimpleNamespace(
        cuTensorMapEncodeTiled=compiler.machine().cuTensorMapEncodeTiled,
        cuDevicePrimaryCtxGetState=_context_state,
        cuStreamGetCaptureInfo_v2=_capture_info,
        cuUserObjectCreate=_create_user_object,
        cuGraphRetainUserObject=_retain_user_object,
    )


@_c_function(c_size_t, c_size_t)
def _set_stream(handle, stream):
    _cublas_queues[handle] = streams.queue_of(stream, streams.get_device())


def _matrices(count, rows, columns, is_transposed, address, kind, leading, stride):
    """Checks a batch of column-major operands. Gives a function that finds them in memory."""
    dtype, device = _DATA_TYPES[kind], streams.get_device()
    stored = (columns, rows) if is_transposed else (rows, columns)
    if leading < max(stored[0], 1) or stride < 0 or address % dtype.itemsize:
        raise EmulatorError(f"cuBLAS refuses {stored} matrices with leading dimension {leading}")
    shape, steps = (count, *stored), (stride, 1, leading)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))

    def find():
        raw = memory.reach(address, span * dtype.itemsize, device)
        found = np.ndarray(shape, dtype, raw, 0, [step * dtype.itemsize for step in steps])
        return found.swapaxes(1, 2) if is_transposed else found

    return find


_OPERAND = (c_size_t, c_int, c_int64, c_int64)


@_c_function(
    *(c_size_t, c_int, c_int, c_int64, c_int64, c_int64, c_size_t, *_OPERAND, *_OPERAND),
    *(c_size_t, *_OPERAND, c_int64, c_int, c_int),
)
def _gemm(handle, transposes_a, transposes_b, m, n, k, alpha, *rest):
    a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    real = _COMPUTE_TYPES[compute]
    assert a[1] == b[1] == c[1] and ACCUMULATOR[_DATA_TYPES[c[1]]] == real and algorithm == -1
    assert handle == streams.Device().cublas_handle and min(m, n, k, count) > 0
    scale, keep = (np.frombuffer(ctypes.string_at(x, real.itemsize), real) for x in (alpha, beta))
    assert keep == 0
    left, right = _matrices(count, m, k, transposes_a, *a), _matrices(count, k, n, transposes_b, *b)
    out = _matrices(count, m, n, False, *c)

    @np.errstate(all="ignore")
    def multiply():
        out()[...] = scale * (left().astype(real) @ right().astype(real))

    _cublas_queues[handle].submit(multiply)


def cublas():
    return SimpleNamespace(cublasSetStream_v2=_set_stream, cublasGemmStridedBatchedEx_64=_gemm)

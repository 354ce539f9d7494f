"""Runs one hand-built Problem on the CUDA kernels, and on `math` in float64."""

import dataclasses
import functools

import numpy as np
import pytest

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, FLOAT16, FLOAT32, FLOAT64, FLOATS
from framework.base.hooks import BoundHook
from framework.base.numbers import ceil_div
from framework.kernels.cuda.attention import launch as attention
from framework.kernels.cuda.host import runtime
from framework.kernels.dropout import Dropout
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.math import attention as reference
from framework.runtime.adapter import run_on_arrays
from framework.testing import TOLERANCE, assert_close
from tests.emulator import no_host_sync

BUILDERS = {
    "flash": (attention.flash_forward, attention.flash_backward),
    "tiled": (attention.tiled_forward, attention.tiled_backward),
}
KERNELS = {
    backend: tuple(functools.partial(run_on_arrays, builder) for builder in builders)
    for backend, builders in BUILDERS.items()
}

# Each pair is another build, so most tests keep to these two, and to head sizes up to 32.
both_backends = pytest.mark.parametrize(
    ("backend", "dtype"), [("flash", FLOAT16), ("tiled", FLOAT32)], ids=["flash", "tiled"]
)


def launch_block(kernel, like, *words):
    """One block of a test's own kernel, on the device of the array `like`."""
    runtime.starter(device_of(like), kernel, 1, np.array(words, np.int64))()


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def dropout(rate):
    return Dropout(rate, np.array([11, 2**40 + 3]))


def make(dtype, batch, queries, keys, heads=(1, 1), sizes=(16, 16), **fields):
    """A problem on the host. `heads` and `sizes` are (query, key) and (key, value) pairs."""
    return Problem(
        query=normal((batch, queries, heads[0], sizes[0]), dtype, 1),
        key=normal((batch, keys, heads[1], sizes[0]), dtype, 2),
        value=normal((batch, keys, heads[1], sizes[1]), dtype, 3),
        **{"out": None, "scale": (sizes[0] or 1) ** -0.5, **fields},
    )


def page(problem, lengths, page_size):
    """Move the keys and values into shuffled pages, with NaN in every slot that is not used."""
    batch, keys = problem.key.shape[:2]
    count = ceil_div(keys, page_size)
    table = np.random.default_rng(4).permutation(batch * count).reshape(batch, count)
    for name in ("key", "value"):
        dense = getattr(problem, name)
        pool = np.full((batch * count, page_size, *dense.shape[2:]), np.nan, dense.dtype)
        for b, length in enumerate(lengths):
            j = np.arange(length)
            pool[table[b, j // page_size], j % page_size] = dense[b, :length]
        setattr(problem, name, pool)
    table[np.arange(count) * page_size >= np.array(lengths)[:, None]] = -7
    problem.block_table = table.astype(np.int32)
    problem.keys = Rows(np.array(lengths), count * page_size)
    return problem


def mapped(function, value):
    """`value` with `function` applied to each array in it."""
    if isinstance(value, Problem):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return Problem(*(mapped(function, field) for field in fields))
    if isinstance(value, BoundHook):
        return value._replace(tensors=tuple(map(function, value.tensors)))
    if isinstance(value, Rows | Dropout):
        return type(value)(*(mapped(function, field) for field in value))
    return function(value) if hasattr(value, "shape") else value


def with_outputs(problem, xp):
    """Outputs are poisoned on the emulator, unless lengths leave some rows to the caller."""
    batch, rows, heads, _ = problem.query.shape
    dtype = problem.query.dtype
    allocate = xp.empty if problem.queries is None else xp.zeros
    return dataclasses.replace(
        problem,
        out=allocate((batch, rows, heads, problem.value.shape[3]), dtype),
        state=xp.empty((batch, heads, rows, 2), ACCUMULATOR[dtype]),
        lse=allocate((batch, heads, rows), ACCUMULATOR[dtype]),
    )


def _run(kernels, problem, xp, output_grads, wanted):
    forward, backward = kernels
    problem = with_outputs(problem, xp)
    forward(problem)
    results = {"out": problem.out, "lse": problem.lse}
    if wanted is None:
        return results
    grads = dataclasses.replace(problem, **{"lse": None, **output_grads}, mask=None, sinks=None)
    allocate = xp.empty if problem.queries is None and problem.keys is None else xp.zeros
    for name in ("query", "key", "value", *({"mask", "sinks"} & {*wanted})):
        tensor = getattr(problem, name)
        make_room = xp.zeros if name in wanted else allocate
        results[name] = make_room(tensor.shape, tensor.dtype)
        setattr(grads, name, results[name])
    if problem.hook is not None:
        names = [spec.name for spec in problem.hook.code.tensors]
        for name, tensor in zip(names, problem.hook.tensors, strict=True):
            if name in wanted:
                results[name] = xp.zeros(tensor.shape, tensor.dtype)
        grads.hook = problem.hook._replace(tensors=tuple(map(results.get, names)))
    backward(problem, grads)
    return results


def _output_grads(problem):
    shapes = with_outputs(problem, np)
    grads = {"out": normal(shapes.out.shape, shapes.out.dtype, 5)}
    if problem.queries is None:  # no op with query lengths returns lse
        grads["lse"] = normal(shapes.lse.shape, shapes.lse.dtype, 6)
    return grads


def run(target, xp, backend, problem, gradients=(), to_device=None):
    """Outputs, and gradients by their tensor's name.

    `gradients` names those wanted besides the query's, key's and value's. None skips backward.
    """
    to_device = to_device or target.to_device
    output_grads = {name: to_device(x) for name, x in _output_grads(problem).items()}
    problem = mapped(to_device, problem)
    with no_host_sync():
        results = _run(KERNELS[backend], problem, xp, output_grads, gradients)
    return {name: target.to_host(result) for name, result in results.items()}


def expected(problem, gradients=()):
    def widen(array):
        return array.astype(FLOAT64) if array.dtype in FLOATS else array

    output_grads = {name: widen(x) for name, x in _output_grads(problem).items()}
    kernels = (reference.forward, reference.backward)
    return _run(kernels, mapped(widen, problem), np, output_grads, gradients)


def compare(found, wanted, dtype):
    for name, result in found.items():
        factor = 1 if name in ("out", "lse") else 2
        assert_close(result, wanted[name], TOLERANCE[dtype] * factor, name)


def check(target, xp, backend, problem, gradients=(), to_device=None):
    found = run(target, xp, backend, problem, gradients, to_device)
    compare(found, expected(problem, gradients), problem.query.dtype)
    return found

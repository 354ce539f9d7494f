"""Small tools that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import framework
from framework.base.dtypes import FLOATS
from framework.testing import TOLERANCE, assert_close

ROOT = Path(__file__).parents[1]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(batch, queries, keys, heads, key_heads, size, dtype=np.float32):
    return {
        "query": normal(batch, queries, heads, size, dtype=dtype, seed=1),
        "key": normal(batch, keys, key_heads, size, dtype=dtype, seed=2),
        "value": normal(batch, keys, key_heads, size, dtype=dtype, seed=3),
    }


def _each_array(function, kwargs):
    return {k: function(v) if isinstance(v, np.ndarray) else v for k, v in kwargs.items()}


def run(target, op, backend=None, grad=None, wrt=None, **kwargs):
    """`{"out": ..., <argument>: its gradient}` as NumPy arrays. Gradients need a `grad`."""
    framework.seed(0)
    kwargs = _each_array(target.to_device, kwargs)
    with framework.sdpa_kernel(backend or ["flash", "mem_efficient", "math"]):
        out, pullback = (op(**kwargs), None) if grad is None else framework.vjp(op, **kwargs)
    results = {"out": out[0] if isinstance(out, tuple | list) else out}
    if pullback is not None:
        results |= pullback(target.to_device(grad), wrt)
    return {name: target.to_host(array) for name, array in results.items()}


def reference(op, grad=None, wrt=None, **kwargs):
    wide = _each_array(lambda x: x.astype(np.float64) if x.dtype in FLOATS else x, kwargs)
    wide |= {name: kwargs[name] for name in ("k_scale", "v_scale") if name in kwargs}
    return run(framework.testing.CPU, op, "math", grad, wrt, **wide)


def assert_results_close(found, expected):
    assert list(found) == list(expected)
    tolerance = TOLERANCE[found["out"].dtype]
    for name, array in found.items():
        assert_close(array, expected[name], tolerance * (1 if name == "out" else 2), name)


def check(target, op, backend=None, wrt=None, **kwargs):
    """Assert that the output and gradients agree with float64, and give them."""
    meta = framework.infer_meta(op, **kwargs)
    meta = meta[0] if isinstance(meta, tuple | list) else meta
    grad = normal(*meta.shape, dtype=meta.dtype, seed=9)
    found = run(target, op, backend, grad, wrt, **kwargs)
    assert_results_close(found, reference(op, grad, wrt, **kwargs))
    return found


def python(*args, cwd=ROOT, check=True, timeout=600, **environment):
    """Run Python in a new process that can import the checkout."""
    env = os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in environment.items()}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done

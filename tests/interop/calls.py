"""Every op's samples as calls on another library's tensors, with NumPy's answers to compare."""

import numpy as np
import pytest

from framework.base import registry
from framework.base.dtypes import FLOAT32
from framework.base.registry import FIXED_SEED_ARG, SEED_OUTPUT
from framework.runtime.adapter import ARRAYS
from framework.runtime.autodiff import has_gradient
from framework.runtime.lists import bound
from framework.runtime.planning import gradient_metas, infer
from framework.testing import samples

every_op = pytest.mark.parametrize("op", registry.built_in(), ids=lambda op: op.name)


def listed(result):
    is_nested = isinstance(result, tuple | list)
    return [x for each in result for x in listed(each)] if is_nested else [result]


def changed(value, change, kind=np.ndarray):
    if isinstance(value, list):
        return [changed(member, change, kind) for member in value]
    return change(value) if isinstance(value, kind) else value


def converted(kwargs, convert, kind=np.ndarray):
    return {name: changed(value, convert, kind) for name, value in kwargs.items()}


def good_calls(op, dtype=FLOAT32):
    return [samples.build(op, sample, dtype) for sample in op.samples if "raises" not in sample]


def bad_calls(op):
    for sample in op.samples:
        if "raises" in sample:
            error = {"ValueError": ValueError, "TypeError": TypeError}[sample["raises"]]
            yield samples.build(op, sample, FLOAT32), error, str(sample.get("match", ""))


class Expected:
    """A call on NumPy arrays, with the given random state, and its gradients."""

    def __init__(self, op, kwargs, seed_offset):
        op, args = bound(op, **converted(kwargs, np.copy))
        plan, outputs = ARRAYS.forward(op, args, True, seed_offset)
        self.result = op.result(outputs, plan.returned)
        names = listed(op.result([output.name for output in op.outputs], plan.returned))
        self.outputs = listed(self.result)
        rng = np.random.default_rng(1)
        self.output_grads = {
            index: rng.standard_normal(output.shape).astype(output.dtype)
            for index, (name, output) in enumerate(zip(names, self.outputs, strict=True))
            if output is not None and has_gradient(op, name)
        }
        grads = [None] * len(outputs)
        for index, grad in self.output_grads.items():
            grads[plan.returned[index]] = grad
        values, wanted = [*args, *outputs, *grads], op.backward and differentiable(op, kwargs)
        self.grads = ARRAYS.backward(op, values, plan.policy, None) if wanted else {}


def differentiable(op, kwargs):
    try:
        op, args = bound(op, **kwargs)
        return list(gradient_metas(op, infer(op, args)))
    except ValueError:
        return []


def is_random(op, kwargs):
    metas = infer(*bound(op, **kwargs))
    return metas.get(SEED_OUTPUT) is not None and kwargs.get(FIXED_SEED_ARG) is None


def assert_same(found, expected, to_numpy, kind):
    """The same kernels ran on the same bits, so nothing may differ."""
    assert (found is None) == (expected is None)
    if found is not None:
        assert isinstance(found, kind)
        array = to_numpy(found)
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
        assert array.tobytes() == expected.tobytes()

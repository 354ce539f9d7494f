"""Every op's samples as steps, forward and backward, on some library's GPU tensors."""

import numpy as np
import pytest

import framework
from framework.base import registry
from framework.base.dtypes import BFLOAT16, FLOAT32, FLOATS
from framework.testing import TOLERANCE, assert_close, samples
from tests.interop.calls import Expected, converted, is_random, listed

on_the_emulator = pytest.mark.parametrize("gpu", ["emulator"], indirect=True)
on_a_real_gpu = pytest.mark.parametrize(
    "gpu", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def each_sample(count=None):
    """Of every op, the first `count` samples that run."""
    cases = [
        pytest.param(op, sample, id=f"{op.name}-{number}")
        for op in registry.built_in()
        for number, sample in [*enumerate(x for x in op.samples if "raises" not in x)][:count]
    ]
    return pytest.mark.parametrize(("op", "sample"), cases)


class Step:
    """One sample's data, and what the CPU makes of it."""

    def __init__(self, op, sample, seed, dtype=FLOAT32):
        self.op, self.dtype, self.kwargs = op, dtype, samples.build(op, sample, dtype, seed)
        self.is_random = is_random(op, self.kwargs)
        with framework.sdpa_kernel("math"):
            expected = Expected(op, self.kwargs, np.array([seed, 0]))
        self.wrt = list(expected.grads)
        self._results = [*expected.outputs, *expected.grads.values()]
        self.grads = [*expected.output_grads.values()] if self.wrt else []

    def inputs(self, to_device):
        return converted(self.kwargs, to_device), [*map(to_device, self.grads)]

    def run(self, kwargs, grads):
        """The outputs, and then the gradients."""
        if not self.wrt:
            return listed(self.op.function(**kwargs))
        result, pullback = framework.vjp(self.op, **kwargs)
        return [*listed(result), *pullback(tuple(grads), self.wrt).values()]

    def check(self, results, to_host):
        """Dropout draws another mask than the CPU did, so its results only have to be numbers."""
        for number, (result, expected) in enumerate(zip(results, self._results, strict=True)):
            assert (result is None) == (expected is None)
            if result is None:
                continue
            found, label = to_host(result), f"result {number}"
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), label
            if self.is_random:
                assert not np.isnan(found).any(), label
            elif found.dtype in FLOATS:
                tolerance = 2 * max(TOLERANCE[self.dtype], TOLERANCE[found.dtype])
                assert_close(found, expected.astype(float), tolerance, label, floor=1)
            else:
                assert np.array_equal(found, expected), label


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def to_torch(array, device="cuda"):
    import torch

    from framework.interop.torch.views import to_tensor

    host = to_tensor(np.array(array))
    return torch.empty(host.shape, dtype=host.dtype, device=device).copy_(host)


def from_torch(tensor):
    import torch

    assert tensor.is_cuda
    host = tensor.detach().cpu()
    if host.dtype == torch.bfloat16:
        return host.view(torch.int16).numpy().view(BFLOAT16)
    return host.numpy()

"""Checks a function of PyTorch tensors against the same op on NumPy arrays."""

import torch

from framework.base.devices import CPU
from framework.interop.torch.library import TORCH
from framework.interop.torch.views import to_array, to_tensor
from tests.interop.calls import Expected, assert_same, converted, differentiable, listed


def tensors(kwargs, wanted=()):
    found = converted(kwargs, lambda array: to_tensor(array.copy()))
    for name in wanted:
        found[name].requires_grad_()
    return found


def qkv(length=9, keys=None, dtype=torch.float32, requires_grad=False, batch=2):
    generator = torch.Generator().manual_seed(length)
    sizes = ((length, 4), (keys or length, 2), (keys or length, 2))
    return [
        torch.randn(batch, *size, 8, generator=generator).to(dtype).requires_grad_(requires_grad)
        for size in sizes
    ]


def check_call(op, kwargs, function, wanted=None):
    torch.manual_seed(0)
    expected = Expected(op, kwargs, TORCH.next_seed(CPU)[0].numpy())
    wanted = differentiable(op, kwargs) if wanted is None else wanted
    given = tensors(kwargs, wanted)
    torch.manual_seed(0)
    result = function(**given)
    assert isinstance(result, list) == isinstance(expected.result, list)
    outputs = listed(result)
    for index, (found, truth) in enumerate(zip(outputs, expected.outputs, strict=True)):
        assert_same(found, truth, to_array, torch.Tensor)
        if found is not None:
            assert found.requires_grad == (bool(wanted) and index in expected.output_grads)
    if wanted:
        grads = expected.output_grads
        torch.autograd.backward([outputs[i] for i in grads], [*map(to_tensor, grads.values())])
    for name, truth in expected.grads.items():
        assert_same(given[name].grad, truth if name in wanted else None, to_array, torch.Tensor)

"""Random inputs, and their passage between NumPy, CuPy and PyTorch."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import framework
from benchmarks.timing import Contender, Race
from framework.base.dtypes import BFLOAT16, FLOAT32, FLOATS

_POOL = 2**22 + 15  # odd, so that rows of a larger array do not repeat


@functools.cache
def _normals() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2 * _POOL, FLOAT32)


def normal(shape: tuple[int, ...], dtype: Any, seed: int, scale: float = 1) -> np.ndarray:
    start, size = seed * 104_729 % _POOL, int(np.prod(shape))
    values = (_normals()[start : start + min(size, _POOL)] * FLOAT32.type(scale)).astype(dtype)
    return np.resize(values, shape)


def to_host(array: Any) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy()
    return array.get() if hasattr(array, "__cuda_array_interface__") else np.asarray(array)


def first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What every kind of case has."""

    dtype: str = "float32"
    device: str = "cpu"
    backward: bool = False
    tensors: bool = False  # whether our op is called with PyTorch tensors

    def torch(self, array: np.ndarray) -> torch.Tensor:
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.device)
        return torch.from_numpy(array).to(self.device)

    def native(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if self.tensors:
            return self.torch(value)
        return value if self.device == "cpu" else importlib.import_module("cupy").asarray(value)

    def torch_contender(
        self, function: Any, inputs: list[np.ndarray], grad: np.ndarray, restore: Any = to_host
    ) -> Contender:
        """`function(*tensors)`, with the inputs' gradients if the case has a backward."""
        leaves = [self.torch(array).requires_grad_(self.backward) for array in inputs]
        if not self.backward:
            return Contender(lambda: function(*leaves), lambda out: [restore(out)])
        out_grad = self.torch(grad)

        def call() -> list[torch.Tensor]:
            out = function(*leaves)
            return [out, *torch.autograd.grad(out, leaves, out_grad)]

        return Contender(call, lambda results: [restore(result) for result in results])

    def our_contender(
        self, op: Any, inputs: dict[str, np.ndarray], grad: np.ndarray, **options: Any
    ) -> Contender:
        options = {name: self.native(value) for name, value in options.items()}
        kwargs = {name: self.native(array) for name, array in inputs.items()} | options
        if not self.backward:
            return Contender(functools.partial(op, **kwargs), lambda out: [to_host(first(out))])
        out_grad, names = self.native(grad), list(inputs)

        if self.tensors:
            leaves = [kwargs[name].requires_grad_() for name in names]
            forward = functools.partial(op, **kwargs)

        def with_autograd() -> list[Any]:
            out = first(forward())
            return [out, *torch.autograd.grad(out, leaves, out_grad)]

        def with_vjp() -> list[Any]:
            out, pullback = framework.vjp(op, **kwargs)
            return [first(out), *pullback(out_grad, names).values()]

        call = with_autograd if self.tensors else with_vjp
        return Contender(call, lambda results: [to_host(result) for result in results])

    def race_of(self, ours: Contender, peers: dict[str, Contender], **figures: Any) -> Race:
        race = Race(ours, peers, next(d for d in FLOATS if d.name == self.dtype), **figures)
        if self.device == "cuda":
            race.wait = torch.cuda.synchronize
        return race

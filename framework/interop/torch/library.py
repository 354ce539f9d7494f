"""Calls with PyTorch tensors. Plain eager ones go straight to the kernels."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

from framework.base.dtypes import DType, Tensor
from framework.base.registry import Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.autocast import autocast
from framework.interop.library import Library, Result
from framework.interop.tape import Tape, refuse_inplace, tensor_positions
from framework.interop.torch import cuda, views
from framework.interop.torch.autograd import Recorded
from framework.interop.torch.tensors import PLAIN_TYPES, Tensors, random_state

_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active


def _cast(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    return tensor.to(views.TORCH_DTYPES[dtype])


class TorchLibrary(Library):
    kind = "a PyTorch tensor"
    tensor_type = torch.Tensor
    replayable: Tensors = Tensors()
    to_array = staticmethod(views.to_array)

    def from_array(self, array: Tensor, like: Tensor) -> Tensor:
        return views.to_tensor(array)

    def draw_seed(self, like: Tensor) -> Tensor:
        return views.to_array(random_state(like.device))

    def mark_written(self, tensor: Tensor) -> None:
        torch.autograd.graph.increment_version(tensor)

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def meta(self, tensor: Tensor) -> MetaTensor:
        """A symbolic size is unknown."""
        sizes = [size if isinstance(size, int) else None for size in tensor.shape]
        return MetaTensor(sizes, views.numpy_dtype(tensor))

    def converted(self, op: Op, args: Sequence[Any], convert: Callable[[Tensor], Any]) -> list[Any]:
        for position in op.forward_positions.written:
            tensor = args[position]
            if isinstance(tensor, torch.Tensor) and (tensor.is_neg() or tensor._is_zerotensor()):
                raise TypeError(
                    f"{op.name}: {op.args[position].name} is a lazily negated or zero tensor, "
                    "whose memory does not hold its values; write into its clone()"
                )
        return super().converted(op, args, convert)

    def run(self, like: Tensor, function: Callable[[], Result]) -> Result:
        with cuda.allocating_from_torch(like.device) if like.is_cuda else nullcontext():
            return self.replayable.run(like, function)

    def autocast(self, op: Op, args: list[Any]) -> list[Any]:
        device = args[op.lead].device.type
        if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
            return args
        return autocast(self, op, args, views.NUMPY_DTYPES[torch.get_autocast_dtype(device)], _cast)

    def call(self, op: Op, args: list[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            import framework.interop.torch.dynamo as dynamo

            return dynamo.call(op, args)
        if op.unpack is not None:
            args = op.unpacked(args)
        # A tracer or a mode must see the call, which it can only do as a custom op.
        wants_gradient, is_plain = False, not (_modes() or _is_transformed() or _is_tracing())
        for position in op.tensor_positions:
            if (value := args[position]) is None:
                continue
            if type(value) in PLAIN_TYPES and not value.is_meta:
                wants_gradient = wants_gradient or value.requires_grad
            elif isinstance(value, torch.Tensor):
                is_plain = False
        if forward_ad._current_level >= 0:
            self._refuse_tangents(op, args)
        if not is_plain:
            import framework.interop.torch.custom_ops as custom_ops

            return custom_ops.custom_op(op).call(args)
        if torch._C._is_any_autocast_enabled():
            args = self.autocast(op, args)
        if not (wants_gradient and torch.is_grad_enabled()):
            plan, outputs = self.forward(op, args)
            return op.result(outputs, plan.returned)
        refuse_inplace(op)
        tape = Tape(self, op, args)
        return tape.result(Recorded.apply(tape, *[args[position] for position in tape.inputs]))

    def _refuse_tangents(self, op: Op, args: list[Any]) -> None:
        for position in tensor_positions(self, op, args):
            if forward_ad.unpack_dual(args[position]).tangent is not None:
                raise NotImplementedError(f"{op.name}: there is no forward-mode derivative")


TORCH = TorchLibrary()

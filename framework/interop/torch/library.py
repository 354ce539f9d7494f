"""Calls with PyTorch tensors. Plain eager ones go straight to the kernels."""

from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from framework.base.registry import Op
from framework.interop.tape import Tape, refuse_inplace
from framework.interop.torch.adapter import PLAIN_TYPES, TorchAdapter
from framework.interop.torch.autograd import Recorded
from framework.interop.torch.custom_ops import custom_op
from framework.interop.torch.transforms import may_have_tangents
from framework.runtime.adapter import BY_TYPE

_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active


class TorchLibrary(TorchAdapter):
    def call(self, op: Op, args: list[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            import framework.interop.torch.dynamo as dynamo  # it loads the compiler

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
        if not is_plain or (forward_ad._current_level >= 0 and may_have_tangents(args)):
            return custom_op(op).call(args)
        if profiler._is_profiler_enabled:
            with profiler.record_function(f"framework::{op.name}"):
                return self._eager(op, args, wants_gradient)
        return self._eager(op, args, wants_gradient)

    def _eager(self, op: Op, args: list[Any], wants_gradient: bool) -> Any:
        if torch._C._is_any_autocast_enabled():
            args = self.autocast(op, args)
        if not (wants_gradient and torch.is_grad_enabled()):
            return self.result(op, args)
        refuse_inplace(op)
        tape = Tape(self, op, args)
        return tape.result(Recorded.apply(tape, *[args[position] for position in tape.inputs]))

    def call_with_lists(self, op: Op, args: list[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the graph's node takes the lists as they are
            return self.call(op, args)
        return super().call_with_lists(op, args)


TORCH = BY_TYPE[torch.Tensor] = TorchLibrary()

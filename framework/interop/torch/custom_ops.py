"""Each op as a pair of PyTorch custom ops, for compilers, tracers and fake tensors.

The forward op returns the outputs that it allocates, and then the backend that it selected.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from framework.base.registry import FIXED_SEED_ARG, SEED_OUTPUT, Op
from framework.interop.tape import NO_SECOND_DERIVATIVE, refuse_inplace, tensor_positions
from framework.interop.torch import schema, shapes, transforms
from framework.interop.torch.library import TORCH
from framework.runtime.autodiff import has_gradient
from framework.runtime.selection import BACKENDS, sdpa_kernel

# A replayed graph would skip the choice of backend and the checks of host indices.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_taken_names: set[str] = set()


def _unused_name(op: Op) -> str:
    module = op.function.__module__
    name = op.name if module == "framework.ops" else re.sub(r"\W", "_", f"{module}_{op.name}")
    # A module that is imported again declares its ops again.
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name not in _taken_names)
    _taken_names.update((name, f"{name}_grad"))
    return f"framework::{name}"


def _standard(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy gives an empty array other strides than a fake tensor has."""
    return tensor if tensor.numel() else tensor.new_empty(tensor.shape)


def _check_devices(op: Op, args: Sequence[Any]) -> None:
    """PyTorch would give a call with any meta tensor to the fake kernel, and so return garbage."""
    home = args[op.lead].device
    for position in tensor_positions(TORCH, op, args):
        arg, device = op.args[position], args[position].device
        if device != home and not (arg.type == "IntArray" and device.type == "cpu"):
            raise TypeError(
                f"{op.name}: {arg.name} is on {device} but {op.data_type} is on {home}; "
                "expected one device"
            )


class CustomOp:
    def __init__(self, op: Op) -> None:
        self.op, self.count = op, len(op.args)
        self.allocated = [output for output in op.outputs if not output.inplace]
        written = [output.inplace for output in op.outputs if output.inplace]
        name, parameters = _unused_name(op), schema.parameters(op)
        results = ", ".join(["Tensor"] * (len(self.allocated) + 1))
        self.forward = torch.library.custom_op(
            name,
            self._run,
            mutates_args=written,
            schema=f"({parameters}, Tensor? random_state_, bool for_backward_) -> ({results})",
            tags=_TAGS,
        )
        self.forward.register_fake(self._fake)
        if written:
            return
        self.forward.register_autograd(self._differentiate, setup_context=self._save)
        self.backward = torch.library.custom_op(
            f"{name}_grad",
            self._run_backward,
            mutates_args=(),
            schema=f"({parameters}, Tensor? random_state_, bool for_backward_, "
            "Tensor[] results_, Tensor?[] grads_, int[] wrt_) -> Tensor[]",
            tags=_TAGS,
        )
        self.backward.register_fake(self._fake_backward)
        self.backward.register_autograd(self._refuse_second_derivative)

    def arguments(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The forward op's arguments, from one value for each of `op.args`."""
        op = self.op
        TORCH.converted(op, args, TORCH.meta)  # refuses other kinds of tensor
        args = schema.decode(op, schema.encode(op, args))
        _check_devices(op, args)
        for output in op.outputs:
            if output.inplace:
                shapes.fix_offset(args[op.position[output.inplace]])
        values = schema.encode(op, TORCH.autocast(op, args))
        wants_gradient = torch.is_grad_enabled() and any(
            values[position].requires_grad for position in tensor_positions(TORCH, op, values)
        )
        if torch.is_grad_enabled():
            for position in tensor_positions(TORCH, op, values):
                transforms.refuse_func_grad(op, values[position])
        if wants_gradient:
            refuse_inplace(op)
        # Drawn outside the op, which is then a pure function that a compiler may run again.
        metas = shapes.checked_outputs(op, schema.decode(op, values))
        is_fixed = FIXED_SEED_ARG in op.position and values[op.position[FIXED_SEED_ARG]] is not None
        needs_seed = metas.get(SEED_OUTPUT) is not None and not is_fixed
        seed = transforms.repeatable_state(values[op.lead].device) if needs_seed else None
        return *values, seed, wants_gradient

    def call(self, args: Sequence[Any]) -> Any:
        """The public function's result, from one value for each of `op.args`."""
        op, values = self.op, self.arguments(args)
        results = self.forward(*values)
        args = schema.decode(op, values[: self.count])
        names, outputs = self._names(args, for_backward=False), []
        for output in op.outputs:
            if output.inplace:
                outputs.append(args[op.position[output.inplace]])
            else:
                outputs.append(
                    results[self.allocated.index(output)] if output.name in names else None
                )
        return op.result(outputs, op.returned_positions(args))

    def _names(self, args: Sequence[Any], for_backward: bool) -> set[str]:
        """The outputs that a call allocates. An empty tensor stands in for each other one."""
        metas, returned = shapes.checked_outputs(self.op, args), self.op.returned_positions(args)
        return {
            output.name
            for index, output in enumerate(self.op.outputs)
            if metas[output.name] is not None
            and (index in returned or (for_backward and output.intermediate))
        }

    def _run(self, *values: Any) -> Any:
        op, (seed, for_backward) = self.op, values[self.count :]
        args = schema.decode(op, values[: self.count])
        plan, outputs = TORCH.forward(op, args, for_backward, seed, repeatable=True)
        like, results = args[op.lead], []
        for index, (output, tensor) in enumerate(zip(op.outputs, outputs, strict=True)):
            if not output.inplace:
                is_kept = tensor is not None and (index in plan.returned or for_backward)
                results.append(_standard(tensor) if is_kept else like.new_empty(0))
        backend = torch.tensor(BACKENDS.index(plan.backend), device="cpu")
        return (*results, backend) if results else backend

    def _fake(self, *values: Any) -> Any:
        op, args = self.op, schema.decode(self.op, values[: self.count])
        like, names = args[op.lead], self._names(args, values[-1])
        layouts = shapes.output_layouts(op, args, names)
        results = [
            like.new_empty(layouts[output.name][0], dtype=layouts[output.name][1])
            if output.name in names
            else like.new_empty(0)
            for output in self.allocated
        ]
        backend = like.new_empty((), dtype=torch.int64, device="cpu")
        return (*results, backend) if results else backend

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        op = self.op
        seed, ctx.for_backward = inputs[self.count :]
        ctx.positions = tensor_positions(TORCH, op, inputs)
        ctx.values = [None if isinstance(x, torch.Tensor) else x for x in inputs[: self.count]]
        if op.backward is not None:
            names = self._names(schema.decode(op, inputs[: self.count]), for_backward=False)
            ctx.mark_non_differentiable(
                *(
                    tensor
                    for out, tensor in zip(op.outputs, output, strict=False)
                    if not (out.name in names and has_gradient(op, out.name))
                )
            )
        ctx.set_materialize_grads(False)
        tensors = (inputs[position] for position in ctx.positions)
        ctx.save_for_backward(None if ctx.for_backward else seed, *tensors, *output)

    def _differentiate(self, ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        values, (seed, *saved) = list(ctx.values), ctx.saved_tensors
        for position, tensor in zip(ctx.positions, saved, strict=False):
            values[position] = tensor
        wrt = [position for position in ctx.positions if ctx.needs_input_grad[position]]
        results = saved[len(ctx.positions) :]
        found = self.backward(*values, seed, ctx.for_backward, results, grads[:-1], wrt)
        by_position = dict(zip(wrt, found, strict=True))
        return tuple(by_position.get(position) for position in range(self.count + 2))

    def _run_backward(self, *values: Any) -> list[torch.Tensor]:
        op, (seed, for_backward, (*results, backend), grads, wrt) = self.op, values[self.count :]
        if not for_backward:  # under `vmap`, or in a graph that was recorded without gradients
            with sdpa_kernel(BACKENDS[int(backend)]):
                *results, _ = self._run(*values[: self.count], seed, True)
        args = schema.decode(op, values[: self.count])
        known = [*args, *results]
        known += [
            grad if has_gradient(op, output.name) else None
            for output, grad in zip(op.outputs, grads, strict=True)
        ]
        names = tuple(op.args[position].name for position in wrt)
        found = TORCH.backward(op, known, BACKENDS[int(backend)], names, skip_unused=True)
        return [
            _standard(found[name])
            if name in found
            else args[position].new_zeros(args[position].shape)
            for name, position in zip(names, wrt, strict=True)
        ]

    def _fake_backward(self, *values: Any) -> list[torch.Tensor]:
        return [values[position].new_empty(values[position].shape) for position in values[-1]]

    def _refuse_second_derivative(self, ctx: Any, *grads: Any) -> None:
        raise RuntimeError(NO_SECOND_DERIVATIVE.format(self.op.name))


custom_op = functools.cache(CustomOp)

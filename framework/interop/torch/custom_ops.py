"""Each op as a pair of PyTorch custom ops, for compilers, tracers and fake tensors.

The forward op returns the outputs that it allocates, and then the number of its plan's policy.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from framework.base.registry import FIXED_SEED_ARG, HOST_TYPES, SEED_OUTPUT, Op
from framework.interop.tape import NO_SECOND_DERIVATIVE, refuse_inplace, tensor_positions
from framework.interop.torch import flops, schema, shapes, transforms
from framework.interop.torch.adapter import ADAPTER, refuse_lazy, repeatable_state
from framework.runtime.autodiff import has_gradient, is_read_by_backward
from framework.runtime.lists import FlatOp, flat_op, flattened
from framework.runtime.selection import BACKENDS, PRECISIONS, Policy, policy_of, under

# A replayed graph would skip the choice of backend and the checks of host indices.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_POLICIES = [policy_of((backend,), level) for level in PRECISIONS for backend in BACKENDS]
_taken_names: set[str] = set()


def _unused_name(op: Op) -> str:
    module = op.function.__module__
    name = op.name if module == "framework.ops" else re.sub(r"\W", "_", f"{module}_{op.name}")
    # A module that is imported again declares its ops again.
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if name not in _taken_names)
    _taken_names.update((name, f"{name}_grad", *[f"{name}_written"] * op.has_lists))
    return f"framework::{name}"


def _number(policy: Policy) -> torch.Tensor:
    return torch.tensor(_POLICIES.index(policy), device="cpu")


def _standard(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy gives an empty array other strides than a fake tensor has."""
    return tensor if tensor.numel() else tensor.new_empty(tensor.shape)


def _check_devices(op: Op, args: Sequence[Any]) -> None:
    """PyTorch would give a call with any meta tensor to the fake kernel, and so return garbage."""
    home = args[op.lead].device
    for position in tensor_positions(ADAPTER, op, args):
        arg, device = op.args[position], args[position].device
        if device != home and not (arg.type in HOST_TYPES and device.type == "cpu"):
            raise TypeError(
                f"{op.name}: {arg.name} is on {device} but {op.data_type} is on {home}; "
                "expected one device"
            )


def _refuse_second_derivative(op: Op, ctx: Any, *grads: Any) -> None:
    raise RuntimeError(NO_SECOND_DERIVATIVE.format(op.name))


class CustomOp:
    def __init__(self, op: Op) -> None:
        self.op, self.count = op, len(op.args)
        self.allocated = [output for output in op.outputs if not output.inplace]
        self._register(op)

    def _register(self, op: Op) -> None:
        written = [*(output.inplace for output in op.outputs if output.inplace), *op.may_write]
        name, parameters = _unused_name(op), schema.parameters(op, op.args)
        results = ", ".join(["Tensor"] * (len(self.allocated) + 1))
        self.forward = torch.library.custom_op(
            name,
            self._run,
            mutates_args=written,
            schema=f"({parameters}, Tensor? random_state_, bool for_backward_) -> ({results})",
            tags=_TAGS,
        )
        self.forward.register_fake(self._fake)
        flops.register(name, self._flops)
        if written:
            return
        self.forward.register_autograd(self._differentiate, setup_context=self.save)
        self.backward = torch.library.custom_op(
            f"{name}_grad",
            self._run_backward,
            mutates_args=(),
            schema=f"({parameters}, Tensor? random_state_, bool for_backward_, "
            "Tensor[] results_, Tensor?[] grads_, int[] wrt_) -> Tensor[]",
            tags=_TAGS,
        )
        self.backward.register_fake(self._fake_backward)
        flops.register(f"{name}_grad", self._flops)
        self.backward.register_autograd(functools.partial(_refuse_second_derivative, op))

    def arguments(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The forward op's arguments, from one value for each of `op.args`."""
        op = self.op
        ADAPTER.converted(op, args, ADAPTER.meta)  # refuses other kinds of tensor
        args = schema.decode(op, schema.encode(op, args))
        _check_devices(op, args)
        for position in op.forward_positions.written:
            if args[position] is not None:
                ADAPTER.admit(op, position, args[position], refuse_lazy)
                shapes.fix_offset(args[position])
        values = schema.encode(op, ADAPTER.autocast(op, args))
        wants_gradient = torch.is_grad_enabled() and any(
            transforms.wants_gradient(values[p]) for p in tensor_positions(ADAPTER, op, values)
        )
        if wants_gradient:
            refuse_inplace(op)
        # Drawn outside the op, which is then a pure function that a compiler may run again.
        metas = shapes.checked_outputs(op, schema.decode(op, values))
        is_fixed = FIXED_SEED_ARG in op.position and values[op.position[FIXED_SEED_ARG]] is not None
        needs_seed = metas.get(SEED_OUTPUT) is not None and not is_fixed
        seed = repeatable_state(values[op.lead].device, wants_gradient) if needs_seed else None
        return *values, seed, wants_gradient

    def call(self, args: Sequence[Any]) -> Any:
        """The public function's result, from one value for each of `op.args`."""
        op, values = self.op, self.arguments(args)
        results = transforms.forward(self, values)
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
        plan, outputs = ADAPTER.forward(op, args, for_backward, seed, repeatable=True)
        like, results = args[op.lead], []
        for index, (output, tensor) in enumerate(zip(op.outputs, outputs, strict=True)):
            if not output.inplace:
                is_kept = tensor is not None and (index in plan.returned or for_backward)
                results.append(_standard(tensor) if is_kept else like.new_empty(0))
        policy = _number(plan.policy)
        return (*results, policy) if results else policy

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
        policy = like.new_empty((), dtype=torch.int64, device="cpu")
        return (*results, policy) if results else policy

    def _flops(self, *values: Any) -> int:
        seed, _, *of_backward = values[self.count :]
        args = schema.decode(self.op, values[: self.count])
        return flops.count(self.op, [*args, seed], is_backward=bool(of_backward))

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        op = self.op
        seed, ctx.for_backward = inputs[self.count :]
        ctx.positions = tensor_positions(ADAPTER, op, inputs)
        ctx.values = [None if isinstance(x, torch.Tensor) else x for x in inputs[: self.count]]
        args = schema.decode(op, inputs[: self.count])
        if op.backward is not None:
            names = self._names(args, for_backward=False)
            ctx.mark_non_differentiable(
                *(
                    tensor
                    for out, tensor in zip(op.outputs, output, strict=False)
                    if not (out.name in names and has_gradient(op, out.name))
                )
            )
        ctx.set_materialize_grads(False)
        ctx.made = self._names(args, ctx.for_backward)
        tensors = (inputs[position] for position in ctx.positions)
        ctx.save_for_backward(None if ctx.for_backward else seed, *tensors, *output)

    def _differentiate(self, ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        found = self.gradients(ctx, grads, ctx.needs_input_grad)
        return tuple(found.get(position) for position in range(self.count + 2))

    def gradients(self, ctx: Any, grads: Sequence[Any], is_needed: Any) -> dict[int, torch.Tensor]:
        """By position among the arguments, as `is_needed` is."""
        values, (seed, *saved) = list(ctx.values), ctx.saved_tensors
        for position, tensor in zip(ctx.positions, saved, strict=False):
            values[position] = tensor
        wrt = [position for position in ctx.positions if is_needed[position]]
        *results, policy = saved[len(ctx.positions) :]
        for output, tensor in zip(self.op.outputs, results, strict=True):
            values.append(tensor if output.name in ctx.made else None)
        pull = transforms.Pull(self, wrt, ctx.for_backward)
        return pull.by_position([*values, *grads[:-1], policy, seed])

    def eager_gradients(self, known: Sequence[Any], policy: Policy, wrt: list[int]) -> Any:
        """For a call that ran eagerly. `known` has its arguments, outputs and their gradients."""
        values = [*schema.encode(self.op, known[: self.count]), *known[self.count :]]
        return transforms.Pull(self, wrt, True).by_position([*values, _number(policy), None])

    def _run_backward(self, *values: Any) -> list[torch.Tensor]:
        op, (seed, for_backward, (*results, number), grads, wrt) = self.op, values[self.count :]
        policy = _POLICIES[int(number)]
        if not for_backward:  # in a graph that was recorded without gradients
            with under(policy.backends, policy.precision):
                *results, _ = self._run(*values[: self.count], seed, True)
        args = schema.decode(op, values[: self.count])
        known = args + [
            tensor if is_read_by_backward(op, output.name) else None
            for output, tensor in zip(op.outputs, results, strict=True)
        ]
        known += [
            grad if has_gradient(op, output.name) else None
            for output, grad in zip(op.outputs, grads, strict=True)
        ]
        names = tuple(op.args[position].name for position in wrt)
        found = ADAPTER.backward(op, known, policy, names, skip_unused=True)
        return [
            _standard(found[name])
            if name in found
            else args[position].new_zeros(args[position].shape)
            for name, position in zip(names, wrt, strict=True)
        ]

    def _fake_backward(self, *values: Any) -> list[torch.Tensor]:
        return [values[position].new_empty(values[position].shape) for position in values[-1]]


class _FlatCall(CustomOp):
    """One set of lengths of an op with lists. It registers nothing, and calls that op's own."""

    op: FlatOp

    def _register(self, op: Op) -> None:
        self.forward, self.backward = self._forward, self._backward

    def _packed(self, values: Sequence[Any]) -> tuple[Any, ...]:
        op, given = self.op, tensor_positions(ADAPTER, self.op, values)
        written = set(op.forward_positions.written)
        reads, writes = [p for p in given if p not in written], [p for p in given if p in written]
        return (
            *([values[position] for position in some] for some in (reads, writes)),
            reads + writes,
            [-1 if length is None else length for length in op.lengths],
            *(values[position] for position, _ in op.attributes),
            *values[self.count :],
        )

    def _forward(self, *values: Any) -> Any:
        custom, (read, written, *rest) = _registered(self.op.source), self._packed(values)
        if not self.op.forward_positions.written:
            return custom.forward(read, written, *rest)
        # PyTorch compiles no op that both writes and returns a list, so results are written too.
        results = self._fake(*values) if self.allocated else ()
        custom.writer(read, [*written, *results[:-1]], *rest)
        return results

    def _backward(self, *values: Any) -> Any:
        return _registered(self.op.source).backward(*self._packed(values))


class ListCustomOp:
    """A schema has at most 64 arguments, so an op with lists passes all of its tensors in lists."""

    def __init__(self, op: Op) -> None:
        self.op, name = op, _unused_name(op)
        attributes = schema.parameters(op, (arg for _, arg in op.attributes))
        common = ", ".join(filter(None, ("int[] positions_, int[] lengths_", attributes)))
        common += ", Tensor? random_state_, bool for_backward_"

        def define(suffix: str, run: Any, fake: Any, rest: str, written: str = "") -> Any:
            text = f"(Tensor[] read_, Tensor{written}[] written_, {common}{rest}"
            mutated = ["written_"] if written else []
            custom = torch.library.custom_op(
                name + suffix, run, mutates_args=mutated, schema=text, tags=_TAGS
            )
            custom.register_fake(fake)
            flops.register(name + suffix, lambda *packed: CustomOp._flops(*self._unpacked(*packed)))
            return custom

        def listing(method: Any) -> Any:
            return lambda *packed: list(method(*self._unpacked(*packed)))

        self.forward = define("", listing(CustomOp._run), listing(CustomOp._fake), ") -> Tensor[]")
        self.forward.register_autograd(self._differentiate, setup_context=self._save)
        self.backward = define(
            "_grad",
            *(listing(CustomOp._run_backward), listing(CustomOp._fake_backward)),
            ", Tensor[] results_, Tensor?[] grads_, int[] wrt_) -> Tensor[]",
        )
        self.backward.register_autograd(functools.partial(_refuse_second_derivative, op))
        if op.forward_positions.written:
            self.writer = define("_written", self._write, lambda *_: None, ") -> ()", "(a!)")

    def _unpacked(
        self, read: Any, written: Any, positions: Any, lengths: Any, *rest: Any
    ) -> tuple[Any, ...]:
        """A `_FlatCall`, and then the values that it packed."""
        op = flat_op(self.op, tuple(None if length < 0 else length for length in lengths))
        values = dict(zip(positions, [*read, *written], strict=False))
        values.update(zip((position for position, _ in op.attributes), rest, strict=False))
        return _FlatCall(op), *map(values.get, range(len(op.args))), *rest[len(op.attributes) :]

    def _write(self, read: Any, written: Any, positions: Any, *rest: Any) -> None:
        call, *values = self._unpacked(read, written, positions, *rest)
        results = call._run(*values)
        for index, target in enumerate(written[len(positions) - len(read) :]):
            target.copy_(results[index])

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        ctx.call, *values = self._unpacked(*inputs)
        ctx.call.save(ctx, values, output)

    def _differentiate(self, ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
        read, *rest = ctx.needs_input_grad
        found = ctx.call.gradients(ctx, grads, dict(zip(ctx.positions, read, strict=True)))
        # To PyTorch, any empty list is one of tensors.
        return [*map(found.get, ctx.positions)], *([] if x == [] else None for x in rest)

    def call(self, args: Sequence[Any]) -> Any:
        op, values = flattened(self.op, list(args))
        return _FlatCall(op).call(values)


@functools.cache
def _registered(op: Op) -> Any:
    return ListCustomOp(op) if op.has_lists else CustomOp(op)


def custom_op(op: Op) -> Any:
    return _FlatCall(op) if op.members else _registered(op)

"""Everything about a call that follows from its shapes, dtypes and attributes alone."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from framework.base.devices import CPU, Device
from framework.base.registry import (
    HOST_TYPES,
    SEED_OUTPUT,
    TENSOR_TYPES,
    Backward,
    Op,
    Output,
    resolve,
)
from framework.base.view import home_of
from framework.infermeta.meta_tensor import MetaTensor
from framework.kernels.program import Allocation
from framework.runtime.arguments import admit_attribute, admit_tensor, naming
from framework.runtime.lists import declared, grouped, spread
from framework.runtime.selection import Policy, Selection, policy_of, select

# How to get an output: allocate it, take the argument at this position, or leave it out.
Recipe = Allocation | int | None


class Plan(NamedTuple):
    device: Device
    selection: Selection
    metas: dict[str, Any]  # each argument and output by name, with tensors as MetaTensor
    recipes: tuple[Recipe, ...]
    has_work: bool  # False when every output is empty
    made: tuple[int, ...]  # the outputs that have a recipe
    returned: tuple[int, ...]
    policy: Policy  # the backend that was chosen and the precision, which backward keeps

    @property
    def backend(self) -> str:
        return self.selection.backend


def infer(op: Op, args: Sequence[Any]) -> dict[str, Any]:
    """Check a call without its data. Gives each argument and output by name."""
    metas = {}
    with naming(op):
        for arg, value in zip(op.args, args, strict=True):
            if arg.type not in TENSOR_TYPES:
                value = admit_attribute(arg, value)
            elif not isinstance(value, MetaTensor) and not (value is None and arg.optional):
                value = MetaTensor.of(admit_tensor(arg, value))
            metas[arg.name] = value
        function, values = resolve(op.infer_meta.path), grouped(op, metas)
        if op.variant is None:
            outputs = function(*(values[name] for name in op.infer_meta.params))
        else:
            by_name = function(op.variant, **{name: values[name] for name in op.infer_meta.params})
            outputs = tuple(by_name[name] for name in declared(op.names[len(op.args) :]))
    return metas | name_outputs(op, op.infer_meta.path, op.outputs, outputs)


def name_outputs(op: Op, path: str, outputs: Sequence[Output], metas: Any) -> dict[str, Any]:
    """`metas` has a value for each output, but a lone output may come bare, even a list."""
    names = declared(output.name for output in outputs)
    if not isinstance(metas, tuple | list) or (
        len(names) == 1
        and names[0] in op.members
        and (len(metas) != 1 or isinstance(metas[0], MetaTensor))
    ):
        metas = (metas,)
    named = spread(op, dict(zip(names, metas, strict=False)))
    if len(metas) != len(names) or not all(
        isinstance(x, MetaTensor | None) for x in named.values()
    ):
        raise TypeError(f"{path} must return {len(names)} MetaTensor(s), got {metas!r}")
    return {output.name: named[output.name] for output in outputs}


def common_device(op: Op, args: Sequence[Any]) -> Device:
    """The tensors' device. Index arrays may also stay on the host."""
    first: tuple[str, Device] | None = None
    for position in op.tensor_positions:
        arg, value = op.args[position], args[position]
        if value is None or isinstance(value, MetaTensor):
            continue
        device = home_of(admit_tensor(arg, value))
        first = first or (arg.name, device)
        if device != first[1] and not (arg.type in HOST_TYPES and device is CPU):
            raise TypeError(
                f"{op.name}: {arg.name} is on {device} but {first[0]} is on {first[1]}; "
                "expected one device"
            )
    return CPU if first is None else first[1]


def backward_of(op: Op) -> Backward:
    if op.backward is None:
        raise ValueError(f"{op.name}: the op declares no backward, so it has no gradients")
    return op.backward


def differentiable(op: Op) -> list[str]:
    """The arguments that have a gradient in some call."""
    return [output.name.removesuffix("_grad") for output in backward_of(op).outputs]


@functools.lru_cache(maxsize=1024)
def constants(op: Op) -> frozenset[str]:
    """Tensors that get no gradient even if they want one, as rotary tables do in Paddle.

    Scales are not among them: a learned one is refused, rather than left untrained.
    """
    tensors = frozenset(arg.name for arg in op.args if arg.type == "Tensor")
    return tensors.difference(differentiable(op))


def gradient_metas(op: Op, metas: Mapping[str, Any]) -> dict[str, Any]:
    """The shape and dtype of each gradient that this call has, by argument name."""
    backward = backward_of(op)
    path, params = backward.infer_meta
    with naming(op):
        inferred = resolve(path)(*map(grouped(op, metas).__getitem__, params))
    metas = name_outputs(op, path, backward.outputs, inferred)
    return {name.removesuffix("_grad"): meta for name, meta in metas.items() if meta is not None}


def choose(op: Op, device: Device, metas: Mapping[str, Any], order: Sequence[str]) -> Selection:
    return select(op, device, metas, [metas["backend"]] if metas.get("backend") else order)


def make_plan(op: Op, args: Sequence[Any], policy: Policy, for_backward: bool) -> Plan:
    metas = infer(op, args)
    device = common_device(op, args)
    selection = choose(op, device, metas, policy.backends)
    checked = [metas[arg.name] for arg in op.args]
    returned = op.returned_positions(checked)

    recipes: list[Recipe] = []
    has_work = False
    for index, output in enumerate(op.outputs):
        meta = metas[output.name]
        is_seed = output.name == SEED_OUTPUT
        if meta is None or not (
            index in returned or is_seed or (for_backward and output.intermediate)
        ):
            recipes.append(None)
            continue
        fresh = Allocation(meta.shape, meta.dtype, output.is_zeroed(metas))
        recipes.append(op.position[output.inplace] if output.inplace else fresh)
        has_work |= index in returned and not is_seed and math.prod(meta.shape) > 0
    made = tuple(index for index, recipe in enumerate(recipes) if recipe is not None)
    kept = policy_of((selection.backend,), policy.precision)
    return Plan(device, selection, metas, tuple(recipes), has_work, made, returned, kept)

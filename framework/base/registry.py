"""What generated code says about each op. `codegen` prints these records from a spec."""

import functools
import operator
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from framework.base.hooks import Variant
from framework.base.shelter import sheltered

ApiFunction = TypeVar("ApiFunction", bound=Callable[..., Any])
HOST_TYPES = ("IntArray", "FloatArray")  # these may be numbers or lists, and may stay on the host
TENSOR_TYPES, TENSOR_LIST = ("Tensor", *HOST_TYPES), "Tensor[]"
# An output of this name is the call's random state. Dispatch fills it before the kernel runs,
# from the argument of the second name if the op has one and it is given.
SEED_OUTPUT, FIXED_SEED_ARG = "seed_offset", "fixed_seed_offset"


@functools.cache
def resolve(path: str) -> Callable[..., Any]:
    """The function `module:function`, which is imported on first use."""
    if path.startswith("framework."):  # an outside module may be the one that is calling
        return sheltered(pkgutil.resolve_name, path)
    return pkgutil.resolve_name(path)


class Arg(NamedTuple):
    name: str
    type: str
    optional: bool = False


class Output(NamedTuple):
    name: str
    intermediate: bool = False  # allocated only for backward, and not returned
    optional: bool = False  # a gradient that is None unless it is wanted
    zeroed: bool | str = False  # or only if this argument is given
    when: str | None = None  # returned only if this argument is neither False nor None
    inplace: str | None = None  # the argument that it is
    size: tuple[int | str, ...] = ()  # a list's length: a sum of numbers and arguments

    def is_zeroed(self, args: Mapping[str, Any]) -> bool:
        return self.zeroed if isinstance(self.zeroed, bool) else args[self.zeroed] is not None


class Function(NamedTuple):
    path: str
    params: tuple[str, ...]


class Kernel(NamedTuple):
    run: str
    devices: tuple[str, ...]
    backends: tuple[str, ...]
    dtypes: tuple[str, ...] = ()  # empty means all
    max_head_size: int | None = None
    min_capability: int | None = None
    builds: bool = False  # it takes a builder first, and views for tensors


class Kernels(NamedTuple):
    """A kernel is called with `params` and then the outputs, or with what `lower` makes of them."""

    choices: tuple[Kernel, ...] | str  # or the built-in op whose kernels are borrowed
    params: tuple[str, ...]
    lower: str | None = None
    calls_ops: bool = False  # the kernel also gets `backend=`, to hand to the ops that it calls
    lower_builds: bool = False


class Backward(NamedTuple):
    name: str
    args: tuple[str, ...]
    outputs: tuple[Output, ...]
    infer_meta: Function
    kernels: Kernels
    optional: tuple[str, ...] = ()  # outputs' gradients that are None, not zeros, if not given


class Unpack(NamedTuple):
    """`func(value of arg)` gives that argument's tensor, then the op's last `count` arguments."""

    arg: str
    func: str
    count: int  # type: ignore[assignment]


class Positions(NamedTuple):
    """Where a call's values may hold tensors. The first of `data` always does."""

    data: tuple[int, ...]
    indices: tuple[int, ...]
    written: tuple[int, ...]
    factors: tuple[int, ...]  # the `FloatArray`s


@dataclass(eq=False)
class Op:
    name: str
    args: tuple[Arg, ...]
    outputs: tuple[Output, ...]
    infer_meta: Function
    kernels: Kernels
    data_type: str
    head_size: tuple[str, ...] = ()  # the tensors whose last axis `max_head_size` limits
    math_only: str | None = None  # an output that only the math backend gives
    growing: tuple[tuple[str, int], ...] = ()  # the tensors, and their axes, along a cache's keys
    checks_growth: bool = False  # whether its lowering checks indices against the true length
    batch_axes: tuple[tuple[str, int], ...] = ()  # from the end; see `interop.batching`
    may_write: tuple[str, ...] = ()  # the `FloatArray`s that some calls fill
    backward: Backward | None = None
    variant: Variant | None = None
    unpack: Unpack | None = None
    returns_list: bool = False
    samples: tuple[dict[str, Any], ...] = ()
    function: Callable[..., Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # A call's values are its arguments followed by its outputs.
        self.names = (*(arg.name for arg in self.args), *(out.name for out in self.outputs))
        self.position = {name: index for index, name in enumerate(self.names)}
        self.tensor_positions = tuple(
            index for index, arg in enumerate(self.args) if arg.type in TENSOR_TYPES
        )
        self.has_lists = any(arg.type == TENSOR_LIST for arg in self.args) or any(
            output.size for output in self.outputs
        )
        self.members: dict[str, tuple[str, ...] | None] = {}  # see `runtime.lists`
        self.attributes = tuple(x for x in enumerate(self.args) if x[1].type not in TENSOR_TYPES)
        places = [position for position, _ in self.attributes]
        self.attributes_in = operator.itemgetter(*places) if len(places) > 1 else tuple
        self.sequences = tuple(
            p for p, arg in self.attributes if arg.type.endswith(("]", "Window"))
        )
        self.grows = tuple((self.position[name], axis) for name, axis in self.growing)
        self.public_outputs = tuple(n for n, out in enumerate(self.outputs) if not out.intermediate)
        self.lead = self.position[self.data_type]
        indices = tuple(p for p in self.tensor_positions if self.args[p].type == "IntArray")
        factors = tuple(p for p in self.tensor_positions if self.args[p].type == "FloatArray")
        others = (p for p in self.tensor_positions if p not in indices + factors)
        data = tuple(dict.fromkeys((self.lead, *others)))
        written = tuple(self.position[output.inplace] for output in self.outputs if output.inplace)
        self.forward_positions = Positions(data, indices, written, factors)
        # Backward's values are the arguments, the outputs, and then the outputs' gradients.
        results = range(len(self.args), len(self.args) + 2 * len(self.outputs))
        self.backward_positions = Positions((*data, *results), indices, (), factors)

    @functools.cached_property
    def _listing(self) -> Callable[..., list[Any]]:
        """The public function, made to return its arguments. `inspect` binds 30 times slower."""
        names = self.function.__globals__ | dict.fromkeys(
            ("_call", "_call_with_lists"), lambda _, args: args
        )
        twin = FunctionType(self.function.__code__, names, argdefs=self.function.__defaults__)
        twin.__kwdefaults__ = self.function.__kwdefaults__
        return twin

    def value_arg(self, position: int) -> Arg:
        """What stands at a position of a call's values, in forward or in backward."""
        if position < len(self.args):
            return self.args[position]
        is_grad, index = divmod(position - len(self.args), len(self.outputs))
        return Arg("the gradient of " * is_grad + self.outputs[index].name, "Tensor")

    def choices(self, backward: bool = False) -> tuple[Kernel, ...]:
        kernels = self.backward.kernels if backward and self.backward else self.kernels
        if isinstance(kernels.choices, str):
            return lookup(kernels.choices).choices(backward)
        return kernels.choices

    def bind(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """A call to the public function as one value for each of `self.args`."""
        return self.unpacked(self._listing(*args, **kwargs))

    def unpacked(self, args: list[Any]) -> list[Any]:
        if self.unpack is not None:
            position = self.position[self.unpack.arg]
            args[position], *parts = resolve(self.unpack.func)(args[position])
            args += parts
        return args

    def returned_positions(self, args: Sequence[Any]) -> tuple[int, ...]:
        """Which outputs the public function returns, given checked arguments."""

        def is_on(name: str) -> bool:
            value = args[self.position[name]]
            return value is not None and value is not False

        return tuple(
            index
            for index, output in enumerate(self.outputs)
            if (is_on(output.when) if output.when else not output.intermediate)
        )

    def result(self, outputs: Sequence[Any], positions: tuple[int, ...]) -> Any:
        if len(positions) == 1:
            return outputs[positions[0]]
        returned = [outputs[position] for position in positions]
        return returned if self.returns_list else tuple(returned)


OPS: dict[str, Op] = {}  # by `module.name`, so that an outside op never shadows another
ON_DECLARED: list[Callable[[Op], object]] = []


def declares(op: Op) -> Callable[[ApiFunction], ApiFunction]:
    def register(function: ApiFunction) -> ApiFunction:
        op.function = function
        function.op = OPS[f"{function.__module__}.{op.name}"] = op  # type: ignore[attr-defined]
        for tell in ON_DECLARED:
            tell(op)
        return function

    return register


def built_in() -> list[Op]:
    return [op for name, op in OPS.items() if name.startswith("framework.ops.")]


def lookup(op: Callable[..., Any] | str | Op) -> Op:
    """The record of a generated function, or of a built-in op given by name."""
    if isinstance(op, str):
        if (found := OPS.get(f"framework.ops.{op}") or OPS.get(op)) is None:
            raise ValueError(f"unknown op {op!r}; expected one of {[o.name for o in built_in()]}")
        return found
    if not isinstance(record := getattr(op, "op", op), Op):
        raise TypeError(f"expected an op such as framework.attention, or its name; got {op!r}")
    return record

"""What a call needs of a tensor library. This class is NumPy's and CuPy's; the others derive."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from framework.base.addresses import data_pointer
from framework.base.devices import CPU, Device, device_of, is_native
from framework.base.dtypes import BYTE, INT64, Tensor, is_float8
from framework.base.libraries import ADAPTERS, DLPACK_ADAPTER_FOR
from framework.base.numbers import coarse_ceiling
from framework.base.registry import HOST_TYPES, Op, Positions, resolve
from framework.base.view import ALIGNMENT, Memory, Slot, View
from framework.infermeta.meta_tensor import MetaTensor
from framework.kernels.cpu.host.limits import get_num_threads
from framework.kernels.cuda.host.context import OnDevice
from framework.kernels.program import MOST_REMEMBERED, Allocation
from framework.runtime import programs, random
from framework.runtime.arguments import admit_tensor, named
from framework.runtime.building import OpBuilder, Request, backward_routine, forward_routine
from framework.runtime.frame import Routine, load
from framework.runtime.lists import LEAST_CEILING, flattened
from framework.runtime.planning import Plan
from framework.runtime.python_steps import mapped
from framework.runtime.selection import Policy, in_force

Result = TypeVar("Result")
Maker = Callable[[], tuple[Tensor, int]]  # gives a new tensor and its address
_MOST_LISTED = 64  # for so few, Python is faster than NumPy's reductions


def bounds_of(indices: np.ndarray, floor: int = 0) -> tuple[int | None, int | None]:
    """`Memory.ceiling` and `Memory.steepest`, as if both measured at least `floor`."""
    size, rise = indices.size, None
    if not size or (size > 1 and size != len(indices)) or indices.dtype.kind not in "iu":
        return None, None
    if size == 1:
        least = most = indices.item()
    elif size <= _MOST_LISTED:
        values = indices.ravel().tolist()
        least, most = min(values), max(values)
        if values[0] == 0 and values == sorted(values):
            rise = max(map(operator.sub, values[1:], values))
    else:
        least, most = int(indices.min()), int(indices.max())
        if indices.flat[0] == 0 and (rises := np.diff(indices.ravel().astype(INT64))).min() >= 0:
            rise = int(rises.max())
    if floor:
        most, rise = max(most, floor), rise and max(rise, floor)
    return (None, None) if least < 0 else (coarse_ceiling(most), rise and coarse_ceiling(rise))


def _cupy_type() -> type | None:
    return getattr(sys.modules.get("cupy"), "ndarray", None)


def _view_of(array: Tensor, name: str, slot: int, known: Sequence[Any] = ()) -> View:
    """`known` has the fields of its `Memory` from `ceiling` on."""
    device = device_of(array)
    misalignment = 0 if device is CPU else array.data.ptr % ALIGNMENT
    memory = Memory(name, Slot(slot), device, True, misalignment, *known)
    return View(memory, tuple(array.shape), tuple(array.strides), array.dtype)


class Adapter:
    """One kind of tensor. `args` is always one value for each of `op.args`."""

    kind = "a NumPy or CuPy array"
    tensor_type: Any = ()
    counts_elements = False  # whether the strides in its layouts do, rather than bytes

    def to_array(self, tensor: Tensor) -> Tensor:
        """A NumPy or CuPy array on the same memory. Raises TypeError if there can be none."""
        return tensor

    def meta(self, tensor: Tensor) -> MetaTensor:
        return MetaTensor.of(self.to_array(tensor))

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return device_of(tensors[0]).xp.concatenate(tensors, axis)

    def mark_written(self, op: Op, position: int, tensor: Tensor) -> None:
        """Tell the library that a kernel is about to write into `tensor`, or refuse that."""
        if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
            raise ValueError(
                f"{op.name}: {op.names[position]} is read-only, but the op writes into it"
            )

    def team(self) -> Any:
        """The library's own threads, if CPU kernels should run on those."""
        return None

    def within(
        self, device: Device, allocates: bool, function: Callable[..., Result], *args: Any
    ) -> Result:
        """Call `function` on the library's current stream. It `allocates` if CuPy may."""
        if device is CPU:
            return function(*args)
        with OnDevice(device.xp.cuda, device.ordinal):
            return function(*args)

    def maker(self, device: Device, allocation: Allocation) -> Maker:
        shape, dtype, zeroed = allocation
        make = device.xp.zeros if zeroed else device.xp.empty
        if device is CPU:
            return lambda: (array := make(shape, dtype), data_pointer(id(array) >> 3))
        if is_float8(dtype):  # which CuPy holds only as a view
            return lambda: (array := make(shape, BYTE).view(dtype), array.data.ptr)
        return lambda: (array := make(shape, dtype), array.data.ptr)

    def next_seed(self, device: Device) -> tuple[Tensor, int]:
        """The next `(seed, offset)`, and its address."""
        seed_offset, address = self.maker(device, Allocation((2,), INT64))()
        random.draw(device, seed_offset)
        return seed_offset, address

    def admit(self, op: Op, position: int, value: Any, convert: Callable[[Tensor], Any]) -> Any:
        """`convert` of a tensor of this library. Index arrays may also be NumPy's, or lists."""
        arg = op.value_arg(position)
        try:
            if not hasattr(value, "__dlpack__"):
                return admit_tensor(arg, value)
            if isinstance(value, self.tensor_type):
                try:
                    return convert(value)
                except TypeError as error:
                    raise TypeError(f"{arg.name} {error}") from None
            other = adapter_of(value)
            is_index = arg.type in HOST_TYPES and isinstance(value, np.ndarray)
            if other.tensor_type is not self.tensor_type and not is_index:
                kind = "a NumPy array" if isinstance(value, np.ndarray) else "a CuPy array"
                call = f"{op.data_type} is {self.kind}"
                raise TypeError(
                    f"{arg.name} is {kind if other is ARRAYS else other.kind}, but "
                    f"{'the call is on NumPy or CuPy arrays' if self is ARRAYS else call}; "
                    "expected one kind of tensor"
                )
            return admit_tensor(arg, value)
        except (ValueError, TypeError) as error:
            raise named(op, error) from None

    def converted(self, op: Op, args: Sequence[Any], convert: Callable[[Tensor], Any]) -> list[Any]:
        """`args` with `convert` applied to each tensor. Lists and `MetaTensor`s stay."""
        values = list(args)
        for position in op.tensor_positions:
            if hasattr(values[position], "__dlpack__"):
                values[position] = self.admit(op, position, values[position], convert)
        return values

    def describe_data(
        self, op: Op, values: list[Any], positions: Sequence[int], key: list[Any]
    ) -> list[int]:
        """Gives the tensors' addresses, and puts their layouts in `key`.

        A layout is a shape, strides, a dtype, and a place, which is None on the host.
        """
        addresses = []
        for position in positions:
            if (array := values[position]) is None:
                continue
            if type(array) is not np.ndarray and type(array) is not _cupy_type():
                array = values[position] = self.admit(op, position, array, self.to_array)
            if type(array) is np.ndarray:
                key[position] = array.shape, array.strides, array.dtype, None
                addresses.append(data_pointer(id(array) >> 3))
            else:
                addresses.append(address := array.data.ptr)
                place = type(array), array.device.id, address % ALIGNMENT
                key[position] = array.shape, array.strides, array.dtype, place
        return addresses

    def is_on_host(self, tensor: Tensor) -> bool:
        return device_of(tensor) is CPU

    def _as_indices(self, tensor: Tensor) -> Tensor:
        """A NumPy array, unless it is on a GPU."""
        return self.to_array(tensor) if self.is_on_host(tensor) else tensor

    def describe_indices(self, op: Op, values: list[Any], position: int, key: list[Any]) -> int:
        """Likewise for an index array. One on the host has bounds after its layout."""
        if type(array := values[position]) is not np.ndarray:
            array = values[position] = self.admit(op, position, array, self._as_indices)
            if type(array) is not np.ndarray:
                return self.describe_data(op, values, (position,), key)[0]
        bounds = bounds_of(array, LEAST_CEILING if op.members else 0)
        key[position] = array.shape, array.strides, array.dtype, None, bounds
        return data_pointer(id(array) >> 3)

    def describe_factors(self, op: Op, values: list[Any], position: int, key: list[Any]) -> int:
        """Likewise for a `FloatArray`. A number becomes an array, so that no key holds it."""
        if not isinstance(value := values[position], self.tensor_type):
            value = values[position] = self.admit(op, position, value, self.to_array)
        return self.owner(value).describe_data(op, values, (position,), key)[0]

    def owner(self, tensor: Tensor) -> "Adapter":
        """NumPy's arrays may stand among any library's tensors."""
        return ARRAYS if type(tensor) is np.ndarray else self

    def request(self, op: Op, values: list[Any], positions: Positions, key: list[Any]) -> Request:
        """For values that have been described in `key`."""
        views = list(values)
        in_order = *positions.data, *positions.indices, *positions.factors
        inputs = tuple(p for p in in_order if values[p] is not None)
        for slot, position in enumerate(inputs):
            array = self.admit(op, position, values[position], self.to_array)
            known = (*key[position][4], array.size <= MOST_REMEMBERED) if key[position][4:] else ()
            views[position] = _view_of(array, op.value_arg(position).name, slot, known)
        team = self.team()
        threads = get_num_threads() if team is None else min(get_num_threads(), team.threads)
        return Request(views, inputs, len(inputs), threads)

    def stride_unit(self, view: View) -> int:
        return view.itemsize if self.counts_elements else 1

    def forward(
        self,
        op: Op,
        args: list[Any],
        for_backward: bool = False,
        seed_offset: Tensor | None = None,
        repeatable: bool = False,
    ) -> tuple[Plan, list[Tensor]]:
        """Run `op` outside autograd, and give all of its outputs, with None for absent ones."""
        positions, values = op.forward_positions, [*args]
        if seed_offset is not None:
            positions = positions._replace(data=(*positions.data, len(values)))
            values.append(seed_offset)
        context = forward_routine, op, in_force.get(), for_backward, repeatable
        return programs.run(self, values, positions, context)

    def backward(
        self,
        op: Op,
        values: list[Any],
        policy: Policy,
        wrt: tuple[str, ...] | None,
        skip_unused: bool = False,
    ) -> dict[str, Tensor]:
        """The gradients by name. `policy` is that of forward's plan; see `backward_routine`."""
        context = backward_routine, op, policy, wrt, skip_unused
        pulled, grads = programs.run(self, values, op.backward_positions, context)
        return dict(zip(pulled.names, grads, strict=True))

    def call(self, op: Op, args: list[Any]) -> Any:
        """The public function's result, from its own arguments."""
        return self.result(op, args if op.unpack is None else op.unpacked(args))

    def result(self, op: Op, args: list[Any]) -> Any:
        """What the public function returns, outside autograd. It may change the list `args`."""
        context = forward_routine, op, in_force.get(), False, False
        plan, outputs = programs.run(self, args, op.forward_positions, context)
        if len(returned := plan.returned) == 1 and not op.members:
            return outputs[returned[0]]
        return op.result(outputs, returned)

    def call_with_lists(self, op: Op, args: list[Any]) -> Any:
        return self.call(*flattened(op, op.unpacked(args)))


ARRAYS = Adapter()
# The adapters that are loaded. `torch.compile` can follow a look-up here, but not an import.
BY_TYPE: dict[type, Adapter] = {np.ndarray: ARRAYS}


class _Absent:
    """The type of the tensors of a library that has not been imported."""


def adapter_of(value: object) -> Adapter:
    """`ARRAYS` for anything that is no other library's tensor."""
    for (module, name), path in ADAPTERS.items():
        if isinstance(value, kind := getattr(sys.modules.get(module), name, _Absent)):
            if kind not in BY_TYPE:
                BY_TYPE[kind] = resolve(path)  # type: ignore[assignment]
            return BY_TYPE[kind]
    if is_native(value):
        return BY_TYPE.setdefault(type(value), ARRAYS)
    if not hasattr(value, "__dlpack__"):
        return ARRAYS
    return resolve(DLPACK_ADAPTER_FOR)(type(value))


def runner_on_arrays(kernel: Callable[..., None], *operands: Any) -> Callable[[], Any]:
    """Build a backend's function, for operands that hold NumPy or CuPy arrays."""
    arrays: list[Tensor] = []

    def as_view(value: Any) -> Any:
        if not is_native(value):
            return value
        arrays.append(value)
        bounds = bounds_of(value) if isinstance(value, np.ndarray) else ()
        return _view_of(value, "an operand", len(arrays) - 1, bounds)

    views = mapped(operands, as_view)
    words = [data_pointer(id(x) >> 3) if isinstance(x, np.ndarray) else x.data.ptr for x in arrays]
    program = OpBuilder(
        device_of(arrays[0]), get_num_threads(), len(arrays), in_force.get().precision
    )
    kernel(program, *views)
    routine = Routine(program.finish(), tuple(range(len(arrays))), (), None, None)
    frame = ARRAYS.within(program.device, False, load, routine, ARRAYS)
    return lambda: ARRAYS.within(program.device, True, frame.run, arrays, [*words])


def run_on_arrays(kernel: Callable[..., None], *operands: Any) -> None:
    runner_on_arrays(kernel, *operands)()

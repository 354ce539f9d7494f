"""What the layers share: parameters, modes, state dicts and gradients."""

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from framework.base.devices import device_of, is_native
from framework.base.dtypes import ACCUMULATOR, FLOATS, DType, Tensor
from framework.runtime import autodiff
from framework.runtime.adapter import ARRAYS


class Slot(NamedTuple):
    """A parameter's place in a layer."""

    shape: tuple[int, ...]
    default: Callable[[tuple[int, ...]], Tensor]
    is_norm: bool = False  # norm parameters stay float32 beside half-type weights


class Call(NamedTuple):
    """What a layer's forward pass asks of an op."""

    op: Callable[..., Any]
    arguments: dict[str, Any]  # all but the parameters
    inputs: dict[str, str]  # the op's name for each tensor argument of `forward`


def _host_array(value: Any) -> np.ndarray:
    """A NumPy, CuPy, Paddle or PyTorch array, or a nested list, on the host."""
    if is_native(value) and not isinstance(value, np.ndarray):
        return value.get()
    if hasattr(value, "detach"):
        # Neither framework can hand NumPy a bfloat16 array.
        is_bfloat16 = str(value.dtype).endswith("bfloat16")
        return (value.float() if is_bfloat16 else value).detach().cpu().numpy()
    return np.asarray(value)


def _fill(parameter: Tensor, value: Tensor) -> None:
    parameter[...] = device_of(parameter).xp.asarray(value)


class Layer:
    """Each parameter is an attribute named like its state key: an array, or None if left out."""

    def __init__(self, dtype: Any) -> None:
        self.training = True
        self.dtype = self._float_dtype(dtype)
        self._slots: dict[str, Slot] = {}

    def _float_dtype(self, dtype: Any) -> DType:
        if (chosen := np.dtype(dtype)) not in FLOATS:
            raise TypeError(
                f"{type(self).__name__}: dtype must be float16, bfloat16, float32 or float64, "
                f"got {chosen}"
            )
        return chosen

    def _stored_dtype(self, slot: Slot) -> DType:
        return ACCUMULATOR[self.dtype] if slot.is_norm else self.dtype

    def _admit(self, name: str, value: Any, slot: Slot) -> np.ndarray:
        """A fresh host array for `slot`."""
        array, label = _host_array(value), f"{type(self).__name__}: {name}"
        if array.dtype not in FLOATS:
            hint = "; for bfloat16 bits, pass it .view(bfloat16)" if array.dtype == "u2" else ""
            raise TypeError(
                f"{label} must be a float array, got {type(value).__name__} of {array.dtype}{hint}"
            )
        if array.shape != slot.shape:
            raise ValueError(f"{label} must have shape {slot.shape}, got {array.shape}")
        return array.astype(self._stored_dtype(slot), order="C")

    def _add_parameter(self, key: str, slot: Slot, attr: Any) -> None:
        """`attr` is None, an array, a function from shape to array, or False to leave it out."""
        name, value = f"{key.lstrip('_')}_attr", None
        if attr is False and key.endswith("weight"):
            raise ValueError(f"{type(self).__name__}: {name} cannot be False; weights are needed")
        if attr is not False:
            source = slot.default if attr is None or attr is True else attr
            value = self._admit(name, source(slot.shape) if callable(source) else source, slot)
            self._slots[key] = slot
        setattr(self, key, value)

    def train(self) -> Self:
        self.training = True
        return self

    def eval(self) -> Self:
        """Turn dropout off."""
        self.training = False
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters under Paddle's keys. These are the layer's own arrays, not copies."""
        return {key: getattr(self, key) for key in self._slots}

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return list(self.state_dict().items())

    def parameters(self) -> list[Tensor]:
        return list(self.state_dict().values())

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in every parameter, cast to the layer's dtype. After an error none has changed."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"{type(self).__name__}: state_dict must be a mapping, "
                f"got {type(state_dict).__name__}"
            )
        missing = [key for key in self._slots if key not in state_dict]
        unexpected = [key for key in state_dict if key not in self._slots]
        if missing or unexpected:
            raise ValueError(
                f"{type(self).__name__}: state_dict must have the keys {list(self._slots)}; "
                f"missing {missing}, unexpected {unexpected}"
            )
        loaded = {key: self._admit(key, state_dict[key], slot) for key, slot in self._slots.items()}
        for key, parameter in self.state_dict().items():
            ARRAYS.within(device_of(parameter), True, _fill, parameter, loaded[key])

    def to(self, device: str | None = None, dtype: Any = None) -> Self:
        """Move the parameters to `"cpu"` or to the current `"gpu"`, or cast them."""
        if device not in (None, "cpu", "gpu", "cuda"):
            raise ValueError(
                f"{type(self).__name__}: device must be 'cpu', 'gpu' or 'cuda', got {device!r}"
            )
        xp = device and importlib.import_module("numpy" if device == "cpu" else "cupy")
        self.dtype = self.dtype if dtype is None else self._float_dtype(dtype)
        for key, parameter in self.state_dict().items():
            host = self._admit(key, parameter, self._slots[key])
            setattr(self, key, (xp or device_of(parameter).xp).asarray(host))
        return self

    def _call(self, *args: Any, **kwargs: Any) -> Call:
        raise NotImplementedError

    def _arguments(self, call: Call) -> dict[str, Any]:
        parameters = {key.lstrip("_"): getattr(self, key) for key in self._slots}
        return {**call.arguments, **parameters, "training": self.training}

    def _run(self, call: Call) -> Any:
        return call.op(**self._arguments(call))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def vjp(self, *args: Any, **kwargs: Any) -> tuple[Any, autodiff.Pullback]:
        """Call the layer, as `framework.vjp` calls an op.

        The pullback names each gradient by its state key, or by its argument of `forward`.
        """
        call = self._call(*args, **kwargs)
        result, op_pullback = autodiff.vjp(call.op, **self._arguments(call))
        names = call.inputs | {key: key.lstrip("_") for key in self._slots}
        ours = {theirs: name for name, theirs in names.items()}

        def pullback(grad: Any, wrt: Collection[str] | None = None) -> dict[str, Tensor]:
            wanted = [wrt] if isinstance(wrt, str) else wrt
            if unknown := [name for name in wanted or () if name not in names]:
                raise ValueError(
                    f"{type(self).__name__}: wrt names {unknown}; expected some of {list(names)}"
                )
            found = op_pullback(grad, None if wanted is None else [names[n] for n in wanted])
            return {ours[name]: gradient for name, gradient in found.items()}

        return result, pullback

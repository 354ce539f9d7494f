"""Checks each argument against its declared type."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from framework.base.devices import is_native
from framework.base.dtypes import FLOAT32, INT64, Tensor
from framework.base.hooks import BadInputError
from framework.base.registry import Arg, Op
from framework.base.view import View
from framework.runtime.selection import backend_name

_LISTED = (list, int, tuple, range, np.integer)
_EXPECTED = {
    "IntArray": "an integer array or list",
    "FloatArray": "a float32 array, a number or a list of numbers",
}


@contextmanager
def naming(op: Op) -> Iterator[None]:
    """Put the op's name in front of a complaint about its arguments."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise named(op, error) from None


def named(op: Op, error: Exception) -> BaseException:
    cause = error.args[0] if isinstance(error, BadInputError) else error
    kind = TypeError if isinstance(cause, TypeError) else ValueError
    return kind(f"{op.name}: {error}").with_traceback(error.__traceback__)


def _describe(value: object) -> str:
    return f"{type(value).__name__} {value!r:.60}"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and type(value) is not bool


def admit_tensor(arg: Arg, value: Any) -> Tensor:
    """`value` as a plain NumPy or CuPy array, without a copy."""
    if arg.type == "IntArray" and isinstance(value, _LISTED):
        try:
            array = np.array(value)
        except ValueError:
            raise ValueError(f"{arg.name} has rows of different lengths; pad them") from None
        return array if array.size else array.astype(INT64)
    if arg.type == "FloatArray" and all(
        map(_is_number, value if isinstance(value, list | tuple) else [value])
    ):
        return np.array(value, FLOAT32)
    if type(value) is View:
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{arg.name} is a masked array; pass its data, and the mask as an argument")
    if is_native(value):
        return np.asarray(value) if isinstance(value, np.ndarray) else value
    raise TypeError(
        f"{arg.name} must be {_EXPECTED.get(arg.type, 'an array')}, got {_describe(value)}"
    )


def _boolean(value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError
    return bool(value)


def _integer(value: Any) -> int:
    if getattr(value, "shape", None) in ((), (1,), [], [1]):
        value = value.item()
    if abs(number := operator.index(value)) > 2**62:
        raise OverflowError
    return number


def _real(value: Any) -> float:
    if isinstance(value, str | bytes) or math.isnan(number := float(value)):
        raise TypeError
    return number + 0.0  # -0.0 equals 0.0, so they share a plan


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _window(value: Any) -> tuple[int | None, ...]:
    left, right = value if isinstance(value, tuple | list) else (value, value)
    return tuple(None if side is None else _integer(side) for side in (left, right))


_ATTRIBUTES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "bool": (_boolean, "True or False"),
    "int": (_integer, "an integer within +-2**62"),
    "float": (_real, "a number"),
    "str": (_text, "a string"),
    "int[]": (lambda values: tuple(map(_integer, values)), "a list of integers"),
    "float[]": (lambda values: tuple(map(_real, values)), "a list of numbers"),
    "Window": (_window, "an integer, or a pair (left, right) of integers or None"),
}


def admit_attribute(arg: Arg, value: Any) -> Any:
    """`value` as a plain, immutable Python value."""
    if value is None and arg.optional:
        return None
    if arg.name == "backend" and value is not None:
        value = backend_name(value)
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{arg.name} is not a tensor argument, so it has no gradient; detach it")
    convert, expected = _ATTRIBUTES[arg.type]
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{arg.name} must be {expected}, got {_describe(value)}") from None

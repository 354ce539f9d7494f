"""Stands in for CuPy's arrays: NumPy does the work, and CuPy's refusals are kept."""

import functools
import operator
from types import SimpleNamespace

import numpy as np

from tests.emulator.driver import Device, EmulatorError, get_current_stream, host_sync, map_memory

# A NaN in all four float dtypes, and one that no arithmetic makes from scratch.
_POISON = np.array([0xF5, 0xFF], np.uint8)
# The size of what these return depends on the data.
_SYNCING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "extract", "compress"}


class ndarray:
    __array_priority__ = 100

    def __init__(self, host):
        self._host = host

    shape, strides, dtype, ndim, size, itemsize, nbytes, flags = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags")
    )
    device = Device(0)
    __hash__ = None

    @property
    def data(self):
        if self.size == 0:
            return SimpleNamespace(ptr=0)
        map_memory(self._host)
        return SimpleNamespace(ptr=self._host.__array_interface__["data"][0])

    def get(self):
        host_sync("a copy to the host")
        return self._host.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return on_device(getattr(ufunc, method))(*inputs, **options)

    def __array_function__(self, function, types, inputs, options):
        return on_device(function)(*inputs, **options)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("item", "tolist", "tobytes"):
            return getattr(self.get(), name)
        member = getattr(self._host, name)
        return on_device(member) if callable(member) else _wrap(member)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index):
        return _wrap(self._host[_index(index)])

    def __setitem__(self, index, value):
        self._host[_index(index)] = _unwrap(value)

    def __repr__(self):
        return f"emulated {self._host!r}"


def _index(index):
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        host_sync("indexing by a boolean array")
    parts = tuple(part._host if isinstance(part, ndarray) else part for part in parts)
    # With an ellipsis, a single element is a view, as it is in CuPy.
    return parts if any(part is ... for part in parts) else (*parts, ...)


def _unwrap(value):
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (tuple, list):
        return type(value)(map(_unwrap, value))
    return value


def _wrap(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_wrap, value))
    return value


def on_device(function):
    """A NumPy function, as one that takes and gives emulated arrays."""

    def call(*inputs, **options):
        if getattr(function, "__name__", None) in _SYNCING:
            host_sync(function.__name__)
        options = {name: _unwrap(value) for name, value in options.items()}
        with np.errstate(all="ignore"):
            return _wrap(function(*_unwrap(inputs), **options))

    return call


def _read_by(convert):
    return lambda self: convert(self.get())


def _add_operators():
    binary = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
    binary += ("and", "or", "xor", "lshift", "rshift")
    others = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")
    for name in (*others, *(side + name for name in binary for side in ("", "r", "i"))):
        setattr(ndarray, f"__{name}__", on_device(getattr(np.ndarray, f"__{name}__")))
    for convert in (bool, int, float):
        setattr(ndarray, f"__{convert.__name__}__", _read_by(convert))


_add_operators()


def array(value, dtype=None, copy=True, order="K"):
    if isinstance(value, ndarray):
        host = np.array(value._host, dtype, copy=copy or None, order=order)
        return value if host is value._host else ndarray(host)
    if get_current_stream().is_capturing():
        raise EmulatorError("a copy from the host cannot be captured in a graph")
    return ndarray(np.array(value, dtype, order=order))


def asarray(value, dtype=None, order=None):
    return array(value, dtype, copy=False, order=order or "K")


def asnumpy(value):
    return value.get() if isinstance(value, ndarray) else np.asarray(value)


def empty(shape, dtype=float, order="C"):
    host = np.empty(shape, dtype, order)
    raw = host.reshape(-1, order="A").view(np.uint8)
    raw[0::2], raw[1::2] = _POISON
    return ndarray(host)


def empty_like(prototype, dtype=None, shape=None):
    return empty(prototype.shape if shape is None else shape, dtype or prototype.dtype)


@functools.cache
def _poisoned(itemsize):
    return np.resize(_POISON, itemsize).view(f"u{itemsize}")[0]


def to_host(value):
    """A NumPy copy, unless some element still holds what `empty` left there."""
    host = asnumpy(value)
    if host.itemsize > 1 and host.dtype.kind not in "iu":
        unwritten = np.argwhere(host.view(f"u{host.itemsize}") == _poisoned(host.itemsize))
        if len(unwritten):
            raise EmulatorError(f"{len(unwritten)} unwritten elements, first {unwritten[0]}")
    return host

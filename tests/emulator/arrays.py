"""Stands in for CuPy's arrays: NumPy does the work, on a stream, and CuPy's refusals are kept."""

import functools
import math
import operator
from types import SimpleNamespace

import numpy as np

from framework.base.dtypes import is_float8
from tests.emulator import dlpack, memory
from tests.emulator.streams import (
    Device,
    EmulatorError,
    current_queue,
    get_current_stream,
    get_device,
    host_sync,
    queue_of,
    set_device,
)

# The size of what these return depends on the data.
_SYNCING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "extract", "compress"}
_CUBLAS = {"matmul", "__matmul__", "__rmatmul__", "dot", "vdot", "inner", "tensordot", "einsum"}
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BINARY += ("and", "or", "xor", "lshift", "rshift")
_UPDATING = {f"__i{name}__" for name in _BINARY}
_WRITING = {"setitem", "at", "fill", "copyto", "put"}  # into their first operand


class ndarray:
    __array_priority__ = 100

    def __init__(self, host, mem):
        """`host` is a view of `mem` that does not keep it allocated."""
        self._host, self._mem = host, mem

    shape, strides, dtype, ndim, size, itemsize, nbytes, flags = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags")
    )
    __hash__ = None

    @property
    def device(self):
        return Device(self._mem.device_id)

    @property
    def data(self):
        address = self._host.__array_interface__["data"][0] if self.size else 0
        return SimpleNamespace(ptr=address, mem=self._mem)

    def get(self):
        device = self._mem.device_id
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            _refuse_float8(self.dtype)
        host_sync("a copy to the host", [queue_of(get_current_stream(device).ptr, device)])
        return self._host.copy()

    def __dlpack_device__(self):
        return dlpack.CUDA, self._mem.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        device = self._mem.device_id
        if stream != -1:
            queue_of(stream or 0, device).wait_for(queue_of(get_current_stream(device).ptr, device))
        return dlpack.export(self._host, self._mem, max_version)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return on_device(function)(*inputs, **options)

    def __array_function__(self, function, types, inputs, options):
        return on_device(function)(*inputs, **options)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("item", "tolist", "tobytes"):
            return getattr(self.get(), name)
        if callable(member := getattr(np.ndarray, name)):
            return functools.partial(on_device(member), self)
        return on_device(operator.attrgetter(name))(self)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index):
        return on_device(operator.getitem)(self, _index(index))

    def __setitem__(self, index, value):
        on_device(operator.setitem)(self, _index(index), value)

    def __repr__(self):
        return f"emulated {self._host!r}"


def _refuse_float8(dtype):
    """CuPy views memory as float8, but neither allocates it nor builds a kernel for it."""
    if is_float8(dtype):
        raise ValueError(f"Unsupported dtype {dtype}")


def _index(index):
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(array(part) if isinstance(part, np.ndarray) else part for part in parts)
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        host_sync("indexing by a boolean array")
    # With an ellipsis, a single element is a view, as it is in CuPy.
    return parts if any(part is ... for part in parts) else (*parts, ...)


def _unwrap(value, found):
    """`value` with NumPy's arrays for the emulated ones, which are added to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return value._host
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError(f"Unsupported type {type(value)}")
    if type(value) in (tuple, list):
        return type(value)(_unwrap(item, found) for item in value)
    return value


def _submit(work, arrays):
    """Queue `work`, which uses `arrays` and must not keep them alive."""
    for each in arrays:
        _refuse_float8(each.dtype)
        if (home := each._mem.device_id) != get_device():
            raise ValueError(f"an array is on device {home}, but {get_device()} is current")
    blocks = [each._mem._block for each in arrays if each.size]

    def checked():
        if not all(block.size for block in blocks):
            raise EmulatorError("out of bounds: an array operation uses freed memory")
        work()

    current_queue().submit(checked)


def _results(value):
    return list(value) if isinstance(value, tuple | list) else [value]


def _placed(result, operands, fresh):
    """A view of an operand, or else a new array, which is added to `fresh`."""
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    for operand in operands:
        if not result.size or np.may_share_memory(result, operand._host):
            return ndarray(result, operand._mem)
    fresh.append(_allocate(result.shape, result.dtype, np.empty_like(result).strides))
    return fresh[-1]


def on_device(function):
    """A NumPy function, as one that takes and gives emulated arrays."""
    name = getattr(function, "__name__", None)
    only_writes = name in _WRITING or function is np.ndarray.sort

    def call(*inputs, **options):
        if name in _SYNCING:
            host_sync(name)
        queue, operands = current_queue(), []
        if name in _CUBLAS and queue.graph is not None:
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
        hosts = _unwrap(inputs, operands)
        keywords = {key: _unwrap(value, operands) for key, value in options.items()}
        compute = np.errstate(all="ignore")(functools.partial(function, *hosts, **keywords))
        if only_writes or name in _UPDATING or options.get("out") is not None:
            _submit(compute, operands)
            return None if only_writes else _results(options.get("out", inputs))[0]

        # While the operands have yet to be computed, this run only tells the results' layout.
        is_prompt = queue.is_prompt
        if name == "getitem" and not is_prompt:
            index = [np.zeros_like(p) if isinstance(p, np.ndarray) else p for p in hosts[1]]
            first = hosts[0][tuple(index)]
        else:
            first = compute()
        fresh = []
        placed = [_placed(result, operands, fresh) for result in _results(first)]
        targets = [x._host if any(x is y for y in fresh) else None for x in placed]

        def fill():
            for target, result in zip(
                targets, _results(first if is_prompt else compute()), strict=True
            ):
                if target is not None:
                    target[...] = result

        if fresh:
            _submit(fill, operands + fresh)
        if isinstance(first, tuple | list):
            return placed if isinstance(first, list) else tuple(placed)
        return placed[0]

    return call


def _read_by(convert):
    return lambda self: convert(self.get())


def _add_operators():
    others = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")
    for name in (*others, *(side + name for name in _BINARY for side in ("", "r", "i"))):
        setattr(ndarray, f"__{name}__", on_device(getattr(np.ndarray, f"__{name}__")))
    for convert in (bool, int, float):
        setattr(ndarray, f"__{convert.__name__}__", _read_by(convert))


_add_operators()


def _view(pointer, shape, dtype, strides):
    if not math.prod(shape):
        return ndarray(np.empty(shape, dtype), pointer.mem)
    block = pointer.mem._block
    host = np.ndarray(shape, dtype, block.bytes, pointer.ptr - block.address, strides)
    return ndarray(host, pointer.mem)


def _allocate(shape, dtype, strides=None):
    _refuse_float8(dtype)
    pointer = memory.get_allocator()(math.prod(shape) * dtype.itemsize)
    return _view(pointer, shape, dtype, strides)


def array(value, dtype=None, copy=True, order="K"):
    if isinstance(value, ndarray):
        if not copy and np.asarray(value._host, dtype, order) is value._host:
            return value
        return on_device(np.array)(value, dtype, order=order)
    host = np.array(value, dtype, order=order)
    if host.ndim and host.size and current_queue().graph is not None:  # a number is a fill
        raise RuntimeError("the current stream is capturing, so H2D transfers are disallowed")
    return on_device(lambda: host)()


def asarray(value, dtype=None, order=None):
    return array(value, dtype, copy=False, order=order or "K")


def asnumpy(value):
    return value.get() if isinstance(value, ndarray) else np.asarray(value)


def empty(shape, dtype=float, order="C"):
    shape = tuple(shape) if np.iterable(shape) else (shape,)
    if order == "F":
        return empty(shape[::-1], dtype).T
    return _allocate(shape, np.dtype(dtype))


def zeros(shape, dtype=float, order="C"):
    result = empty(shape, dtype, order)
    if result.nbytes <= memory.LARGEST_FILLED:
        result.fill(0)
    return result


def empty_like(prototype, dtype=None, shape=None):
    return empty(prototype.shape if shape is None else shape, dtype or prototype.dtype)


def from_dlpack(source):
    """Takes a capsule, or an array, whose library is asked to order the current stream."""
    capsule = source
    if hasattr(source, "__dlpack_device__"):
        (kind, device), before = source.__dlpack_device__(), get_device()
        if kind != dlpack.CUDA:
            raise TypeError("CPU arrays cannot be directly imported to CuPy")
        set_device(device)
        try:
            capsule = source.__dlpack__(stream=get_current_stream().ptr or 1, max_version=(1, 0))
        finally:
            set_device(before)
    address, shape, dtype, strides = dlpack.read(capsule)
    if (block := memory.block_at(address)) is None and math.prod(shape):
        raise RuntimeError("the DLPack tensor is not in a GPU's memory")
    device = get_device() if block is None else block.queue.device
    mem = memory.UnownedMemory(address, math.prod(shape) * dtype.itemsize, capsule, device)
    return _view(memory.MemoryPointer(mem, 0), shape, dtype, strides)


@functools.cache
def _poisoned(itemsize):
    return np.resize(memory.POISON, itemsize).view(f"u{itemsize}")[0]


def to_host(value):
    """A NumPy copy, unless some element still holds what `empty` left there."""
    host = asnumpy(value)
    if host.itemsize > 1 and host.dtype.kind not in "iu":
        unwritten = np.argwhere(host.view(f"u{host.itemsize}") == _poisoned(host.itemsize))
        if len(unwritten):
            raise EmulatorError(f"{len(unwritten)} unwritten elements, first {unwritten[0]}")
    return host

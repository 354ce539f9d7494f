"""Gives a CPU build of PyTorch the emulated GPUs, as far as the adapter and its tests use them.

A tensor is on a GPU if its storage is emulated memory. PyTorch's own operators take no notice:
they run at once, and give CPU tensors. Only `copy_`, `clone` and `cpu` follow the streams.
"""

import contextlib
import math
import threading
import weakref
from unittest import mock

import numpy as np
import torch

from tests.emulator import dlpack, memory, streams

_base = torch._C.TensorBase
_empty, _randint = torch.empty, torch.randint
_pool = memory.MemoryPool()
_loans = weakref.WeakValueDictionary()  # by the identity of a storage that `_pool` backs


class _ThreadState(threading.local):
    def __init__(self):
        self.streams, self.graph = {}, None
        self.target = None  # the current device, while that has no context


_state = _ThreadState()


def _ordinal(tensor):
    block = memory.block_at(_base.untyped_storage(tensor).data_ptr())
    return None if block is None else block.queue.device


def _device(tensor):
    return torch.device("cpu" if (ordinal := _ordinal(tensor)) is None else f"cuda:{ordinal}")


def current_device():
    return streams.get_device() if _state.target is None else _state.target


def _exchange_device(index):
    before, _state.target = current_device(), None
    if index != streams.get_device():
        streams.set_device(index)
    return before


def _maybe_exchange_device(index):
    """Creates no context."""
    if index in streams.contexts or index == streams.get_device():
        _exchange_device(index)
    else:
        _state.target = index


@contextlib.contextmanager
def _on(index):
    before = _exchange_device(index)
    try:
        yield
    finally:
        _maybe_exchange_device(before)


def _index(device):
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    return current_device() if device is None else device


class Stream:
    def __init__(self, device=None, handle=None):
        self.device_index = _index(device)
        with _on(self.device_index):
            self.cuda_stream = streams.Stream().ptr if handle is None else handle
        self.queue = streams.queue_of(self.cuda_stream, self.device_index)

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def wait_stream(self, other):
        self.queue.wait_for(other.queue)

    def synchronize(self):
        streams.host_sync("a stream's", [self.queue])


def current_stream(device=None):
    return _state.streams.get(_index(device)) or Stream(device, 0)


@contextlib.contextmanager
def _stream(stream):
    before = current_stream(stream.device_index)
    _state.streams[stream.device_index] = stream
    try:
        yield
    finally:
        _state.streams[stream.device_index] = before


class _Loan:
    """Goes back to the pool once the streams that were recorded have finished with it."""

    def __init__(self, size, device):
        with _on(device):
            self.pointers = [_pool.malloc(size, current_stream(device).queue)]
        self.size = size
        if _state.graph is not None:
            _state.graph.memory += self.pointers

    def record(self, stream):
        held = self.pointers
        weakref.finalize(self, stream.queue.in_turn, lambda: held).atexit = False


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def empty(*size, dtype=None, device=None, **options):
    if not _is_cuda(device):
        return _empty(*size, dtype=dtype, device=device, **options)
    shape, dtype = size if np.ndim(size) == 1 else size[0], dtype or torch.float32
    loan = _Loan(max(math.prod(shape), 1) * dtype.itemsize, _index(device))
    raw = memory.block_at(loan.pointers[0].ptr).bytes[: loan.size]
    storage = torch.from_numpy(dlpack.owning(raw, loan)).untyped_storage()
    _loans[storage._cdata] = loan
    return _empty(0, dtype=dtype).set_(storage, 0, tuple(shape))


def _alias(tensor):
    """The same memory, which this does not keep allocated."""
    storage = _base.untyped_storage(tensor)
    if (block := memory.block_at(storage.data_ptr())) is None:
        return _base.clone(tensor.detach()), None
    raw = torch.from_numpy(block.bytes[storage.data_ptr() - block.address :]).untyped_storage()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _empty(0, dtype=tensor.dtype).set_(raw, *layout), block


def copy_(target, source):
    if not (target.is_cuda or source.is_cuda):
        return _base.copy_(target, source)
    (to, first), (of, second) = _alias(target), _alias(source)

    def work():
        if not all(block is None or block.size for block in (first, second)):
            raise streams.EmulatorError("out of bounds: a PyTorch copy uses freed memory")
        _base.copy_(to, of)

    current_stream(target.device).queue.submit(work)
    return target


def _clone(tensor):
    if not tensor.is_cuda:
        return _base.clone(tensor)
    return copy_(empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), tensor)


def _cpu(tensor):
    if tensor.is_cuda:
        current_stream(tensor.device).synchronize()
    return _base.clone(tensor)


def _filled(make):
    """A factory whose values are made, on the host, each time that the stream reaches it."""

    def factory(*args, device=None, **options):
        host = make(*args, device=None if _is_cuda(device) else device, **options)
        if not _is_cuda(device):
            return host
        tensor = empty(host.shape, dtype=host.dtype, device=device)
        target, values = _alias(tensor)[0], [host]
        current_stream(device).queue.submit(
            lambda: _base.copy_(target, values.pop() if values else make(*args, **options))
        )
        return tensor

    return factory


def _record_stream(tensor, stream):
    """As in PyTorch, does nothing for memory that another allocator owns."""
    if (loan := _loans.get(_base.untyped_storage(tensor)._cdata)) is not None:
        loan.record(stream)


class CUDAGraph:
    """Keeps what is allocated during its capture, as its private pool would."""

    def __init__(self):
        self.memory, self.captured = [], None

    def replay(self):
        for work in self.captured.work:
            current_stream().queue.submit(work)


@contextlib.contextmanager
def _capture(graph):
    stream = Stream()
    graph.captured = stream.queue.graph = streams.Graph()
    _state.graph = graph
    try:
        with _stream(stream):
            yield
    finally:
        _state.graph = stream.queue.graph = None


def _synchronize(device=None):
    with _on(_index(device)):
        streams.synchronize_device()


_PATCHES = {
    torch: {"empty": empty, "zeros": _filled(torch.zeros), "randint": _filled(_randint)},
    torch._C: {"_cuda_getCurrentRawStream": lambda index: current_stream(index).cuda_stream},
    torch.Tensor: {
        "is_cuda": property(lambda tensor: _ordinal(tensor) is not None),
        "is_cpu": property(lambda tensor: _ordinal(tensor) is None),
        "device": property(_device),
        "get_device": lambda tensor: -1 if tensor.is_cpu else _ordinal(tensor),
        "copy_": copy_,
        "clone": _clone,
        "cpu": _cpu,
        "record_stream": _record_stream,
    },
    torch.cuda: {
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _maybe_exchange_device,
        "_sleep": lambda cycles: current_stream().queue.stall(),
        "current_device": current_device,
        "device_count": lambda: streams.DEVICE_COUNT,
        "memory_allocated": lambda: sum(loan.size for loan in _loans.values()),
        "synchronize": _synchronize,
        "Stream": Stream,
        "current_stream": current_stream,
        "stream": _stream,
        "CUDAGraph": CUDAGraph,
        "graph": _capture,
    },
}


@contextlib.contextmanager
def emulating():
    with contextlib.ExitStack() as stack:
        for owner, members in _PATCHES.items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **members))
        yield

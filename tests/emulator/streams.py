"""Stands in for CuPy's devices, streams and graphs."""

import contextlib
import itertools
import threading
import weakref
from collections import defaultdict
from types import MappingProxyType

DEVICE_COUNT = 2
contexts = set()  # the devices on which this process has a context
graphs = weakref.WeakValueDictionary()  # by handle
_numbers = itertools.count(16)  # stream handles 0 to 2 are CUDA's own


class EmulatorError(AssertionError):
    """Something that would be a fault, a race or a stall on a GPU."""


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.entered_devices = 0, [0]
        self.streams, self.entered_streams = {}, defaultdict(list)  # by device
        self.forbids_sync = False


_state = _ThreadState()


@contextlib.contextmanager
def no_host_sync():
    """Fail on anything that would make the host wait for the GPU."""
    before, _state.forbids_sync = _state.forbids_sync, True
    try:
        yield
    finally:
        _state.forbids_sync = before


def host_sync(cause, queues=None):
    """Wait for `queues`, by default the current one."""
    queues = [current_queue()] if queues is None else queues
    if _state.forbids_sync or any(queue.graph is not None for queue in queues):
        raise EmulatorError(f"host sync: {cause}")
    for queue in queues:
        queue.drain()


def get_device():
    return _state.device


def set_device(ordinal):
    """Creates the device's context, as `cudaSetDevice` does since CUDA 12."""
    if not 0 <= ordinal < DEVICE_COUNT:
        raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    contexts.add(ordinal)
    _state.device = ordinal


def synchronize_device():
    host_sync("a device's", [queue for queue in _queues.values() if queue.device == get_device()])


class Device:
    """An H100 with few multiprocessors, so that small problems both fill it and fail to."""

    compute_capability = "90"
    attributes = MappingProxyType(
        {"MultiProcessorCount": 4, "MaxSharedMemoryPerBlockOptin": 232448, "L2CacheSize": 1 << 18}
    )

    def __init__(self, device=None):
        self.id = get_device() if device is None else device

    def __enter__(self):
        self.use()
        _state.entered_devices.append(self.id)
        return self

    def __exit__(self, *error):
        """Goes back to the enclosing block's device, or to 0, whatever `use` chose since."""
        _state.entered_devices.pop()
        set_device(_state.entered_devices[-1])

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def use(self):
        set_device(self.id)

    @property
    def cublas_handle(self):
        return 1 + self.id

    def synchronize(self):
        before = get_device()
        set_device(self.id)
        try:
            synchronize_device()
        finally:
            set_device(before)


class Graph:
    """Kernel launches, array operations and fills. It owns none of the memory that they use."""

    def __init__(self):
        self.work, self.handle = [], next(_numbers)
        graphs[self.handle] = self

    def launch(self, stream=None):
        for work in self.work:
            (stream or get_current_stream()).queue.submit(work)


class Queue:
    """What a stream's handle stands for. Work runs at once, unless it is captured or stalled."""

    def __init__(self, device):
        self.device, self.graph, self._backlog = device, None, None

    @property
    def is_prompt(self):
        return self.graph is None and self._backlog is None

    def submit(self, work):
        if self.graph is None:
            self.in_turn(work)
        else:
            self.graph.work.append(work)

    def in_turn(self, action):
        """After the work so far, and never as part of a graph."""
        if self._backlog is None:
            action()
        else:
            self._backlog.append(action)

    def stall(self):
        """As behind a long kernel: nothing runs until someone waits for this stream."""
        self._backlog = self._backlog or []

    def drain(self):
        backlog, self._backlog = self._backlog, None
        for work in backlog or ():
            work()

    def wait_for(self, other):
        if other is not self:
            self.in_turn(other.drain)


_queues = {}


def queue_of(handle, device):
    """Handles 0 and 1 both mean the device's default stream."""
    key = (0, device) if handle in (0, 1) else handle
    if key not in _queues:
        _queues[key] = Queue(device)
    return _queues[key]


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_numbers), get_device())
        queue_of(self.ptr, get_device())

    @classmethod
    def from_external(cls, stream):
        """Like CuPy, takes the stream to be on the current device."""
        if not hasattr(stream, "__cuda_stream__"):
            raise TypeError(f"{type(stream).__name__} does not implement __cuda_stream__")
        wrapper = cls.__new__(cls)
        (_, wrapper.ptr), wrapper.device_id = stream.__cuda_stream__(), get_device()
        if wrapper.queue.device != get_device():
            raise EmulatorError("the stream belongs to another device than the current one")
        return wrapper

    def __cuda_stream__(self):
        return 0, self.ptr

    @property
    def queue(self):
        return queue_of(self.ptr, get_device() if self.device_id < 0 else self.device_id)

    def use(self):
        if self.device_id not in (-1, get_device()):
            raise RuntimeError("the stream was created on another device than the current one")
        _state.streams[get_device()] = self
        return self

    def __enter__(self):
        _state.entered_streams[get_device()].append(self.use())
        return self

    def __exit__(self, *error):
        """Goes back to the enclosing block's stream, or the default, whatever `use` chose since."""
        entered = _state.entered_streams[self.queue.device]
        entered.pop()
        _state.streams[self.queue.device] = entered[-1] if entered else Stream.null

    def is_capturing(self):
        return self.queue.graph is not None

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.queue.graph = Graph()

    def end_capture(self):
        graph, self.queue.graph = self.queue.graph, None
        return graph

    def synchronize(self):
        host_sync("a stream's", [self.queue])


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return _state.streams.get(get_device() if device_id < 0 else device_id, Stream.null)


def current_queue():
    return get_current_stream().queue

"""Gives a CPU build of Paddle the emulated GPUs. A tensor is on one if its memory is."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle

from tests.emulator import arrays, memory, streams

_own_place, _from_dlpack, _randint = paddle.Tensor.place, paddle.from_dlpack, paddle.randint
_device_guard = paddle.device.device_guard
current_streams = {}  # by device, for tests to set


class Place:
    """What `Tensor.place` gives: the base class, which not all of Paddle's functions take."""

    def __init__(self, ordinal):
        self._ordinal = ordinal

    def is_gpu_place(self):
        return True

    def is_cpu_place(self):
        return False

    def gpu_device_id(self):
        return self._ordinal


class CUDAPlace(Place):
    get_device_id = Place.gpu_device_id


class _CUDAStream:
    def __init__(self, ordinal):
        self.raw_stream = current_streams.get(ordinal, streams.Stream.null).ptr
        self.place = CUDAPlace(ordinal)


def _place(tensor):
    block = memory.block_at(tensor.data_ptr())
    return _own_place.__get__(tensor) if block is None else Place(block.queue.device)


def from_dlpack(array):
    if isinstance(array, arrays.ndarray):
        array = array.__dlpack__(stream=_CUDAStream(array.device.id).raw_stream or 1)
    return _from_dlpack(array)


_default = SimpleNamespace(place=None)


@contextlib.contextmanager
def _guard(place):
    before, _default.place = _default.place, place if isinstance(place, Place) else None
    try:
        with _device_guard(paddle.CPUPlace()):
            yield
    finally:
        _default.place = before


def randint(*args, **options):
    values = _randint(*args, **options)
    return values if _default.place is None else from_dlpack(arrays.array(np.array(values)))


@contextlib.contextmanager
def emulating():
    with (
        mock.patch.object(paddle.Tensor, "place", property(_place)),
        mock.patch.multiple(paddle, CUDAPlace=CUDAPlace, from_dlpack=from_dlpack, randint=randint),
        mock.patch.object(paddle, "is_compiled_with_cuda", lambda: True),
        mock.patch.object(paddle.base.core, "get_cuda_device_count", int, create=True),  # to seed
        mock.patch.object(paddle.device, "device_guard", _guard),
        mock.patch.multiple(
            paddle.base.core, create=True, CUDAStream=_CUDAStream, _get_current_stream=_CUDAStream
        ),
    ):
        yield

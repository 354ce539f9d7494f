import os
import sys
from collections import OrderedDict

import pytest

from framework.kernels.cuda.host import runtime, switches
from framework.runtime import programs
from framework.testing import GPU, available_targets
from tests.emulator import EMULATOR


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch):
    """Each place that the CUDA kernels run, with its context entered.

    These tests are of the portable kernels, unless one turns the Hopper ones back on. Floats are
    on plain cores, unless a test or the environment says otherwise.
    """
    monkeypatch.setenv(switches.UNPROVEN, os.environ.get(switches.UNPROVEN, "0"))
    monkeypatch.setenv(switches.HOPPER, "0")
    if request.param == "gpu" and GPU not in available_targets():
        pytest.skip("no GPU")
    target = GPU if request.param == "gpu" else EMULATOR
    with target.context():
        yield target


@pytest.fixture
def xp(cuda):
    """The array module of `cuda`."""
    return sys.modules["cupy"]


@pytest.fixture
def emulated():
    """The stand-in for CuPy."""
    with EMULATOR.context() as module:
        yield module


@pytest.fixture
def launches(monkeypatch):
    """The name and the blocks of each kernel that runs. No program is kept from before."""
    seen, starter = [], runtime.starter

    def recording(device, kernel, blocks, words):
        start = starter(device, kernel, blocks, words)
        return lambda: (seen.append((kernel.name, blocks)), start())

    monkeypatch.setattr(runtime, "starter", recording)
    monkeypatch.setattr(programs, "_entries", OrderedDict())
    return seen

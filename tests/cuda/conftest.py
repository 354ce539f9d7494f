import os
import sys

import pytest

from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.host import switches
from framework.testing import GPU, available_targets
from tests.emulator import EMULATOR


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch):
    """Each place that the CUDA kernels run, with its context entered.

    These tests are of the portable kernels, unless one turns the Hopper ones back on. Floats are
    on plain cores, unless a test or the environment says otherwise.
    """
    monkeypatch.setenv(switches.UNPROVEN, os.environ.get(switches.UNPROVEN, "0"))
    monkeypatch.setenv(hopper.SWITCH, "0")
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

import sys

import pytest

from framework.kernels.cuda import attention, hopper
from framework.kernels.cuda.attention import FLOAT_CAPABILITIES
from framework.testing import GPU, available_targets
from tests.emulator import EMULATOR


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch):
    """Each place that the CUDA kernels run, with its context entered.

    These tests are of the portable kernels with floats on plain cores, as most GPUs run them,
    unless one says otherwise. The tests outside this folder run an H100's defaults.
    """
    monkeypatch.setattr(attention, "FLOAT_CAPABILITIES", dict.fromkeys(FLOAT_CAPABILITIES, ()))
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

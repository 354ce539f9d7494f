import sys

import pytest

from framework.runtime import dispatch
from framework.testing import GPU, available_targets
from tests.emulator import EMULATOR


@pytest.fixture
def launches(monkeypatch):
    """Each forward call's arguments and outputs by name, as its kernel saw them."""
    seen, run = [], dispatch.run

    def watched(op, plan, values, seed_offset=None):
        run(op, plan, values, seed_offset)
        seen.append(dict(zip(op.names, values, strict=True)) | {"plan": plan})

    monkeypatch.setattr(dispatch, "run", watched)
    monkeypatch.setattr(
        "framework.runtime.replay.attempt", lambda *_: None
    )  # which would skip `run`
    return seen


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """The emulated GPU and the real one, as targets whose context is entered."""
    if request.param == "gpu" and GPU not in available_targets():
        pytest.skip("no GPU")
    target = GPU if request.param == "gpu" else EMULATOR
    with target.context():
        yield target


@pytest.fixture
def cupy(gpu):
    return sys.modules["cupy"]


@pytest.fixture
def cuda_torch(gpu):
    """PyTorch, with its CUDA tensors on `gpu`."""
    torch = pytest.importorskip("torch")
    if gpu is EMULATOR:
        from tests.emulator import torch_cuda

        with torch_cuda.emulating():
            yield torch
    elif torch.cuda.is_available():
        yield torch
    else:
        pytest.skip("PyTorch has no GPU")

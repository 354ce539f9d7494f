import sys

import pytest

from framework.runtime import programs
from framework.runtime.building import forward_routine
from framework.testing import GPU, available_targets
from tests.emulator import EMULATOR


@pytest.fixture
def launches(monkeypatch):
    """Each forward call's arguments and outputs by name, as its program saw them."""
    seen, run = [], programs.run

    def watched(adapter, values, positions, context):
        with monkeypatch.context() as inner:
            inner.setattr(programs, "run", run)
            plan, outputs = run(adapter, values, positions, context)
        build, op, *_ = context
        if build is forward_routine:
            known = (*values[: len(op.args)], *outputs)
            arrays = [
                adapter.to_array(x) if isinstance(x, adapter.tensor_type) else x for x in known
            ]
            seen.append(dict(zip(op.names, arrays, strict=True)) | {"plan": plan})
        return plan, outputs

    monkeypatch.setattr(programs, "run", watched)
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

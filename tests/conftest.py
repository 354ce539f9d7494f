from collections import OrderedDict

import pytest
from hypothesis import HealthCheck, settings

import framework
from framework.runtime import programs
from framework.testing import CPU, GPU, available_targets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    """Each place that kernels run, with its context entered."""
    if request.param == "gpu" and GPU not in available_targets():
        pytest.skip("no GPU")
    if request.param == "emulator":
        from tests.emulator import EMULATOR as chosen
    else:
        chosen = CPU if request.param == "cpu" else GPU
    with chosen.context():
        yield chosen


@pytest.fixture
def builds(monkeypatch):
    """Lists the op of each program that is built. None has been yet."""
    names, built = [], programs.built

    def noting(request, context):
        names.append(context[1].name)
        return built(request, context)

    monkeypatch.setattr(programs, "built", noting)
    monkeypatch.setattr(programs, "_entries", OrderedDict())
    return names


@pytest.fixture
def one_torch_thread():
    """For whole models. Beside other test processes, PyTorch's threads would mostly spin."""
    torch = pytest.importorskip("torch")
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture
def restore_threads():
    count = framework.get_num_threads()
    yield
    framework.set_num_threads(count)

import numpy as np
import pytest

import framework
from framework.dtypes import BFLOAT16, FLOAT32
from framework.testing import GPU, TOLERANCE, assert_close, available_targets

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if GPU not in available_targets() or not module.cuda.is_available():
        pytest.skip("no GPU for CuPy and PyTorch")
    return module


def attend(query, key, value):
    return framework.attention(query, key, value, causal=True, kv_lens=[70, 33])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_torch_forward_and_backward(torch, dtype, compiled):
    packed = torch.randn(2, 3, 4, 70, 64).to(getattr(torch, dtype.name))
    on_gpu = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    results = []
    for function, x in ((on_gpu, packed.cuda()), (attend, packed.double())):
        out = function(*x.requires_grad_().transpose(2, 3).unbind(1))
        assert (out.device, out.dtype) == (x.device, x.dtype)
        out.sum().backward()
        results.append([each.detach().double().cpu().numpy() for each in (out, x.grad)])
    for found, expected, factor in zip(*results, (1, 2), strict=True):
        assert_close(found, expected, factor * TOLERANCE[dtype])


def test_torch_current_stream_orders_the_call(torch):
    source = torch.randn(2, 70, 4, 64, device="cuda")
    expected, late = attend(source, source, source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.copy_(source)
        found = attend(late, late, late).clone()
    torch.cuda.synchronize()
    assert torch.equal(found, expected)


def test_torch_graph_replays_draw_new_masks(torch):
    x, graph = torch.randn(2, 70, 4, 64, device="cuda"), torch.cuda.CUDAGraph()
    framework.attention(x, x, x, dropout_p=0.5)
    with torch.cuda.graph(graph):
        out = framework.attention(x, x, x, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


def test_paddle_on_a_side_stream():
    paddle = pytest.importorskip("paddle")
    if GPU not in available_targets() or not paddle.device.cuda.device_count():
        pytest.skip("no GPU for CuPy and Paddle")
    array = np.random.default_rng(0).standard_normal((2, 70, 4, 64), np.float32)
    with paddle.device.stream_guard(paddle.device.Stream()):
        x = paddle.to_tensor(array, place=paddle.CUDAPlace(0)) * 2
        out = attend(x, x, x)
        assert out.place.is_gpu_place()
        assert_close(out.numpy(), attend(*[array * 2] * 3), TOLERANCE[FLOAT32])

"""Paddle's GPU tensors."""

import pytest

import framework
from framework.base.dtypes import FLOAT32
from framework.testing import TOLERANCE, assert_close
from tests.emulator import arrays, streams
from tests.interop.gpu_calls import Step, each_sample, normal, on_a_real_gpu, on_the_emulator

paddle = pytest.importorskip("paddle")


@pytest.fixture
def paddle_cuda(gpu):
    from tests.emulator import paddle_cuda as module

    with module.emulating():
        yield module


def attend(x):
    return framework.attention(x, x, x, causal=True, kv_lens=[9, 4])


def to_paddle(host):
    return paddle.from_dlpack(arrays.array(host))


def from_paddle(tensor):
    assert tensor.place.is_gpu_place()
    return arrays.to_host(arrays.from_dlpack(paddle.to_dlpack(tensor.detach())))


@on_the_emulator
@each_sample(1)
def test_every_op_matches_numpy(paddle_cuda, op, sample):
    step = Step(op, sample, 0)
    step.check(step.run(*step.inputs(to_paddle)), from_paddle)


@on_the_emulator
def test_dropout_draws_its_seed_on_the_gpu(paddle_cuda):
    x, results = to_paddle(normal(2, 9, 2, 8)), []
    for seed in (3, 3, 4):
        paddle.seed(seed)
        results.append(from_paddle(framework.attention(x, x, x, dropout_p=0.5)).tobytes())
    assert results[0] == results[1] != results[2]


@on_the_emulator
@pytest.mark.parametrize("ordinal", [0, 1])
def test_a_call_follows_paddles_stream_on_the_tensors_gpu(paddle_cuda, monkeypatch, ordinal):
    host = normal(2, 9, 2, 8)
    with streams.Device(ordinal), streams.Stream() as stream:
        monkeypatch.setitem(paddle_cuda.current_streams, ordinal, stream)
        stream.queue.stall()
        x = to_paddle(host)
    monkeypatch.setattr(streams, "contexts", {ordinal})
    out = attend(x)
    assert streams.contexts == {ordinal}
    with streams.Device(ordinal), stream:
        assert_close(from_paddle(out), attend(host), TOLERANCE[FLOAT32])


@on_a_real_gpu
def test_paddle_on_a_side_stream(gpu):
    if not paddle.device.cuda.device_count():
        pytest.skip("Paddle has no GPU")
    host = normal(2, 9, 2, 8)
    with paddle.device.stream_guard(paddle.device.Stream()):
        out = attend(paddle.to_tensor(host, place=paddle.CUDAPlace(0)) * 2)
        assert out.place.is_gpu_place()
        assert_close(out.numpy(), attend(host * 2), TOLERANCE[FLOAT32])

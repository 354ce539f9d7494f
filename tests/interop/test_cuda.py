"""CuPy's and PyTorch's GPU tensors: repeated calls, streams, memory and devices."""

import numpy as np
import pytest

import framework
from framework.base.dtypes import BFLOAT16, FLOAT32
from framework.runtime import programs
from framework.testing import TOLERANCE, assert_close
from tests.emulator import streams
from tests.interop.gpu_calls import (
    Step,
    each_sample,
    from_torch,
    normal,
    on_a_real_gpu,
    on_the_emulator,
    to_torch,
)

SHAPE = (2, 9, 2, 8)
LONG_SLEEP = 10**8  # cycles
# Host lengths add a step in Python, which uploads them. Without them, a program only launches.
both_paths = pytest.mark.parametrize("lengths", [[9, 4], None], ids=["uploading", "launching"])


def attend(x, lengths=None):
    return framework.attention(x, x, x, causal=True, kv_lens=lengths)


@each_sample(1)
def test_repeated_calls_on_cupy_arrays(gpu, op, sample):
    for step in (Step(op, sample, seed) for seed in range(3)):
        step.check(step.run(*step.inputs(gpu.to_device)), gpu.to_host)


@each_sample(1)
def test_repeated_calls_on_torch_tensors(cuda_torch, op, sample):
    for step in (Step(op, sample, seed) for seed in range(3)):
        step.check(step.run(*step.inputs(to_torch)), from_torch)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_torch_autograd_keeps_its_programs_for_fresh_views(cuda_torch, monkeypatch, dtype):
    """In bfloat16 these are the Hopper kernels, whose tensor maps hold addresses too."""
    torch, kept, build, built = cuda_torch, [], programs.built, []
    monkeypatch.setattr(programs, "built", lambda *args: (built.append(args), build(*args))[1])
    for seed in range(4):
        *hosts, grad = normal(4, 1, 2, 70, 64, seed=seed).astype(dtype)
        given = [to_torch(x).transpose(1, 2).requires_grad_() for x in hosts]
        built.clear()
        out = framework.attention(*given, causal=True)
        found = out, *torch.autograd.grad(out, given, to_torch(grad).transpose(1, 2))
        assert seed == 0 or not built
        wide = [x.swapaxes(1, 2).astype(float) for x in (*hosts, grad)]
        result, pullback = framework.vjp(framework.attention, *wide[:3], causal=True)
        expected = result, *pullback(wide[3], ["query", "key", "value"]).values()
        for tensor, array, factor in zip(found, expected, (1, 2, 2, 2), strict=True):
            assert_close(from_torch(tensor), array, factor * TOLERANCE[dtype])
        kept.append((given, found))  # so that no address repeats


@on_a_real_gpu
def test_torch_compiled_forward_and_backward(cuda_torch):
    torch, results = cuda_torch, []
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    host = torch.from_numpy(normal(*SHAPE))
    for function, x in ((compiled, host.cuda()), (attend, host.double())):
        out = function(x.requires_grad_(), [9, 4])
        assert (out.device, out.dtype) == (x.device, x.dtype)
        out.sum().backward()
        results.append([each.detach().double().cpu().numpy() for each in (out, x.grad)])
    for found, expected, factor in zip(*results, (1, 2), strict=True):
        assert_close(found, expected, factor * TOLERANCE[FLOAT32])


@both_paths
def test_torch_current_stream_orders_the_call(cuda_torch, lengths):
    torch, host = cuda_torch, normal(*SHAPE)
    source = to_torch(host)
    for _ in range(3):
        late = torch.zeros(SHAPE, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(LONG_SLEEP)
            found = attend(late.copy_(source), lengths).clone()
        torch.cuda.synchronize()
        assert_close(from_torch(found), attend(host, lengths), TOLERANCE[FLOAT32])


def test_a_torch_call_leaves_cupy_on_the_stream_that_it_used(cuda_torch, cupy):
    x, stream = to_torch(normal(*SHAPE)), cupy.cuda.Stream(non_blocking=True).use()
    try:
        for _ in range(3):
            attend(x)
            assert cupy.cuda.get_current_stream().ptr == stream.ptr
    finally:
        cupy.cuda.Stream.null.use()


@both_paths
@pytest.mark.parametrize("is_gradient", [False, True], ids=["output", "gradient"])
def test_record_stream_keeps_a_result_for_another_stream(cuda_torch, lengths, is_gradient):
    def result(x):
        out, pullback = framework.vjp(framework.attention, x, x, x, kv_lens=lengths)
        return pullback(x)["value"] if is_gradient else out

    torch, host = cuda_torch, normal(*SHAPE)
    x, side = to_torch(host), torch.cuda.Stream()
    for _ in range(3):
        copy, tensor = torch.zeros(SHAPE, device="cuda"), result(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG_SLEEP)
            copy.copy_(tensor)
        tensor.record_stream(side)
        del tensor
        usurpers = [torch.zeros(SHAPE, device="cuda") for _ in range(32)]
        torch.cuda.synchronize()
        assert_close(from_torch(copy), result(host), 2 * TOLERANCE[FLOAT32])
        del usurpers


@both_paths
def test_a_torch_result_is_no_view(cuda_torch, lengths):
    """Autograd forbids edits in place to a view that a custom function made."""
    x = to_torch(normal(*SHAPE)).requires_grad_()
    for _ in range(3):
        assert attend(x, lengths).mul_(2)._base is None


@pytest.fixture
def contexts(monkeypatch):
    """The emulated devices that get a context from here on."""
    monkeypatch.setattr(streams, "contexts", set())
    yield streams.contexts
    streams.set_device(0)


@on_the_emulator
@both_paths
def test_cupy_arrays_on_the_second_gpu_leave_the_first_alone(gpu, cupy, contexts, lengths):
    cupy.cuda.Device(1).use()
    x = gpu.to_device(host := normal(*SHAPE))
    for _ in range(3):
        assert_close(gpu.to_host(attend(x, lengths)), attend(host, lengths), TOLERANCE[FLOAT32])
    assert (contexts, cupy.cuda.Device().id) == ({1}, 1)


@on_the_emulator
@both_paths
def test_a_call_runs_on_its_arrays_gpu_and_restores_the_current_one(gpu, cupy, lengths):
    with cupy.cuda.Device(1):
        x = gpu.to_device(host := normal(*SHAPE))
    for _ in range(3):
        out, pullback = framework.vjp(framework.attention, x, x, x, kv_lens=lengths)
        assert (out.device.id, pullback(x)["key"].device.id, cupy.cuda.Device().id) == (1, 1, 0)
        expected = framework.attention(host, host, host, kv_lens=lengths)
        assert_close(gpu.to_host(out), expected, TOLERANCE[FLOAT32])


@on_the_emulator
@both_paths
def test_torch_tensors_on_the_second_gpu_leave_the_first_alone(cuda_torch, contexts, lengths):
    x = to_torch(host := normal(*SHAPE), "cuda:1")
    for _ in range(3):
        out = attend(x, lengths)
        assert out.device.index == 1
        assert_close(from_torch(out), attend(host, lengths), TOLERANCE[FLOAT32])
    assert (contexts, cuda_torch.cuda.current_device()) == ({1}, 0)


@on_a_real_gpu
def test_a_transformers_model_trains_and_generates_as_with_eager_attention(cuda_torch):
    torch, transformers = cuda_torch, pytest.importorskip("transformers")
    framework.register_with_transformers()
    tokens = torch.from_numpy(np.random.default_rng(0).integers(1, 99, (2, 12))).cuda()
    present, results = torch.ones_like(tokens), []
    present[1, :4] = 0
    for name in ("framework", "eager"):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=99,
            hidden_size=64,
            intermediate_size=64,
            pad_token_id=0,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            initializer_range=0.2,
        )
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)
        logits = model.cuda()(tokens, attention_mask=present).logits[present.bool()]
        logits.square().mean().backward()
        steps = model.eval().generate(
            input_ids=tokens,
            attention_mask=present,
            do_sample=False,
            max_new_tokens=4,
            output_logits=True,
            return_dict_in_generate=True,
        )
        gradient = model.model.layers[0].self_attn.k_proj.weight.grad
        results.append([from_torch(x) for x in (logits, gradient, torch.stack(steps.logits))])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 2 * TOLERANCE[FLOAT32])

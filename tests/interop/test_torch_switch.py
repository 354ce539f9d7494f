"""Unchanged PyTorch code gives the same results under `accelerate`."""

import copy
import io
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framework
from tests.support import python

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as sdpa  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

from framework.interop.torch import switch as torch_switch  # noqa: E402
from framework.interop.torch.switch import limits  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
THRESHOLDS = {name: getattr(limits, name) for name in dir(limits) if name.startswith("LEAST_")}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    torch.manual_seed(0)
    for name in THRESHOLDS:
        monkeypatch.setattr(limits, name, 1)


def layout(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def with_grads(function, *args, **kwargs):
    out = function(*args, **kwargs)
    leaves = [x for x in (*args, *kwargs.values()) if getattr(x, "requires_grad", False)]
    leaves += function.parameters() if isinstance(function, nn.Module) else ()
    if not out.requires_grad:
        return [out]
    return [out, *torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)]


def compare(function, *args, tolerance=5e-5, **kwargs):
    """Gives the handle."""
    expected = with_grads(function, *args, **kwargs)
    with framework.accelerate() as handle:
        found = with_grads(function, *args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert layout(found[0]) == layout(expected[0])
    return handle


def qkv(*shape, **options):
    return [torch.randn(shape or (2, 3, 9, 8), requires_grad=True, **options) for _ in range(3)]


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def test_opinfo_samples():
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    (info,) = (x for x in op_db if x.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples:
        args, kwargs = (sample.input, *sample.args), sample.kwargs | {"dropout_p": 0.0}
        with framework.accelerate() as handle:
            found = with_grads(sdpa, *args, **kwargs)
        assert (handle.taken, handle.left) == (int(sample.input.numel() > 0), {})
        assert layout(found[0]) == layout(sdpa(*args, **kwargs))
        # The samples' scores are so large that PyTorch's own float32 is no reference.
        args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
        for got, exact in zip(found, with_grads(sdpa, *args, **kwargs), strict=True):
            least = 0.05 * exact.numel() ** 0.5  # a gradient may cancel to 0
            assert (got - exact).norm() <= 4e-5 * max(exact.norm(), least)
    assert len(samples) > 10


@st.composite
def calls(draw):
    """Mostly valid, in any rank and order of axes."""

    def tensor(*shape, wants_gradient=True):
        order = draw(st.permutations(range(len(shape))))
        order = (
            order
            if draw(st.integers(0, 5)) == 0
            else sorted(order, key=lambda n: n == len(shape) - 1)
        )
        x = torch.empty_permuted(shape, order).normal_()
        return x.requires_grad_(wants_gradient)

    def broadcast(shape):
        if draw(st.booleans()):
            return shape
        return [draw(st.sampled_from([n, 1])) for n in shape][draw(st.integers(0, len(shape))) :]

    leading = draw(st.sampled_from([[2, 4], [2, 4], [2, 4], [], [4], [3, 2, 4]]))
    rows, keys = draw(st.sampled_from([1, 5, 70])), draw(st.sampled_from([1, 9, 70]))
    of_keys = draw(st.sampled_from([leading, leading, [*leading[:-1], 2], broadcast(leading)]))
    query = tensor(*draw(st.sampled_from([leading, leading, broadcast(leading)])), rows, 8)
    value = tensor(*of_keys, keys, draw(st.sampled_from([8, 8, 8, 5])))
    options = {name: draw(st.booleans()) for name in ("is_causal", "enable_gqa")}
    options["scale"] = draw(st.sampled_from([None, 0.7]))
    if kind := draw(st.sampled_from([None, "bool", "float", "learned"])):
        mask = tensor(*broadcast([*leading, rows, keys]), wants_gradient=kind == "learned")
        options["attn_mask"] = mask > 0 if kind == "bool" else mask
    return (query, tensor(*of_keys, keys, 8), value), options


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(call=calls())
def test_any_call_gives_pytorch_s_result_or_its_error(call):
    args, options = call
    try:
        sdpa(*args, **options)
    except (RuntimeError, IndexError) as error:
        with framework.accelerate() as handle, pytest.raises(type(error)) as caught:
            sdpa(*args, **options)
        assert (str(caught.value), handle.taken) == (str(error), 0)
    else:
        assert compare(sdpa, *args, **options).taken == 1


def test_small_calls_and_amx_stay_with_pytorch(monkeypatch):
    for name, value in THRESHOLDS.items():
        monkeypatch.setattr(limits, name, value)
    assert compare(sdpa, *qkv()).left == compare(sdpa, *qkv(3, 9, 8)).left == {limits.SMALL: 1}
    assert compare(sdpa, *qkv(2, 4, 128, 32)).taken == 1
    monkeypatch.setattr(limits, "_ON_AMX", {torch.bfloat16})
    monkeypatch.setattr(limits, "DTYPES", {torch.float32})
    handle = compare(sdpa, *qkv(2, 4, 128, 32, dtype=torch.bfloat16), tolerance=0)
    assert handle.left == {"torch.bfloat16 on a processor with AMX": 1}


@pytest.mark.parametrize(
    ("dtype", "key_heads", "keys", "taken"),
    [
        (torch.float32, 8, 1200, 0),
        (torch.float32, 8, 5200, 1),
        (torch.float32, 2, 1200, 1),
        (torch.bfloat16, 8, 100, 1),
    ],
)
def test_decoding_is_taken_where_it_gains(monkeypatch, dtype, key_heads, keys, taken):
    for name, least in THRESHOLDS.items():
        monkeypatch.setattr(limits, name, least)
    monkeypatch.setattr(limits, "DTYPES", {dtype})
    query, cache = torch.randn(1, 8, 1, 64).to(dtype), torch.randn(1, key_heads, keys, 64).to(dtype)
    tolerance = 2e-2 if dtype is torch.bfloat16 else 5e-5
    assert compare(sdpa, query, cache, cache, enable_gqa=True, tolerance=tolerance).taken == taken


@pytest.mark.parametrize("ours", ["forward", "backward"])
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo().min])
def test_either_pass_may_be_ours_alone(ours, hidden):
    inputs, mask = qkv(), torch.zeros(9, 9)
    mask[:, 7:], mask[2] = hidden, hidden
    expected = with_grads(sdpa, *inputs, mask)[1:]
    with framework.accelerate():
        loss = sdpa(*inputs, mask).sin().sum() if ours == "forward" else None
    loss = sdpa(*inputs, mask).sin().sum() if loss is None else loss
    with framework.accelerate() as handle:
        if ours == "forward":
            handle.undo()
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), tuple(expected))


def test_a_growing_cache_builds_no_program_for_each_length(builds):
    with framework.accelerate():
        for length in range(70, 90):
            key, mask = torch.randn(1, 2, length, 8), torch.zeros(1, 1, 1, length)
            sdpa(torch.randn(1, 4, 1, 8), key, key, mask, enable_gqa=True)
    assert len(builds) == 1


def test_dropout_follows_the_seed_and_matches_the_weights():
    query, key, value = qkv(2, 3, 40, 8)
    with framework.accelerate() as handle:
        torch.manual_seed(1)
        out, weights = torch._scaled_dot_product_attention_math(query, key, value, None, 0.25)
        torch.manual_seed(1)
        assert torch.equal(out, sdpa(query, key, value, dropout_p=0.25))
    assert handle.taken == 2
    torch.testing.assert_close(weights @ value, out)
    assert 0.2 < (weights == 0).float().mean() < 0.3


def test_edits_in_place_that_pytorch_allows_are_allowed():
    def model(query, key, value):
        query, mask = query * 2, torch.eye(9)
        out = sdpa(query, key, value, mask).mul_(3)
        query.zero_(), mask.zero_()
        return out

    assert compare(model, *qkv(1, 9, 8)).taken == 1


def test_pytorch_s_choice_of_math_is_kept():
    with sdpa_kernel(SDPBackend.MATH):
        assert compare(sdpa, *qkv(), tolerance=0).taken == 0
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().requires_grad_(False)
        assert compare(layer, torch.randn(2, 9, 8), tolerance=0).taken == 0


def test_gradients_that_pytorch_makes_contiguous_are():
    def flat_gradients(query, key, value):
        grads = torch.autograd.grad(sdpa(query, key, value).sin().sum(), (query, value))
        return torch.cat([grad.view(-1) for grad in grads])

    assert compare(flat_gradients, *qkv(3, 9, 8)).taken == 1


def test_every_thread_and_autocast():
    with framework.accelerate() as handle:
        thread = threading.Thread(target=sdpa, args=qkv())
        thread.start(), thread.join()
        with torch.inference_mode():
            sdpa(*qkv()), sdpa(*qkv(3, 9, 8))
    assert handle.taken == 3
    with torch.autocast("cpu", torch.bfloat16):
        for shape in ((2, 3, 9, 8), (3, 9, 8)):
            taken = compare(sdpa, *qkv(*shape), tolerance=5e-2).taken
            assert taken == (torch.bfloat16 in limits.DTYPES)


class Block(nn.Module):
    """As timm writes attention."""

    def __init__(self, has_bias=False):
        super().__init__()
        self.qkv = nn.Linear(24, 72)
        self.bias = nn.Parameter(torch.randn(3, 9, 9)) if has_bias else None

    def forward(self, x):
        parts = self.qkv(x).reshape(len(x), -1, 3, 3, 8).permute(2, 0, 3, 1, 4)
        return sdpa(*parts.unbind(0), attn_mask=self.bias).transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_follows_the_switch(has_bias, grad_mode):
    torch.compiler.reset()
    block, x = Block(has_bias), torch.randn(2, 9, 24)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    with grad_mode():
        assert compare(block, x).taken == 1
        with framework.accelerate():
            torch.testing.assert_close(with_grads(compiled, x), with_grads(block, x))
        assert compare(compiled, x).taken == (not has_bias)


def test_inductor_gets_the_strides_that_it_expects():
    torch.compiler.reset()
    assert compare(torch.compile(sdpa, fullgraph=True), *qkv()).taken == 1


@pytest.mark.parametrize("has_bias", [False, True])
def test_saved_programs_hold_no_op_of_ours(has_bias):
    block, x, file = Block(has_bias), torch.randn(2, 9, 24), io.BytesIO()
    with framework.accelerate():
        exported = torch.export.export(block, (x,))
        decomposed = exported.run_decompositions()
        torch.jit.save(torch.jit.trace(block, x), file)
    file.seek(0)
    traced = torch.jit.load(file)
    for model in (exported.module(), decomposed.module(), traced):
        assert "framework" not in str(model.graph)
        torch.testing.assert_close(model(x), block(x))
    assert compare(traced, x).taken == 1


@pytest.mark.parametrize("shape", [(2, 3, 9, 8), (3, 9, 8)])
def test_function_transforms(shape):
    def loss(x):
        return sdpa(x, x.cos(), x).sin().sum()

    x = torch.randn(2, *shape)
    compare(torch.vmap(torch.func.grad(loss)), x)
    if len(shape) == 3:
        compare(lambda x: torch.func.jvp(loss, (x,), (x,))[1], x[0])


def test_second_derivatives_wherever_pytorch_has_them():
    def penalty(*inputs):
        grads = torch.autograd.grad(sdpa(*inputs).sin().sum(), inputs, create_graph=True)
        return sum(grad.square().mean() for grad in grads)

    assert compare(penalty, *qkv(3, 9, 8)).taken == 1
    with torch.autograd.graph.save_on_cpu():
        assert compare(penalty, *qkv(3, 9, 8)).taken == 1


def test_jagged_tensors():
    rows = [torch.randn(n, 3, 8) for n in (4, 9)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    compare(lambda: sdpa(x, x, x).values())


PADDING = torch.arange(9) >= torch.tensor([[9], [4]])
CAUSAL = torch.ones(9, 9, dtype=torch.bool).triu(1)
MASKS = [(None, None), (None, PADDING), (CAUSAL, None), (CAUSAL, PADDING.flip(1))]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("mask", "padding"), MASKS)
def test_pytorch_s_own_modules(training, batch_first, mask, padding):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).train(training)
    attention = copy.deepcopy(layer.self_attn).train(training)
    nn.init.normal_(attention.in_proj_bias)
    x = torch.randn((2, 9, 16) if batch_first else (9, 2, 16))
    with torch.set_grad_enabled(training):
        assert compare(encoder, x, mask, padding).taken == 2
        assert (
            compare(
                lambda x: attention(x, x, x, padding, False, mask)[0], x.requires_grad_(training)
            ).taken
            == 1
        )
        assert compare(lambda x: attention(x, x, x, padding, True, mask)[1], x).taken == 0


def test_the_inference_path_under_autocast():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 9, 16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        handle = compare(encoder, x, tolerance=5e-2)
    assert handle.taken == (torch.bfloat16 in limits.DTYPES)


def test_a_diffusion_unet_and_transformer():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    dit = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8).eval()
    x, step = torch.randn(2, 4, 8, 8, requires_grad=True), torch.tensor([3, 7])
    text, present = torch.randn(2, 9, 12), ~PADDING
    handle = compare(lambda x: unet(x, step, text, encoder_attention_mask=present).sample, x)
    assert (handle.taken, handle.left) == (8, {})
    assert compare(lambda x: dit(x, step, step).sample, x).taken == 2


def test_undoing_leaves_no_trace():
    def tables():
        return [torch._C._dispatch_dump(f"aten::{name}") for name, *_ in torch_switch._KERNELS]

    before = tables()
    with framework.accelerate() as handle:
        assert tables() != before
    sdpa(*qkv())
    assert (tables(), handle.taken, handle.left) == (before, 0, {})


def test_pytorch_may_be_imported_afterwards_and_the_switch_left_on():
    code = """
import framework
handle = framework.accelerate()
import torch
torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 2, 4, 128, 32))
print(handle.taken)
"""
    done = python("-c", code)
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_undo_while_another_thread_is_in_a_call():
    code = """
import time, torch, framework
from concurrent.futures import ThreadPoolExecutor
x, is_done = torch.randn(1, 2, 8, 8, requires_grad=True), False
def train():
    while not is_done:
        for y in x, x[0]:
            torch.nn.functional.scaled_dot_product_attention(y, y, y).sum().backward()
with ThreadPoolExecutor() as pool:
    training = pool.submit(train)
    for _ in range(300):
        with framework.accelerate():
            time.sleep(0.001)
    is_done = True
training.result()
"""
    python("-c", code)

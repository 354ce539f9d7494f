"""`torch.func`, batched gradients, forward mode and second derivatives, on every op."""

import pytest

import framework
from framework.base import registry
from framework.base.dtypes import FLOAT64
from framework.runtime.autodiff import has_gradient
from tests.interop.calls import differentiable, good_calls, listed

torch = pytest.importorskip("torch")

from torch import func  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as sdpa  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.interop.torch_calls import qkv, tensors  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")
every_op_with_gradients = pytest.mark.parametrize(
    "op", [op for op in registry.built_in() if op.backward], ids=lambda op: op.name
)
STEP = 1e-6  # of central differences


@pytest.fixture(autouse=True)
def on_math():
    """The rules are the same for every backend, and this one compiles nothing."""
    torch.manual_seed(0)
    with framework.sdpa_kernel("math"):
        yield


def losses(op):
    """For each sample, a number as a function of the tensors that have gradients, and those."""
    for kwargs in good_calls(op, FLOAT64):
        given = tensors(kwargs | {"backend": None} if "backend" in kwargs else kwargs)
        names = [name for name in differentiable(op, kwargs) if name in given]

        def loss(*inputs, given=given, names=names):
            torch.manual_seed(0)
            call = given | dict(zip(names, inputs, strict=True))
            results = listed(op.function(**call))
            outputs = [op.outputs[n].name for n in op.returned_positions(op.bind(**call))]
            pairs = zip(outputs, results, strict=True)
            kept = [x for name, x in pairs if x is not None and has_gradient(op, name)]
            return sum(x.where(x.isfinite(), 0).sin().sum() for x in kept)

        if names:
            yield loss, tuple(given[name].double() for name in names)


def gradients(loss, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)


def func_gradients(loss, inputs):
    return func.grad(loss, tuple(range(len(inputs))))(*inputs)


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


@every_op_with_gradients
def test_forward_mode_and_second_derivatives(op):
    for loss, inputs in losses(op):
        along, first = tuple(map(torch.randn_like, inputs)), gradients(loss, inputs)
        assert_close(func_gradients(loss, inputs), first)
        assert_close(func.jvp(loss, inputs, along), (loss(*inputs), dot(first, along)))

        ahead, behind = (
            gradients(loss, [x + step * dx for x, dx in zip(inputs, along, strict=True)])
            for step in (STEP, -STEP)
        )
        expected = [(a - b) / (2 * STEP) for a, b in zip(ahead, behind, strict=True)]
        leaves = [x.clone().requires_grad_() for x in inputs]
        first = torch.autograd.grad(
            loss(*leaves), leaves, create_graph=True, materialize_grads=True
        )
        found = torch.autograd.grad(dot(first, along), leaves, materialize_grads=True)
        assert_close(found, tuple(expected), rtol=1e-5, atol=1e-5)


@every_op_with_gradients
def test_per_sample_gradients(op):
    for loss, (lead, *rest) in losses(op):
        leads = torch.stack([lead, lead.cos()])
        alone = [gradients(loss, (x, *rest)) for x in leads]
        for count in {1, 1 + len(rest)}:
            mapped = torch.vmap(
                func.grad(loss, tuple(range(count))), (0, *[None] * len(rest)), randomness="same"
            )
            expected = tuple(map(torch.stack, zip(*alone, strict=True)))[:count]
            assert_close(mapped(leads, *rest), expected)


def ours(query, key, value):
    return framework.scaled_dot_product_attention(query, key, value, is_causal=True)


def theirs(*inputs):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = sdpa(*(x.transpose(1, 2) for x in inputs), is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def mapped_backward(function, x):
    out = function(x := x.clone().requires_grad_())
    return torch.vmap(lambda grad: torch.autograd.grad(out, x, grad))(
        torch.stack([out, -out.exp()])
    )


def tangent_of_pullback(function, x):
    out, pullback = func.vjp(function, x)
    return func.jvp(pullback, (out,), (out.cos(),))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


TRANSFORMS = {
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(f)(x),
    "reverse twice": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "forward twice": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "reverse of forward": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "reverse three times": lambda f, x: func.jacrev(func.jacrev(func.jacrev(f)))(x),
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "batched hessian": lambda f, x: torch.autograd.functional.hessian(
        lambda x: f(x).sum(), x, vectorize=True
    ),
    "dual tensors": dual_tangent,
    "vmap of backward": mapped_backward,
    "forward of a pullback": tangent_of_pullback,
    "nested vmap": lambda f, x: torch.vmap(torch.vmap(f, 1), 2)(x[:, None, None] * x * x[:, None]),
    "grad of vmap": lambda f, x: func.grad(lambda x: torch.vmap(f)(x[:, None] * x).sum())(x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "compiled": lambda f, x: compiled(torch.vmap(func.jacrev(f)))(x[:, None] * x),
    "compiled jvp": lambda f, x: compiled(lambda x: func.jvp(f, (x,), (x,)))(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_compose_as_on_pytorch_s_own_attention(name):
    query, key, value = qkv(3, dtype=torch.float64)

    def through(attend):
        return lambda x: attend(query * x[0], key * x[1], value + x[2]).sin().sum((1, 2, 3))

    x = torch.randn(3, dtype=torch.float64)
    assert_close(*(TRANSFORMS[name](through(attend), x) for attend in (ours, theirs)))


def test_vmap_makes_one_call_for_all_slices(launches):
    query, key, value = qkv()
    queries, lengths = torch.stack([query, -query, query.cos()]), torch.randint(10, (3, 2))

    def attend(query, lengths):
        return framework.attention(query, key, value, kv_lens=lengths, softcap=2.0)

    def slope(query, lengths):
        return func.jvp(lambda x: attend(x, lengths), (query,), (query,))[1]

    found = torch.vmap(attend)(queries, lengths)
    assert [call["query"].shape for call in launches] == [(6, 9, 4, 8)]
    assert_close(found, torch.stack([*map(attend, queries, lengths)]))
    assert_close(torch.vmap(slope)(queries, lengths), torch.stack([*map(slope, queries, lengths)]))


def test_vmap_s_randomness_is_honoured():
    def attend(x):
        return framework.attention(x, x, x, dropout_p=0.5)

    twins = qkv()[0].expand(2, -1, -1, -1, -1)
    assert torch.equal(*torch.vmap(attend, randomness="same")(twins))
    assert not torch.equal(*torch.vmap(attend, randomness="different")(twins))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(attend)(twins)


def test_vmap_writes_each_slice_s_cache():
    def write(keys, values, rows):
        return framework.write_kv_cache(keys, values, rows, -rows, [[0]], [2])[0]

    (keys, values), rows = torch.zeros(2, 3, 1, 4, 2, 8), torch.randn(3, 1, 2, 2, 8)
    torch.vmap(write)(keys, values, rows)
    assert_close(values[:, :, :2], -rows)
    with pytest.raises(ValueError, match="must be mapped"):
        torch.vmap(write, (0, None, 0))(keys, values[0], rows)


def test_hidden_data_does_not_reach_a_derivative():
    variant = framework.define("""
    - op : decayed
      args : (Tensor query, Tensor key, Tensor value, Tensor gain, IntArray kv_lens)
      score : score * gain[h] * log(i - j + 1) + (sqrt(score) if score > 0 else 0)
      keep : j <= i
    """).decayed
    query, key, value = qkv(3, 5, torch.float64)
    key[1, 2:], value[1, 2:] = torch.nan, torch.inf

    def loss(*inputs):
        return variant(*inputs, [5, 2]).sin().sum()

    inputs = query, key, value, torch.rand(4, dtype=torch.float64)
    along = tuple(map(torch.randn_like, inputs))
    first, by_forward = func.jvp(lambda *x: func_gradients(loss, x), inputs, along)
    assert_close(first, gradients(loss, inputs))
    assert_close(by_forward, func_gradients(lambda *x: dot(func_gradients(loss, x), along), inputs))


def test_a_call_with_no_gradients_has_no_tangent():
    query, key, value = qkv()

    def attend(x):
        return framework.attention(x, key, value, block_table=[[0], [1]], kv_lens=[9, 9])

    with pytest.raises(NotImplementedError, match="attention: this call has no forward-mode"):
        func.jvp(attend, (query,), (query,))


def test_the_flop_counter_counts_as_for_pytorch_s_own_ops():
    def counts(function, *inputs):
        with FlopCounterMode(display=False) as counter:
            out = function(*inputs)
            forward = counter.get_total_flops()
            out.sum().backward()
        return forward, counter.get_total_flops() - forward

    inputs = qkv(5, 7, requires_grad=True)
    forward, backward = counts(ours, *inputs)
    assert (forward, backward) == (counts(theirs, *inputs)[0], 2.5 * forward)
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((5, 8), (8, 12)))
    expected = counts(lambda x: x @ weight @ weight.T, x)
    assert counts(framework.fused_feedforward, x, weight, weight.T) == expected


@every_op_with_gradients
def test_the_flop_counter_takes_every_call(op):
    with FlopCounterMode(display=False) as counter:
        for loss, inputs in losses(op):
            gradients(loss, inputs)
    has_products = not any(word in op.name for word in ("merge", "layer_norm", "rotary"))
    assert (counter.get_total_flops() > 0) == has_products


def test_calls_show_in_the_profiler():
    with torch.profiler.profile() as profile:
        framework.attention(*qkv(requires_grad=True)).sum().backward()
    assert {"framework::attention", "framework::attention_grad"} <= {
        x.name for x in profile.events()
    }


def test_a_tensor_with_no_gradient_may_want_one():
    """Rotary tables are constants, even where they come from a learned frequency."""

    def loss(x, angles):
        turned = framework.fused_rotary_position_embedding(x, sin=angles.sin(), cos=angles.cos())
        return turned[0].sin().sum()

    x, angles = torch.randn(1, 5, 2, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(loss(x, angles), x)
    assert_close(func.grad(loss, (0, 1))(x, angles), (expected, torch.zeros(5, 8)))
    assert not func.grad(loss, 1)(x.detach(), angles).any()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(torch.autograd.grad(compiled(x, angles), x)[0], expected)
    (first,) = torch.autograd.grad(loss(x, angles), x, create_graph=True)
    first.square().sum().backward()
    assert x.grad.any()

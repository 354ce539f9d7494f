"""`Tensor[]`, and gradients for any output, through every interface."""

import importlib
import io
import re
import sys

import numpy as np
import pytest

import framework
from codegen.__main__ import main
from codegen.parse import parse
from codegen.source import SpecError
from framework import MetaTensor
from framework.base import registry
from framework.runtime.lists import flat_op
from framework.testing import assert_close, opcheck, samples
from tests.support import ROOT

SPEC = ROOT / "tests/codegen/toy_ops.yaml"
NAMES = ["layers", "running_sums", "remember", "moments", "halves"]
NO_GRADIENT = {"moments": lambda result: (result[0], result[-2])}


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    out, before = tmp_path_factory.mktemp("toys") / "toys.py", set(registry.OPS)
    assert main([str(SPEC), "--out", str(out), "--docs", str(out.with_suffix(".md"))]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(out.parent)
        module = importlib.import_module("toys")
    yield module
    del sys.modules["toys"]
    for name in set(registry.OPS) - before:
        del registry.OPS[name]


def mapped(function, tree):
    """`function` of each tensor in nested lists, tuples and dicts."""
    if isinstance(tree, dict):
        return {name: mapped(function, each) for name, each in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(mapped(function, each) for each in tree)
    return function(tree) if hasattr(tree, "shape") else tree


def leaves(tree):
    mapped((found := []).append, tree)
    return found


def assert_same(found, expected, to_numpy=np.asarray):
    assert mapped(lambda _: 0, found) == mapped(lambda _: 0, expected)
    for pair in zip(leaves(mapped(to_numpy, found)), leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6, strict=True)


def calls(op):
    good = (sample for sample in op.op.samples if "raises" not in sample)
    return [samples.build(op.op, sample, np.dtype("float32")) for sample in good]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(ops, name, target):
    assert opcheck(getattr(ops, name), [target], ["float64", "float32"])


def test_opcheck_finds_a_wrong_gradient_in_a_list(generate, beside):
    source = SPEC.with_name("toy_kernels.py").read_text("utf-8")
    beside("wrong", source.replace("inputs[n].T @ grad", "inputs[n].T @ grad * (n + 1)"))
    ops = generate(SPEC.read_text("utf-8").replace("tests.codegen.toy_kernels", "wrong"))
    with pytest.raises(AssertionError, match=r"weights\[1\]'s gradient"):
        opcheck(ops.layers, [framework.testing.CPU], ["float64"])


def test_results_and_gradients_have_the_form_of_the_lists(ops):
    a, b = np.array([[1.0, 2.0]]), np.array([[10.0, 20.0]])
    sums, pullback = framework.vjp(ops.running_sums, (a, b), extra=1)
    assert_same(sums, [a, a + b, a + b])
    assert_same(pullback([a, None, b]), {"xs": [a + b, b]})
    assert ops.running_sums([a], extra=-1) == []
    with pytest.raises(ValueError, match="running_sums: sums must be a list of 3, got 2"):
        pullback([a, b])

    (out, hidden), pullback = framework.vjp(ops.layers, a, [], gain=3)
    assert_same((out, hidden), (3 * a, []))
    assert_same(pullback(b), {"x": 3 * b, "weights": []})
    assert_same(pullback(b, wrt=["weights"]), {"weights": []})
    with pytest.raises(ValueError, match="wrt names 'biases'"):
        pullback(b, wrt=["biases"])


def test_a_list_is_written_in_place(ops):
    x, caches = np.ones(3), [np.zeros(3), np.ones(3)]
    out, written, before = ops.remember(x, caches)
    assert all(a is b for a, b in zip(written, caches, strict=True))
    assert_same([out, caches, before], [2 * x, [x, 2 * x], [0 * x, x]])
    assert_same(ops.remember(x), (2 * x, None))
    assert_same(ops.remember(x, []), (2 * x, [], []))
    caches[1].flags.writeable = False
    with pytest.raises(ValueError, match=r"caches\[1\] is read-only"):
        ops.remember(x, caches)


def test_gradients_line_up_with_the_outputs_that_were_returned(ops):
    x, one = np.array([[1.0, -2.0]]), np.ones(1)
    _, pullback = framework.vjp(ops.moments, x)
    assert_same(pullback(one), {"x": 0 * x + 1})
    assert_same(pullback((None, None, None, one)), {"x": 2 * x})
    with pytest.raises(ValueError, match="grad must be an array for each of"):
        pullback((None, one, x))
    _, pullback = framework.vjp(ops.moments, x, with_cubes=True)
    assert_same(pullback((None, None, one)), {"x": 3 * x * x})


def test_questions_about_a_call(ops):
    x, weight = MetaTensor([None, 4], "float32"), MetaTensor([4, 2], "float32")
    out = MetaTensor([None, 2], "float32")
    assert framework.infer_meta(ops.layers, x, [weight]) == (out, [out])
    explained = framework.explain(ops.layers, **calls(ops.layers)[0])
    assert "toy_kernels.layers" in str(explained.program)
    with pytest.raises(TypeError, match="layers: weights must be a list of tensors, got ndarray"):
        ops.layers(np.ones((1, 4)), np.ones((2, 4, 4)))


def test_a_kernel_may_call_an_op_with_lists(ops, generate, beside):
    beside(
        "twice",
        "def infer(xs):\n    return xs\n"
        "def forward(program, xs, out):\n"
        "    once = program.op('toys.running_sums', 'math', xs=xs)\n"
        "    program.op('toys.running_sums', 'math', xs=once, sums=out)\n",
    )
    twice = generate(
        "- op : twice\n  args : (Tensor[] xs)\n  output : Tensor[]{xs.size()}\n"
        "  infer_meta : {func : twice.infer}\n"
        "  kernel : {func : {device : cpu, run : twice.forward, builds : true}}\n"
    ).twice
    x = np.ones(2)
    assert_same(twice([x, x, x]), [x, 3 * x, 6 * x])


def check_library(op, call, wrap, to_numpy, wants, backward):
    """Each sample gives what NumPy does, and so does a loss on the last output alone or on all."""
    for kwargs in calls(op):
        given = mapped(wrap, mapped(np.copy, kwargs))
        expected = op(**(after := mapped(np.copy, kwargs)))
        assert_same(call(**given), expected, to_numpy)
        assert_same(given, after, to_numpy)
        if op.op.backward is None or not leaves(expected):
            continue
        for first in (0, -1):
            result = call(**(given := mapped(lambda x: wants(wrap(x)), kwargs)))
            constant = NO_GRADIENT.get(op.__name__, lambda _: ())(result)
            chosen = [x for x in leaves(result) if not any(x is c for c in constant)][first:]
            backward(sum((x * x).sum() for x in chosen), constant)
            ids = set(map(id, chosen))
            grads = mapped(lambda x, ids=ids: 2 * to_numpy(x) if id(x) in ids else None, result)
            for name, truth in framework.vjp(op, **kwargs)[1](grads).items():
                assert_same(mapped(lambda x: x.grad, given[name]), truth, to_numpy)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("name", NAMES)
def test_pytorch(ops, name, mode):
    torch, op = pytest.importorskip("torch"), getattr(ops, name)

    def backward(loss, constant):
        assert not any(x.requires_grad for x in constant)
        loss.backward()

    def compiled(**kwargs):
        torch.compiler.reset()
        return torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)(**kwargs)

    call = op if mode == "eager" else compiled
    wants = torch.Tensor.requires_grad_
    check_library(op, call, torch.from_numpy, lambda x: x.detach().numpy(), wants, backward)


def test_pytorch_takes_more_tensors_than_a_schema_has_arguments(ops):
    torch = pytest.importorskip("torch")
    x, weights = torch.ones(1, 1), [torch.full((1, 1), 2.0) for _ in range(70)]
    weights[-1].requires_grad_()
    call = torch.compile(lambda: ops.layers(x, weights)[0], backend="aot_eager", fullgraph=True)
    found, expected = call(), x
    for weight in weights:
        expected = torch.tanh(expected @ weight)
    grads = [torch.autograd.grad(y, weights[-1])[0].numpy() for y in (found, expected)]
    assert_close(*grads, 1e-5)


def test_pytorch_s_transforms(ops):
    torch = pytest.importorskip("torch")
    xs, weights = torch.randn(4, 2, 3), [torch.eye(3), torch.ones(3, 1)]

    def per_sample(layers):
        gradient = torch.func.grad(lambda weights, x: layers(x, weights).sum())
        return torch.vmap(gradient, (None, 0))(weights, xs)

    def ours(x, weights):
        return ops.layers(x, weights)[0]

    expected = per_sample(lambda x, weights: ((x @ weights[0]).tanh() @ weights[1]).tanh())
    torch.testing.assert_close(per_sample(ours), expected)
    with pytest.raises(RuntimeError, match="layers: there is no second derivative"):
        torch.func.jacrev(torch.func.jacrev(ours))(xs[0], weights)


def test_pytorch_exports_and_autocasts(ops):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def forward(self, x, weights):
            return ops.layers(x, weights)

    args = torch.ones(2, 3), [torch.eye(3), torch.ones(3, 1)]
    torch.export.save(torch.export.export(Model(), args), saved := io.BytesIO())
    flat_op.cache_clear()
    expected = ops.layers(*mapped(np.asarray, args))
    assert_same(torch.export.load(saved).module()(*args), expected)
    with torch.autocast("cpu", torch.float16):
        assert {x.dtype for x in leaves(ops.layers(*args))} == {torch.float16}


@pytest.mark.parametrize("name", NAMES)
def test_paddle(ops, name):
    paddle, op = pytest.importorskip("paddle"), getattr(ops, name)

    def wants(tensor):
        tensor.stop_gradient = False
        return tensor

    def backward(loss, constant):
        assert all(x.stop_gradient for x in constant)
        loss.backward()

    check_library(op, op, paddle.to_tensor, lambda x: x.numpy(), wants, backward)
    assert ops.running_sums([wants(paddle.ones([2]))], extra=-1) == []


def test_jax(ops):
    jax, kwargs = pytest.importorskip("jax"), calls(ops.layers)[1]
    result, pullback = framework.vjp(ops.layers, **mapped(jax.numpy.asarray, kwargs))
    expected, expected_pullback = framework.vjp(ops.layers, **kwargs)
    assert all(isinstance(x, jax.Array) for x in leaves(result))
    assert_same([result, pullback(result)], [expected, expected_pullback(expected)])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("(hidden){weights.size()}", "(hidden)", "needs its length in braces"),
        ("(hidden){weights.size()}", "(hidden){x.size()}", "found {x.size()}"),
        ("Tensor(out), Tensor[](hidden){", "Tensor(out){1}, Tensor[](hidden){", "expected an out"),
        ("Tensor[](biases_grad)", "Tensor(biases_grad)", "must be a Tensor[]"),
        ("Tensor[](caches_out)", "Tensor[](caches_out){3}", "declare it as"),
        ("Tensor[](caches_out)", "Tensor(caches_out)", "declare it as"),
        ("biases = None", "biases = {}", "cannot default to {}"),
        ("Tensor[](hidden), ", "Tensor(hidden), ", "outputs differ"),
        ("Tensor[] hidden_grad", "Tensor[] inputs_grad", "unknown argument 'inputs_grad'"),
    ],
)
def test_faults_in_the_spec(tmp_path, old, new, cause):
    (tmp_path / "spec.yaml").write_text(SPEC.read_text("utf-8").replace(old, new))
    with pytest.raises(SpecError, match=rf"spec\.yaml:\d+: .*{re.escape(cause)}"):
        parse(tmp_path / "spec.yaml")

"""Calls that PyTorch records in one setting and runs in another."""

import pytest

import framework
from tests.support import python

torch = pytest.importorskip("torch")

from tests.interop.torch_calls import qkv  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(torch.nn.Module):
    def forward(self, query, key, value):
        out = framework.attention(query, key, value, causal=True, dropout_p=0.3)
        weight = key.reshape(-1, 8)[:12]
        return framework.fused_feedforward(out.flatten(0, 1), weight.T, weight)


def with_grads(function, given):
    torch.manual_seed(0)
    out = function(*given)
    return out, *torch.autograd.grad(out.sin().sum(), given)


@pytest.mark.parametrize("tracer", ["export", "jit"])
def test_a_graph_recorded_without_gradients_gives_them(tracer):
    with torch.no_grad():
        if tracer == "jit":
            recorded = torch.jit.trace(Model(), qkv(), check_trace=False)
        else:
            recorded = torch.export.export(Model(), tuple(qkv())).module()
    given = qkv(requires_grad=True)
    torch.testing.assert_close(with_grads(recorded, given), with_grads(Model(), given))


def test_func_grad_may_pass_a_call_by():
    given = qkv()
    found = torch.func.grad(lambda gain: (gain * framework.attention(*given)).sum())(torch.ones(()))
    torch.testing.assert_close(found, framework.attention(*given).sum())


@pytest.mark.parametrize(
    ("backend", "budget"), [("aot_eager", 0), ("aot_eager", 0.5), ("inductor", 0.1)]
)
def test_compiled_dropout_keeps_its_mask_under_a_memory_budget(backend, budget):
    """The output is linear in the value, so a gradient with forward's mask gives the sum back."""

    def model(query, key, value):
        for _ in range(3):
            value = framework.attention(query, key, value, dropout_p=0.5)[:, :, ::2]
        return value.sum(1).sin()

    torch.compiler.reset()
    query, key, value = qkv(40, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        function = torch.compile(model, backend=backend, fullgraph=True)
        for _ in range(2):
            out = function(query, key, value * 1e-3).asin().sum()
            (grad,) = torch.autograd.grad(out, value)
            torch.testing.assert_close((grad * value).sum(), out, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("order", ["torch, framework", "framework, torch"])
def test_saved_programs_load_in_a_new_process(order, tmp_path):
    torch.export.save(torch.export.export(Model(), tuple(qkv())), tmp_path / "model.pt2")
    torch.jit.trace(Model(), qkv(), check_trace=False).save(tmp_path / "model.pt")
    torch.manual_seed(0)
    torch.save((qkv(), Model()(*qkv())), tmp_path / "call.pt")
    code = f"""
import {order}
given, expected = torch.load('call.pt')
for model in (torch.export.load('model.pt2').module(), torch.jit.load('model.pt')):
    torch.manual_seed(0)
    print(torch.equal(model(*given), expected))
"""
    assert python("-c", code, cwd=tmp_path).stdout == "True\nTrue\n"


def test_an_outside_op_is_registered_as_it_is_imported(tmp_path):
    python("-m", "codegen", "examples/variants/prefix_lm.yaml", "--out", tmp_path / "mine.py")
    code = """
import framework.interop.torch.views, torch, mine
print(hasattr(torch.ops.framework, 'mine_prefix_lm_attention'))
"""
    assert python("-W", "error::RuntimeWarning", "-c", code, cwd=tmp_path).stdout == "True\n"


def test_an_unsupported_pytorch_still_imports(tmp_path):
    (tmp_path / "torch.py").write_text("name = 'stand-in'")
    done = python("-c", "import framework, torch; print(torch.name)", cwd=tmp_path)
    assert done.stdout == "stand-in\n"
    assert done.stderr.count("could not register") == 1


@pytest.mark.parametrize("how", ["eager", "traced", "compiled"])
def test_a_lazily_negated_cache_is_refused_before_anything_is_written(how):
    def write(keys, values, rows):
        framework.write_kv_cache(keys, values, rows, rows, [[0]], [1])
        return rows + 1

    keys, rows = torch.zeros(1, 4, 2, 8), torch.ones(1, 1, 2, 8)
    values = torch.zeros(keys.shape, dtype=torch.complex64).conj().imag
    torch.compiler.reset()
    for _ in range(3):
        with pytest.raises(Exception, match="write_kv_cache: value_cache is a lazily negated"):
            if how == "traced":
                torch.jit.trace(write, (keys, values, rows))
            else:
                function = torch.compile(write, backend="aot_eager") if how == "compiled" else write
                function(keys, values, rows)
    assert not keys.any()
    assert not values.any()

import functools
import importlib
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import framework
from framework import attn_bias
from framework.base import registry
from framework.base.dtypes import BFLOAT16
from framework.runtime import building
from framework.runtime.lists import bound
from tests.interop.calls import converted, differentiable, every_op, good_calls, listed

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.symbolic_shapes import ShapeEnv  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from framework.interop.torch.custom_ops import custom_op  # noqa: E402
from tests.interop.torch_calls import check_call, qkv, tensors  # noqa: E402

ROOT = Path(framework.__file__).parent.parent


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def run_with_grads(function, given):
    torch.manual_seed(0)
    out = function(*given)
    return out, *torch.autograd.grad(out.square().sum(), given)


def assert_same_run(function, reference, given):
    expected = run_with_grads(reference, given)
    torch.testing.assert_close(run_with_grads(function, given), expected, rtol=0, atol=0)


def through_custom_op(op, /, **kwargs):
    op, args = bound(op, **kwargs)
    return custom_op(op).call(args)


@every_op
def test_custom_op_matches_numpy(op):
    for kwargs in good_calls(op):
        check_call(op, kwargs, functools.partial(through_custom_op, op))


@every_op
def test_compiles_whole_with_dynamic_shapes(op):
    check_call(op, good_calls(op)[0], compiled(op.function, dynamic=True))


@every_op
def test_fake_shapes_match_for_every_sample(op):
    for kwargs in good_calls(op):
        given = tensors(kwargs)
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            fakes = converted(given, mode.from_tensor, torch.Tensor)
            found = listed(op.function(**fakes))
        expected = listed(op.function(**given))
        assert [None if x is None else (tuple(map(int, x.shape)), x.dtype) for x in found] == [
            None if x is None else (x.shape, x.dtype) for x in expected
        ]


@every_op
def test_torch_opcheck(op):
    kwargs = good_calls(op)[0]
    flat, args = bound(op, **tensors(kwargs, differentiable(op, kwargs)))
    args = custom_op(flat).arguments(args)
    args = custom_op(flat)._packed(args) if op.has_lists else args
    assert set(torch.library.opcheck(custom_op(op).forward, args).values()) == {"SUCCESS"}


def test_new_lengths_and_offsets_do_not_recompile():
    def model(query, key, value):
        keys = key.shape[1]
        return framework.attention(
            query,
            key,
            value,
            window=(keys // 2, None),
            q_offset=keys - 3,
            kv_lens=[keys, 3],
            scale=0.3,
        )

    function = compiled(model, dynamic=True)
    assert_same_run(function, model, qkv(5, 11, requires_grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length, keys in ((17, 6), (9, 9)):
            assert_same_run(function, model, qkv(length, keys, requires_grad=True))


def test_a_size_that_depends_on_an_attribute_is_right_for_each_value():
    def weights(query, key, value, longest):
        bounds = np.array([0, 4, 9])
        return framework.flash_attn_unpadded(
            query[0], key[0], value[0], bounds, bounds, longest, 6, 0.5, return_softmax=True
        )[1].flatten()

    function = compiled(weights, dynamic=True)
    for longest in (5, 7):
        assert torch.equal(function(*qkv(), longest), weights(*qkv(), longest))


def test_backend_is_selected_at_run_time_and_reused(launches, builds, monkeypatch):
    orders, select = [], building.select
    monkeypatch.setattr(building, "select", lambda *a, **k: orders.append(a[3]) or select(*a, **k))
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(framework.attention, counter)
    for backend in ("math", "flash"):
        with framework.sdpa_kernel(backend):
            out = function(*qkv(requires_grad=True))
        out.sum().backward()
    assert [launch["plan"].selection.backend for launch in launches] == ["math", "flash"]
    assert (orders, counter.frame_count) == ([["math"], ["flash"]], 1)


def test_backend_argument_as_an_enum(launches):
    sdpa, backend = framework.scaled_dot_product_attention, framework.SDPBackend.MATH
    compiled(lambda *given: sdpa(*given, backend=backend))(*qkv())
    assert launches[0]["plan"].selection.backend == "math"


def test_bias_objects():
    def model(query, key, value):
        blocks = attn_bias.BlockDiagonalMask.from_seqlens([4, 5]).make_causal()
        biased = attn_bias.LowerTriangularMask().add_bias(query[0, :, 0, :1])
        out = framework.memory_efficient_attention(query, key, value, blocks)
        return framework.memory_efficient_attention(out, key, value, biased)

    assert_same_run(compiled(model), model, qkv(requires_grad=True, batch=1))


def test_equal_calls_draw_different_masks():
    def twice(*given):
        return [framework.attention(*given, dropout_p=0.5) for _ in range(2)]

    assert not torch.equal(*compiled(twice)(*qkv(requires_grad=True)))


def test_dropout_under_checkpointing():
    def block(query, key, value):
        return framework.attention(query, key, value, dropout_p=0.5).square()

    function = compiled(lambda *given: checkpoint(block, *given, use_reentrant=False))
    assert_same_run(function, block, qkv(requires_grad=True))


def test_autocast(launches):
    def model(*given):
        with torch.autocast("cpu", torch.bfloat16):
            return framework.attention(*given)

    assert_same_run(compiled(model), model, qkv(requires_grad=True))
    assert [launch["query"].dtype for launch in launches] == [BFLOAT16] * 2


def test_bad_call_names_the_argument():
    query, key, value = qkv()
    with pytest.raises(Exception, match="attention: expected the same length"):
        compiled(framework.attention)(query, key, value[:, 1:])


def test_export_keeps_the_length_dynamic():
    class Model(torch.nn.Module):
        def forward(self, query, key, value):
            return framework.attention(query, key, value, causal=True)

    length = torch.export.Dim("length")
    program = torch.export.export(Model(), tuple(qkv(5)), dynamic_shapes=[{1: length}] * 3)
    assert torch.equal(program.module()(*qkv(12)), Model()(*qkv(12)))


def test_an_outside_op_imported_late(tmp_path, monkeypatch):
    compiled(framework.attention)(*qkv())
    spec = """
        - op : attention
          args : (Tensor query, Tensor key, Tensor value, Tensor boost, int prefix = 2)
          score : score + boost[h, j]
          keep : j <= i or j < prefix
    """
    (tmp_path / "late.yaml").write_text(textwrap.dedent(spec))
    command = ["-m", "codegen", tmp_path / "late.yaml", "--out", tmp_path / "late_ops.py"]
    subprocess.run([sys.executable, *command], check=True, cwd=ROOT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry.OPS, "late_ops.attention", None)
    outside = importlib.import_module("late_ops").attention

    def reference(query, key, value, boost):
        seen = torch.ones(9, 9, dtype=torch.bool).tril() | (torch.arange(9) < 2)
        return framework.attention(query, key, value, mask=boost[:, None].where(seen, -torch.inf))

    given = [*qkv(requires_grad=True), torch.randn(4, 9, requires_grad=True)]
    with framework.sdpa_kernel("math"):
        assert_same_run(compiled(outside), outside, given)
        torch.testing.assert_close(run_with_grads(outside, given), run_with_grads(reference, given))


def test_inductor_in_a_process_whose_first_call_is_compiled():
    code = """
        import torch, framework

        def step(query, new, cache, table, lengths):
            framework.write_kv_cache(cache[0], cache[1], new[0], new[1], table, lengths)
            causal = framework.attn_bias.LowerTriangularMask()
            out = framework.memory_efficient_attention(query.transpose(1, 2), *new, causal)
            return framework.flash_attention(out, cache[0], cache[1])[0]

        results = []
        for function in (torch.compile(step, fullgraph=True, dynamic=True), step):
            for length in (5, 7):
                torch.manual_seed(0)
                query = torch.randn(2, 3, length, 8, requires_grad=True)
                new, cache = torch.randn(2, 2, length, 3, 8), torch.zeros(2, 2, 9, 3, 8)
                out = function(query, new, cache, torch.tensor([[1], [0]]), torch.tensor([8, 9]))
                results.append((out, cache, torch.autograd.grad(out.sum(), query)))
        torch.testing.assert_close(results[:2], results[2:])
        print(bool(results[0][1].any()))
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], cwd=ROOT)
    assert output.split()[-1] == b"True"

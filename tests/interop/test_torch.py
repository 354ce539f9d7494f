import subprocess
import sys
import weakref

import numpy as np
import pytest

import framework
from framework import attn_bias
from framework.base.dtypes import BFLOAT16, FLOAT32
from framework.kernels.cpu.attention import launch
from framework.kernels.cpu.host import openmp
from framework.runtime import building
from tests.interop.calls import bad_calls, converted, differentiable, every_op, good_calls, listed

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from framework.interop.torch.views import to_array  # noqa: E402
from tests.interop.torch_calls import check_call, qkv, tensors  # noqa: E402


def test_import_loads_no_heavy_library():
    code = (
        "import sys, framework\n"
        "print([*{'torch', 'paddle', 'numba', 'cupy', 'transformers'} & sys.modules.keys()])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@every_op
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_samples_match_numpy(op, dtype):
    for kwargs in good_calls(op, dtype):
        for _ in range(2):  # the second finds a program
            check_call(op, kwargs, op.function)
            check_call(op, kwargs, op.function, wanted=[])
        check_call(op, kwargs, op.function, wanted=differentiable(op, kwargs)[-1:])


@every_op
def test_bad_samples_raise_the_same_errors(op):
    for kwargs, error, text in bad_calls(op):
        with pytest.raises(error, match=op.name) as caught:
            op.function(**tensors(kwargs))
        assert text in str(caught.value)


@every_op
def test_introspection(op):
    for kwargs in good_calls(op):
        given = tensors(kwargs, differentiable(op, kwargs))
        assert framework.infer_meta(op, **given) == framework.infer_meta(op, **kwargs)
        assert framework.explain(op, **given) == framework.explain(op, **kwargs)


@every_op
def test_meta_tensors_get_their_shapes_from_infermeta(op):
    for kwargs in good_calls(op):
        given = converted(tensors(kwargs), lambda x: x.to("meta"), torch.Tensor)
        found = [None if x is None else (x.shape, x.is_meta) for x in listed(op.function(**given))]
        metas = listed(framework.infer_meta(op, **kwargs))
        assert found == [None if meta is None else (meta.shape, True) for meta in metas]


def test_agrees_with_torchs_attention():
    ours, theirs = qkv(requires_grad=True), qkv(requires_grad=True)
    out = framework.scaled_dot_product_attention(*ours, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in theirs), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    (out.sum() + expected.sum()).backward()  # a broadcast gradient
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_nothing_is_copied(launches, dtype, requires_grad):
    packed = torch.randn(2, 3, 2, 11, 8).to(dtype).requires_grad_(requires_grad)
    query, key, value = packed[:, :, :, 1:].transpose(2, 3).unbind(1)
    mask = torch.ones(10, dtype=torch.bool).expand(2, 2, 10, 10)
    out = framework.attention(query, key, value, mask=mask)
    for name, tensor in {"query": query, "value": value, "mask": mask, "out": out}.items():
        array = launches[0][name]
        assert array.ctypes.data == tensor.data_ptr()
        assert array.strides == tuple(step * array.itemsize for step in tensor.stride())


def test_inputs_stay_resizable():
    query, key, value = qkv()
    framework.attention(query, key, value)
    assert query.untyped_storage().resizable()


def test_a_lazily_negated_view_keeps_its_sign():
    query, key, value = qkv()
    negated = torch.complex(value, value).conj().imag
    torch.testing.assert_close(
        framework.attention(query, key, negated), -framework.attention(query, key, value)
    )


def test_a_gradient_that_is_zero_without_memory():
    query, key, value = qkv(requires_grad=True)
    framework.attention(query, key, value).sgn().sum().backward()
    assert not value.grad.any()


def test_freed_storage_is_a_type_error():
    query, key, value = qkv()
    key.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="key has no memory"):
        framework.attention(query, key, value)


def test_only_wanted_gradients_are_computed(builds, monkeypatch):
    seen, backward = [], launch._backward
    monkeypatch.setattr(launch, "_backward", lambda *args: seen.append(args[2]) or backward(*args))
    query, key, value = qkv()
    mask = torch.randn(9, 9)
    framework.attention(query, key.requires_grad_(), value, mask=mask).sum().backward()
    assert seen[0].mask is None
    assert key.grad.any()


def test_lse_alone_has_a_gradient():
    def lse(query, key, value):
        return framework.attention(query, key, value, return_lse=True)[1]

    assert torch.autograd.gradcheck(lse, qkv(3, dtype=torch.float64, requires_grad=True, batch=1))


def test_second_backward():
    query, key, value = qkv(requires_grad=True)
    loss = framework.attention(query, key, value, dropout_p=0.3).sum()
    (first,) = torch.autograd.grad(loss, query, retain_graph=True)
    assert torch.equal(first, torch.autograd.grad(loss, query)[0])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_learned_scale_is_refused_rather_than_left_untrained():
    with pytest.raises(TypeError, match="scale is not a tensor argument"):
        framework.attention(*qkv(), scale=torch.tensor(0.3, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("edited", ["key", "out", "kv_lens"])
def test_edits_of_saved_tensors_are_caught(edited, dtype):
    query, key, value = qkv(dtype=dtype)
    lengths = torch.tensor([9, 4])
    out = framework.attention(query.requires_grad_(), key, value, kv_lens=lengths)
    {"key": key, "out": out, "kv_lens": lengths}[edited].sub_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("container", [list, np.array])
def test_later_edits_of_host_indices_change_nothing(container):
    query, key, value = qkv(requires_grad=True)
    lengths = container([9, 4])
    out = framework.attention(query, key, value, kv_lens=lengths)
    lengths[1] = 9
    out.sum().backward()
    assert key.grad[1, :4].any()
    assert not key.grad[1, 4:].any()


def test_backward_frees_what_was_saved():
    query, key, value = qkv(requires_grad=True)
    doubled = key * 2
    alive = weakref.ref(doubled.untyped_storage())
    out = framework.attention(query, doubled, value)
    del doubled
    assert alive() is not None
    out.sum().backward()
    assert alive() is None


def test_backward_reuses_the_backend(builds, monkeypatch):
    orders, select = [], building.select
    monkeypatch.setattr(building, "select", lambda *a, **k: orders.append(a[3]) or select(*a, **k))
    with framework.sdpa_kernel("math"):
        out = framework.attention(*qkv(requires_grad=True))
    with framework.sdpa_kernel("flash"):
        out.sum().backward()
    assert orders == [["math"]]


def test_paged_call_fails_only_in_backward():
    query, key, value = qkv(requires_grad=True)
    out = framework.attention(query, key, value, block_table=[[0], [1]], kv_lens=[9, 9])
    with pytest.raises(ValueError, match="block_table has no gradients"):
        out.sum().backward()


def test_write_kv_cache_is_an_inplace_edit():
    _, key, value = qkv(3)
    caches = torch.zeros(2, 4, 2, 8), torch.zeros(2, 4, 2, 8)
    weight = torch.ones(8, requires_grad=True)
    reader = (caches[0] * weight).sum()
    returned = framework.write_kv_cache(*caches, key, value, [[1], [0]], [3, 3])
    assert returned[0] is caches[0]
    assert torch.equal(caches[1][[1, 0], :3], value)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        reader.backward()
    with pytest.raises(ValueError, match="no_grad"):
        framework.write_kv_cache(*caches, key * weight, value, [[1], [0]], [3, 3])


def test_bias_objects():
    pieces = [x[:, :length] for x, length in zip(qkv(requires_grad=True)[1:], (4, 7), strict=True)]
    blocks, joined = attn_bias.BlockDiagonalMask.from_tensor_list(pieces)
    bias = torch.randn(22, 22, requires_grad=True)
    for mask in (blocks.make_causal(), attn_bias.LowerTriangularMask().add_bias(bias)):
        out = framework.memory_efficient_attention(joined, joined, joined, mask)
        full = torch.from_numpy(mask.materialize((22, 22)))
        torch.testing.assert_close(out, framework.attention(joined, joined, joined, mask=full))
    out.square().sum().backward()
    assert bias.grad.tril().any()
    assert not bias.grad.triu(1).any()


def test_mixed_kinds_are_type_errors():
    query, key, value = qkv()
    with pytest.raises(TypeError, match="key is a NumPy array, but query is a PyTorch tensor"):
        framework.attention(query, key.numpy(), value)
    with pytest.raises(TypeError, match="attention: value is a PyTorch tensor, but"):
        framework.attention(query.numpy(), key.numpy(), value)
    with pytest.raises(TypeError, match="gradient of out is a NumPy array"):
        framework.vjp(framework.attention, query, key, value)[1](query.numpy())


def test_unusable_tensors_are_type_errors():
    query, key, value = qkv()
    with pytest.raises(TypeError, match="key must be a dense tensor"):
        framework.attention(query, key.to_sparse(), value)
    with pytest.raises(TypeError, match=r"value has dtype torch\.float8"):
        framework.attention(query, key, value.to(torch.float8_e5m2))
    with pytest.raises(TypeError, match="key is on meta but query is on cpu"):
        framework.attention(query, key.to("meta"), value)


def test_vjp():
    given = qkv(requires_grad=True)
    out, pullback = framework.vjp(framework.attention, *given, causal=True)
    assert not out.requires_grad
    found = pullback(out, wrt=["key"])
    framework.attention(*given, causal=True).backward(out)
    assert list(found) == ["key"]
    assert torch.equal(found["key"], given[1].grad)


def test_dropout_follows_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return [framework.attention(*qkv(), dropout_p=0.5) for _ in range(2)]

    first, second = draw(1)
    assert not torch.equal(first, second)
    assert torch.equal(second, draw(1)[1])
    assert not torch.equal(first, draw(2)[0])
    before = torch.get_rng_state()
    framework.scaled_dot_product_attention(*qkv(), dropout_p=0.5, training=False)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(reentrant):
    def block(query, key, value):
        return framework.attention(query, key, value, dropout_p=0.5).square()

    grads = []
    for run in (block, lambda *x: checkpoint(block, *x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        run(*(given := qkv(requires_grad=True))).sum().backward()
        grads.append([x.grad for x in given])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_autocast_converts_data_but_not_masks(launches):
    query, key, value = qkv(requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = framework.attention(query, key, value.bfloat16(), mask=torch.zeros(9, 9))
        assert framework.attention(*qkv(dtype=torch.float64)).dtype == torch.float64
    assert [launches[0][name].dtype for name in ("query", "key", "out")] == [BFLOAT16] * 3
    assert launches[0]["mask"].dtype == FLOAT32
    out.sum().backward()
    assert key.grad.dtype == torch.float32


@every_op
def test_every_op_runs_under_autocast(op):
    kwargs = good_calls(op)[0]
    with torch.autocast("cpu", torch.bfloat16):
        out = listed(op.function(**tensors(kwargs)))[0]
    in_bfloat16 = listed(framework.infer_meta(op, **good_calls(op, BFLOAT16)[0]))[0]
    writes = any(output.inplace in kwargs for output in op.outputs)
    assert to_array(out).dtype == (FLOAT32 if writes else in_bfloat16.dtype)


@pytest.mark.skipif(sys.platform != "linux", reason="other builds may lack GNU OpenMP")
def test_kernels_run_on_torchs_threads(monkeypatch, restore_threads):
    framework.set_num_threads(2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    teams, run = [], openmp.run
    monkeypatch.setattr(openmp, "run", lambda team, *rest: teams.append(team) or run(team, *rest))
    given = qkv(300)
    out = framework.attention(*given)
    assert np.array_equal(out.numpy(), framework.attention(*(x.numpy() for x in given)))
    (team,) = teams
    assert team.threads == 2
    torch.set_num_threads(count := team.library.omp_get_max_threads() + 1)
    assert team.library.omp_get_max_threads() == count
    torch.set_num_threads(count - 1)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_op_rather_than_its_result():
    def model(query, key, value):
        return framework.attention(query, key, value, causal=True)

    traced, other = torch.jit.trace(model, qkv(5), check_trace=False), qkv(7)
    assert torch.equal(traced(*other), model(*other))


def test_a_kept_program_takes_no_tensor_whose_values_are_not_in_its_memory():
    query, key, value = qkv()
    for _ in range(3):
        expected = framework.attention(query, key, -value)
    assert torch.equal(framework.attention(query, key, torch._neg_view(value)), expected)
    value.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="value has no memory"):
        framework.attention(query, key, value)


def test_a_kept_program_follows_index_tensors_and_marks_what_it_writes():
    cache, table, lengths = torch.zeros(2, 4, 1, 8), torch.tensor([[1, 0]]), torch.tensor([1])
    for length in (1, 1, 1, 6, 6, 6):
        lengths[0], version, token = length, cache._version, torch.randn(1, 1, 1, 8)
        framework.write_kv_cache(cache, cache.clone(), token, token, table, lengths)
        assert cache._version > version
        assert torch.equal(cache[table[0, length // 4], (length - 1) % 4], token[0, 0])


def test_saved_tensor_hooks_may_change_layouts_but_not_dtypes():
    def gradients(pack):
        leaves = qkv(requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            out = framework.attention(*leaves)
        return torch.autograd.grad(out.square().sum(), leaves)

    def transposed(x):
        return x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)

    torch.testing.assert_close(gradients(transposed), gradients(lambda x: x))
    with pytest.raises(TypeError, match="softmax_state was saved as float32"):
        gradients(lambda x: x.bfloat16() if x.shape[3] == 2 else x)

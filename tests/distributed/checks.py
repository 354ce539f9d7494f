"""What each rank runs. One spawn serves every check, since starting PyTorch takes seconds."""

import functools
import os
import runpy
import sys
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import framework
from framework.base.dtypes import FLOATS
from framework.distributed import gather_sequence, register_ring, ring_attention, shard_sequence
from framework.interop.torch.library import TORCH
from framework.interop.torch.views import NUMPY_DTYPES
from framework.kernels import collective
from framework.testing import TOLERANCE, assert_close
from tests.distributed.launch import ROOT

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def random(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def close(found, expected, factor=1):
    tolerance = factor * TOLERANCE[NUMPY_DTYPES[found.dtype]]
    assert_close(found.detach().double(), expected.detach().double(), tolerance)


def qkv(length, keys=None, dtype=torch.float32):
    sizes = [(length, 4, 16), (keys or length, 2, 16), (keys or length, 2, 12)]
    return [random(2, *size, seed=seed, dtype=dtype) for seed, size in enumerate(sizes)]


def compare_ring(whole, wanted=(True,) * 3, layout="zigzag", lengths=None, group=None, **options):
    shard = functools.partial(shard_sequence, layout=layout, lengths=lengths, group=group)
    gather = functools.partial(gather_sequence, layout=layout, group=group)
    shards = [shard(x).requires_grad_(flag) for x, flag in zip(whole, wanted, strict=True)]
    out = ring_attention(*shards, layout=layout, group=group, **options)
    wide = [x.detach().double().requires_grad_() for x in whole]
    with framework.sdpa_kernel("math"):
        expected = framework.attention(*wide, **options)
    grad = random(*expected.shape, seed=9, dtype=out.dtype)
    expected.backward(grad.double())
    out.backward(shard(grad))
    assert out.dtype == whole[0].dtype
    close(gather(out), expected)
    for x, truth, flag in zip(shards, wide, wanted, strict=True):
        assert (x.grad is not None) == flag
        if flag:
            close(gather(x.grad), truth.grad, 2)


@check
def ring_matches_one_process(rank, size):
    for layout in ("zigzag", "contiguous"):
        for causal in (False, True):
            for length in (144, 77, 2):
                compare_ring(qkv(length), layout=layout, causal=causal)
    compare_ring(qkv(41), causal=True, scale=0.4, softcap=1.5)
    compare_ring(qkv(10, keys=53))
    compare_ring(qkv(10, keys=1), wanted=(False, False, True))


@check
def ring_in_every_dtype(rank, size):
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        compare_ring(qkv(77, dtype=dtype), causal=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert ring_attention(*qkv(5)).dtype == torch.bfloat16


@check
def ring_with_very_uneven_shards(rank, size):
    for lengths in ([1, 70, 9], [0, 13, 5], [13, 0, 0]):
        for layout in ("zigzag", "contiguous"):
            for causal in (False, True):
                counts = lengths[:size]
                compare_ring(qkv(sum(counts)), layout=layout, lengths=counts, causal=causal)


@check
def ring_with_some_gradients(rank, size):
    for wanted in np.eye(3, dtype=bool).tolist():
        compare_ring(qkv(23), wanted, causal=True)


@check
def ring_on_numpy_arrays(rank, size):
    whole = [x.numpy()[:, ::-1] for x in qkv(23)]
    out = gather_sequence(ring_attention(*map(shard_sequence, whole), causal=True))
    assert type(out) is np.ndarray
    assert_close(out, framework.attention(*whole, causal=True), TOLERANCE[out.dtype])


@check
def ring_inside_a_compiled_function(rank, size):
    def model(query, key, value):
        return ring_attention(query * 2, key, value, causal=True) + 1

    assert torch.equal(torch.compile(model, backend="eager")(*qkv(5)), model(*qkv(5)))


@check
def ring_on_a_subgroup(rank, size):
    members = range(1, size)  # a ring of one process, where there are two in all
    group = dist.new_group(members)
    if rank in members:
        compare_ring(qkv(23), group=group, causal=True)
    else:
        with pytest.raises(ValueError, match="not a member"):
            ring_attention(*qkv(5), group=group)


@check
def the_example_runs(rank, size):
    example = runpy.run_path(str(ROOT / "examples" / "ring_attention.py"))
    example["compare_with_one_process"](torch.device("cpu"))


@check
def transfers_start_before_the_work_that_they_overlap(rank, size):
    events, send, forward = [], dist.batch_isend_irecv, TORCH.forward

    class Transfer:
        def __init__(self, work):
            self.wait = lambda timeout: (events.append("wait"), work.wait(timeout))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "batch_isend_irecv", lambda x: events.append("send") or [*map(Transfer, send(x))]
        )
        patch.setattr(TORCH, "forward", lambda op, x: events.append(op.name) or forward(op, x))
        ring_attention(*qkv(8), causal=True)
    order = " ".join(event for event in events if event != "merge_attention")
    assert order.count("send attention wait") == size - 1


@check
def shard_and_gather_are_inverses(rank, size):
    whole = torch.arange(4 * size)
    assert shard_sequence(whole, axis=0).tolist() == [
        *(2 * rank, 2 * rank + 1),
        *(4 * size - 2 * rank - 2, 4 * size - 2 * rank - 1),
    ]
    x = random(3, 2, 11)
    shard = shard_sequence(x, axis=-1).requires_grad_()
    gathered = gather_sequence(shard, axis=-1)
    assert torch.equal(gathered, x)
    gathered.square().sum().backward()
    assert torch.equal(shard.grad, 2 * shard)
    with pytest.raises(ValueError, match="shard_sequence: lengths must be"):
        shard_sequence(x, lengths=[5] * size)


@check
def a_mismatch_raises_on_every_rank(rank, size):
    odd = rank == size - 1
    query, key, value = qkv(6)
    for name, given, options in (
        ("batch size", [x[:1] for x in qkv(6)], {}),
        ("numbers of query and key heads", [query[:, :, :2], key, value], {}),
        ("key and value head sizes", [query, key, value[..., :5]], {}),
        ("dtype", qkv(6, dtype=torch.float64), {}),
        ("causal", qkv(6), {"causal": True}),
        ("scale", qkv(6), {"scale": 0.1}),
        ("requires_grad", [query.clone().requires_grad_(), key, value], {}),
    ):
        with pytest.raises(ValueError, match=f"expected the same {name} on every rank"):
            ring_attention(*given, **options) if odd else ring_attention(query, key, value)
    with pytest.raises(ValueError, match="expected the same length"):
        ring_attention(query, key, value[:, 1:] if odd else value)
    with pytest.raises(TypeError if odd else ValueError, match="key is of type NoneType"):
        ring_attention(query, None if odd else key, value)
    with pytest.raises(ValueError, match="causal needs as many keys as queries"):
        ring_attention(query[:, 1:] if odd else query, key, value, causal=True)
    with pytest.raises(ValueError, match="expected the same sizes of the other axes"):
        gather_sequence(query if odd else key)
    with pytest.raises(ValueError, match="expected the same call"):
        gather_sequence(query) if odd else ring_attention(query, key, value)
    compare_ring(qkv(9))


@check
def all_reduce_sums_in_place(rank, size):
    for dtype in FLOATS:
        buffer = np.full((4, 6), rank + 1, dtype)
        collective.all_reduce(buffer[:, ::-2], 0)
        assert (buffer[:, ::-2] == size * (size + 1) // 2).all()
        assert (buffer[:, ::2] == rank + 1).all()
    with pytest.raises(ValueError, match=r"ring_id must be one of \[0\], got 7"):
        collective.check_ring(7)


def compare_tensor_parallel(op, shapes, split_axes, ring_id, group, **options):
    """Each rank holds uneven slices of the tensors in `split_axes`, and all of the others."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)

    def own(name, x):
        if name not in split_axes:
            return x
        axis, unit = split_axes[name]
        return x.unflatten(axis, (-1, unit)).tensor_split(size, axis)[rank].flatten(axis, axis + 1)

    whole = {
        name: 0.3 * random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())
    }
    local = {name: own(name, x).clone().requires_grad_() for name, x in whole.items()}
    wide = {name: x.double().requires_grad_() for name, x in whole.items()}
    out = op(**local, ring_id=ring_id, training=False, **options)
    with framework.sdpa_kernel("math"):
        expected = op(**wide, training=False, **options)
    grad = random(*out.shape, seed=99)
    torch.autograd.backward([out, expected], [grad, grad.double()])
    close(out, expected)
    for name, x in local.items():
        assert (x.grad is None) == (wide[name].grad is None)
        if x.grad is not None:
            close(x.grad, own(name, wide[name].grad), 2)


def compare_transformer(ring_id, group):
    """Each rank has one head, and one slice of each half of the gated features."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    x, ones = random(2, 7, 20, seed=0), [torch.ones(20)] * 2
    shapes = (3, size, 4, 20), (size, 4, 20), (20, 2, size, 5), (size, 5, 20), (20,)
    qkv, linear, up, down, bias = (0.3 * random(*s, seed=n) for n, s in enumerate(shapes, 1))

    def run(own, ring_id):
        weights = qkv[:, own], linear[own].flatten(0, 1), up[:, :, own].flatten(1)
        first, second, third, last = ([w] * 2 for w in (*weights, down[own].flatten(0, 1)))
        return framework.fused_multi_transformer(
            *(x, ones, None, first, None, second, [bias] * 2, ones, None, third, None, last, None),
            activation="swiglu",
            ring_id=ring_id,
        )

    close(run(slice(rank, rank + 1), ring_id), run(slice(None), -1))


def compare_fused_ops(ring_id, group):
    compare_transformer(ring_id, group)
    for pre_layer_norm in (False, True):
        shapes = {"x": (2, 7, 20), "linear1_weight": (20, 13), "linear2_weight": (13, 20)}
        shapes |= {"linear1_bias": (13,), "linear2_bias": (20,)}
        shapes |= dict.fromkeys(("ln1_scale", "ln1_bias", "ln2_scale", "ln2_bias"), (20,))
        axes = {"linear1_weight": (1, 1), "linear2_weight": (0, 1), "linear1_bias": (0, 1)}
        op = framework.fused_feedforward
        compare_tensor_parallel(op, shapes, axes, ring_id, group, pre_layer_norm=pre_layer_norm)

        shapes = {"x": (2, 7, 20), "qkv_weight": (3, 5, 4, 20), "linear_weight": (20, 20)}
        shapes |= {"qkv_bias": (3, 5, 4), "linear_bias": (20,), "attn_mask": (2, 5, 7, 7)}
        shapes |= dict.fromkeys(("pre_ln_scale", "pre_ln_bias", "ln_scale", "ln_bias"), (20,))
        axes = dict.fromkeys(("qkv_weight", "qkv_bias", "attn_mask"), (1, 1))
        axes["linear_weight"], op = (0, 4), framework.fused_multi_head_attention
        compare_tensor_parallel(op, shapes, axes, ring_id, group, pre_layer_norm=pre_layer_norm)


@check
def fused_ops_sum_over_the_default_group(rank, size):
    compare_fused_ops(0, None)


@check
def fused_ops_sum_over_a_registered_group(rank, size):
    group = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        register_ring(3, group)
        compare_fused_ops(3, group)


@check
def a_stalled_rank_is_an_error(rank, size):
    group = dist.new_group()
    if rank != 0:
        with pytest.raises(RuntimeError, match="lost touch"):
            ring_attention(*qkv(6), group=group, timeout=0.5)
    dist.barrier()


@check
def a_dead_rank_is_an_error(rank, size):
    out = ring_attention(*(x.requires_grad_() for x in qkv(6)))
    dist.barrier()
    if rank == size - 1:
        print("passed a_dead_rank_is_an_error", flush=True)
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="lost touch"):
        out.sum().backward()
    assert time.monotonic() - start < 100  # well before the timeout


def main(rank, size, store):
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=300)}
    dist.init_process_group("gloo", init_method=f"file://{store}", **options)
    for function in CHECKS:
        function(rank, size)
        print("passed", function.__name__, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])

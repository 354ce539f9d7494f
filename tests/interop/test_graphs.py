"""Calls captured in CUDA graphs, by CuPy and by PyTorch."""

import gc

import numpy as np
import pytest

import framework
from framework.base.dtypes import FLOAT8
from framework.testing import assert_close
from tests.interop.calls import listed
from tests.interop.gpu_calls import Step, each_sample, from_torch, normal, to_torch

backends = pytest.mark.parametrize("backend", ["mem_efficient", "math"])
# What a pool would give these is the memory that a captured call had freed.
BYSTANDER_SIZES = [512] * 40 + [1024, 1536, 2048, 4096, 16384] * 4


def overwrite(inputs, fresh, copy):
    (kwargs, grads), (new_kwargs, new_grads) = inputs, fresh
    for old, new in zip(
        listed([*kwargs.values(), *grads]), listed([*new_kwargs.values(), *new_grads]), strict=True
    ):
        if getattr(old, "dtype", None) == FLOAT8:  # CuPy cannot copy it
            copy(old.view(np.uint8), new.view(np.uint8))
        elif hasattr(old, "shape"):
            copy(old, new)


def captured(stream, function):
    stream.begin_capture()
    try:
        result = function()
    finally:
        graph = stream.end_capture()
    return graph, result


@backends
@each_sample()
def test_cupy_graph_of_every_op_follows_its_inputs(gpu, cupy, op, sample, backend):
    first, second = Step(op, sample, 0), Step(op, sample, 1)
    with framework.sdpa_kernel([backend, "math"]), cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = first.inputs(gpu.to_device)
        first.run(*inputs)
        graph, results = captured(stream, lambda: first.run(*inputs))
        bystanders = [cupy.full(size, 7, np.uint8) for size in BYSTANDER_SIZES]
        for step in (second, first):
            overwrite(inputs, step.inputs(gpu.to_device), cupy.copyto)
            graph.launch(stream)
            step.check(results, gpu.to_host)
        assert all((each.get() == 7).all() for each in bystanders)


@backends
@each_sample(2)
def test_torch_graph_of_every_op_follows_its_inputs(cuda_torch, op, sample, backend):
    torch, first, second = cuda_torch, Step(op, sample, 0), Step(op, sample, 1)
    inputs, graph = first.inputs(to_torch), torch.cuda.CUDAGraph()
    with framework.sdpa_kernel([backend, "math"]):
        first.run(*inputs)
        with torch.cuda.graph(graph):
            results = first.run(*inputs)
    bystanders = [to_torch(np.full(size, 7, np.uint8)) for size in BYSTANDER_SIZES]
    for step in (second, first):
        overwrite(inputs, step.inputs(to_torch), torch.Tensor.copy_)
        graph.replay()
        step.check(results, from_torch)
    assert all((from_torch(each) == 7).all() for each in bystanders)


def packed(x, bounds):
    """A call whose lowering makes temporaries."""
    return framework.flash_attn_unpadded(x, x, x, bounds, bounds, 9, 9, 0.5)[0]


def test_a_result_that_is_dropped_stays_with_the_graph(gpu, cupy):
    host, bounds = normal(12, 2, 8), np.array([0, 3, 12])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, on_gpu = gpu.to_device(host), gpu.to_device(bounds)
        packed(x, on_gpu)
        graph, out = captured(stream, lambda: packed(packed(x, on_gpu), on_gpu))
        bystanders = [cupy.full(size, 7, np.uint8) for size in BYSTANDER_SIZES]
        graph.launch(stream)
        assert_close(gpu.to_host(out), packed(packed(host, bounds), bounds), 2e-5)
        assert all((each.get() == 7).all() for each in bystanders)


def test_the_memory_of_a_dead_cupy_graph_is_freed(gpu, cupy):
    used = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, bounds = gpu.to_device(normal(12, 2, 8)), gpu.to_device(np.array([0, 3, 12]))
        packed(x, bounds)
        gc.collect()
        for _ in range(20):
            graph, out = captured(stream, lambda: packed(x, bounds))
            graph.launch(stream)
            stream.synchronize()
            used.append(cupy.get_default_memory_pool().used_bytes())
            del graph, out
    # CUDA reports a graph's end from another thread, so the last few may still count.
    assert min(used[10:]) <= used[0] + 3 * x.nbytes


def test_torch_graphs_keep_no_memory_after_their_end(cuda_torch):
    torch, used = cuda_torch, []
    x, bounds = to_torch(normal(12, 2, 8)), to_torch(np.array([0, 3, 12]))
    arguments = framework.flash_attn_unpadded, x, x, x, bounds, bounds, 9, 9, 0.5
    framework.vjp(*arguments)[1](x)
    for _ in range(3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            framework.vjp(*arguments)[1](x)  # backward takes scratch memory
        del graph
        gc.collect()
        used.append(torch.cuda.memory_allocated())
    assert used[2] == used[1]


def test_torch_graph_replays_draw_new_masks(cuda_torch):
    torch, x, seen = cuda_torch, to_torch(normal(2, 9, 2, 8)), set()
    graph = torch.cuda.CUDAGraph()
    framework.attention(x, x, x, dropout_p=0.5)
    with torch.cuda.graph(graph):
        out = framework.attention(x, x, x, dropout_p=0.5)
    for _ in range(3):
        graph.replay()
        seen.add(from_torch(out).tobytes())
    assert len(seen) == 3


def test_indices_on_the_host_cannot_be_captured(gpu, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = gpu.to_device(normal(2, 9, 2, 8))
        with pytest.raises(ValueError, match=r"attention: kv_lens is on the host.*CUDA graph"):
            captured(stream, lambda: framework.attention(x, x, x, kv_lens=[9, 4]))

"""PyTorch's attention, and the peers that are libraries of PyTorch operators.

Only their compiled libraries are loaded: the packages around them need far more to import.
"""

import functools

import numpy as np
import torch

from benchmarks.arrays import to_host
from benchmarks.best.problem import Prepared, Problem, aligned, require
from benchmarks.best.roster import library_file
from framework.interop.torch.views import to_tensor

_VLLM_PAGE = 128


def _tensor(array: np.ndarray, dtype: str | None = None) -> torch.Tensor:
    return to_tensor(aligned(array, dtype))


def _load(peer: str) -> None:
    torch.ops.load_library(library_file(peer))


def _restoring(problem: Problem, out: torch.Tensor | None = None):
    """Reads a heads-first result, from `out` if the call writes it there."""
    return lambda result: problem.from_heads_first(to_host(result if out is None else out))


def _window_mask(problem: Problem) -> torch.Tensor | None:
    return to_tensor(problem.bias()) if problem.window else None


def pytorch(problem: Problem) -> Prepared:
    call = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *map(to_tensor, problem.heads_first()),
        _window_mask(problem),
        is_causal=problem.causal and not problem.window,
        enable_gqa=True,
    )
    return Prepared(call, _restoring(problem))


def zentorch(problem: Problem) -> Prepared:
    _load("zentorch")
    tensors = [*map(to_tensor, problem.heads_first())]
    out, attend = torch.empty_like(tensors[0]), torch.ops.zentorch.zentorch_sdpa.out
    call = functools.partial(
        attend, *tensors, 0.0, problem.causal, attn_mask=_window_mask(problem), out=out
    )
    return Prepared(call, _restoring(problem, out))


def pace(problem: Problem) -> Prepared:
    require(not problem.window and (problem.query.itemsize == 2 or not problem.causal))
    _load("PACE")
    tensors, ops = map(to_tensor, problem.heads_first()), torch.ops.pace
    if problem.causal:
        call = functools.partial(ops.prefill_attention.default, *tensors, [], [])
    else:
        call = functools.partial(ops.multi_head_attention.default, *tensors, None, 0)
    return Prepared(call, _restoring(problem))


def pace_slab(problem: Problem, block: int) -> Prepared:
    """Its paged cache, which is filled ahead."""
    require(problem.query.itemsize == 2 and (problem.causal or problem.is_decode))
    _load("PACE")
    batch, _, keys, _, key_heads, size = problem.sizes
    cache = torch.classes.pace.SlabPool(batch * (keys // block + 1), key_heads, size, block)
    sequences = list(range(batch))
    for sequence in sequences:
        cache.create_sequence(sequence, keys)
    query, key, value = map(_tensor, problem[:3])
    cache.cache_update(sequences, key, value, [])
    options = [], [], problem.scale, problem.window, torch.empty(0), 0
    attend = cache.attention
    # A bound method does not keep the cache alive.
    return Prepared(lambda cache=cache: attend(sequences, query, *options), to_host)


def vllm(problem: Problem) -> Prepared:
    """Its paged cache is filled, and its schedule made, ahead."""
    _load("vLLM")
    (batch, queries, keys, heads, key_heads, size), ops = problem.sizes, torch.ops._C
    query, key, value = (_tensor(x).flatten(0, 1) for x in problem[:3])
    table = np.arange(batch * -(-keys // _VLLM_PAGE)).reshape(batch, -1)
    pages = np.zeros((table.size, key_heads, _VLLM_PAGE, size), problem.key.dtype)
    caches = _tensor(pages), _tensor(pages)
    slots = _tensor(table[:, :1] * _VLLM_PAGE + np.arange(keys)).flatten()
    unscaled = 1.0, 1.0, "auto"
    ops.cpu_attn_reshape_and_cache(key, value, *caches, slots, "vec", *unscaled)

    lengths = _tensor(np.full(batch, keys), "int32")
    starts = _tensor(np.arange(batch + 1) * queries, "int32")
    window, out = problem.window or -1, torch.empty_like(query)
    schedule = ops.get_scheduler_metadata(
        *(batch, heads, key_heads, size, lengths, query.dtype, starts),
        *(problem.causal, window, "vec", True, None, "auto"),
    )
    call = functools.partial(
        ops.cpu_attention_with_kv_cache.default,
        *(query, *caches, out, starts, lengths, problem.scale, problem.causal, None, window),
        *(_tensor(table, "int32"), 0.0, schedule, None, None, *unscaled),
    )
    return Prepared(call, lambda _: to_host(out))


def sglang(problem: Problem) -> Prepared:
    """SGLang's kernels, of which vLLM ships a copy."""
    require(problem.query.itemsize == 2)
    _load("vLLM")
    (batch, queries, keys, heads, key_heads, size), ops = problem.sizes, torch.ops._C
    query = _tensor(problem.query).flatten(0, 1)
    # Indexed by token and head, but stored with each head's tokens together.
    key, value = (
        _tensor(x.reshape(batch * keys, key_heads, size).swapaxes(0, 1)).transpose(0, 1)
        for x in problem[1:3]
    )
    out, lengths = torch.empty_like(query), torch.full((batch,), keys)
    tokens = _tensor(np.arange(batch * keys).reshape(batch, keys), "int32")
    where, softmax = (tokens, torch.arange(batch), lengths), (problem.scale, 0.0)
    if problem.is_decode:
        partials = torch.empty(batch, heads, 2, size + 1)  # two splits of the keys
        call = functools.partial(
            ops.decode_attention_cpu.default,
            *(query, key, value, out, None, None, None, partials, *where, *softmax),
            *(False, 0, None, None),
        )
    else:
        starts = _tensor(np.arange(batch) * queries, "int32")
        call = functools.partial(
            ops.extend_attention_cpu.default,
            *(query, key, value, out, key, value, *where, lengths.int(), starts, queries, *softmax),
            *(not problem.causal, problem.window, None if problem.causal else lengths, None),
        )
    return Prepared(call, lambda _: to_host(out))

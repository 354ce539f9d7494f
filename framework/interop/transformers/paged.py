"""Continuous batching, as in `generate_batch`: packed queries over transformers' paged cache.

transformers admits only its own attention names there, and for all but a GPU's flash kernels it
copies each sequence's whole cache out at every layer. Neither has a hook, so `install` wraps those
two methods. Models with another `attn_implementation` go through them unchanged.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers.generation import continuous_batching

from framework.base.dtypes import Tensor
from framework.ops import attention

_UPDATE_PARAMETERS = ["self", "key_states", "value_states", "layer_idx", "kwargs"]
_IN_PLACE = "FullAttentionCacheAllocator"  # the others hold rings of tokens, or latents
_WINDOW = "framework_cache_window"  # by this option, a layer's cache tells its attention


class _Step(NamedTuple):
    """The indices that all layers of one forward pass share."""

    cu_seqlens_q: Tensor
    kv_lens: Tensor
    block_table: Tensor


_steps: weakref.WeakKeyDictionary[Any, _Step] = weakref.WeakKeyDictionary()  # by allocator


class _Pages(torch.Tensor):
    """A layer's `[1, heads, tokens, head size]` keys or values, still in their pool.

    Some models work on them before attention. Any tensor operation copies them out, as
    transformers would have, and that copy then stands for them.
    """

    pool: torch.Tensor
    rows: torch.Tensor
    step: _Step
    built: torch.Tensor | None

    @staticmethod
    def __new__(cls: Any, pool: torch.Tensor, rows: torch.Tensor, step: _Step) -> "_Pages":
        (_, _, heads, size), tokens = pool.shape, len(rows)
        shape, strides = (1, heads, tokens, size), (tokens * heads * size, size, heads * size, 1)
        return torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=pool.dtype, device=pool.device
        )

    def __init__(self, pool: torch.Tensor, rows: torch.Tensor, step: _Step) -> None:
        self.pool, self.rows, self.step, self.built = pool, rows, step, None

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Pages(shape={tuple(self.shape)})"

    def full(self) -> torch.Tensor:
        if self.built is None:
            self.built = self.pool.flatten(0, 1).index_select(0, self.rows)[None].transpose(1, 2)
        return self.built

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.full, (args, kwargs or {}))
        return func(*args, **kwargs)


def _step_of(options: dict[str, Any], rows: torch.Tensor, page_size: int) -> _Step:
    """`rows` lists where each sequence's tokens lie. Entries past a length name any page."""
    bounds = options["cu_seq_lens_k"].long()
    firsts = torch.arange(0, options["max_length_k"], page_size, device=rows.device)
    table = rows[(bounds[:-1, None] + firsts).clamp(max=len(rows) - 1)] // page_size
    indices = options["cu_seq_lens_q"].long(), bounds.diff(), table
    # On the host, each layer would otherwise view them as arrays again.
    return _Step(*(x.numpy() if x.is_cpu else x for x in indices))


def _reading_in_place(update: Callable[..., Any], name: str) -> Callable[..., Any]:
    @torch.compiler.disable  # as `update` is
    @functools.wraps(update)
    def wrapped(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if self.config._attn_implementation != name:
            return update(self, key_states, value_states, layer_idx, kwargs)
        allocator = self.layer_to_allocator[layer_idx]
        kwargs[_WINDOW] = getattr(allocator, "sliding_window", None)
        rows = kwargs["read_index"][allocator.index]
        if type(allocator).__name__ != _IN_PLACE or not len(rows):
            return update(self, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = {allocator.index: rows[:0]}  # with nothing to read, it only writes
        update(self, key_states, value_states, layer_idx, kwargs)
        pools = allocator.get_cache_for_block_table(layer_idx)
        if layer_idx == allocator.layer_indices[0]:
            _steps[allocator] = _step_of(kwargs, rows, pools[0].shape[1])
        return tuple(_Pages(pool, rows, _steps[allocator]) for pool in pools)

    return wrapped


def _admitting(switch: Callable[..., None], name: str) -> Callable[..., None]:
    @functools.wraps(switch)
    def wrapped(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != name:
            switch(self, model, *args, **kwargs)

    return wrapped


@functools.cache
def install(name: str) -> None:
    """In a release whose cache works otherwise, continuous batching stays refused."""
    cache = continuous_batching.PagedAttentionCache
    manager = continuous_batching.ContinuousBatchingManager
    is_known = list(inspect.signature(cache.update).parameters) == _UPDATE_PARAMETERS
    if is_known and hasattr(manager, "switch_to_cb_friendly_attn"):
        cache.update = _reading_in_place(cache.update, name)
        manager.switch_to_cb_friendly_attn = _admitting(manager.switch_to_cb_friendly_attn, name)


@torch.compiler.disable  # the compiler would copy the pages out
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    window: int | None,
    options: dict[str, Any],
    **named: Any,
) -> torch.Tensor:
    """Causal attention for one layer, in transformers' layouts. `named` are `attention`'s."""
    window = options.get(_WINDOW, window)
    if type(key) is _Pages and type(value) is _Pages and key.built is value.built is None:
        key, value, indices = key.pool, value.pool, key.step._asdict()
    else:
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if isinstance(bounds := options["cu_seq_lens_k"], dict):  # it uses another layer's keys
            bounds = bounds["full_attention" if window is None else "sliding_attention"]
        indices = {"cu_seqlens_q": options["cu_seq_lens_q"], "cu_seqlens_k": bounds}
    reach = None if window is None else (window - 1, 0)
    query = query[0].transpose(0, 1)
    out: Tensor = attention(query, key, value, causal=True, window=reach, **indices, **named)
    return out[None]

"""The middle of the attention block: the cache, and a call to `scaled_dot_product_attention`."""

from typing import NamedTuple

from framework.base.devices import device_of
from framework.base.dtypes import BOOL, Tensor
from framework.base.registry import lookup
from framework.kernels.lowering.step import Step, Tools
from framework.kernels.views import unbroadcast
from framework.runtime.autodiff import gradients
from framework.runtime.dispatch import Execution, prepare


class SelfAttention(NamedTuple):
    """Turns the projected rows, `[B * S, 3 * H * D]`, into the context, `[B * S, H * D]`."""

    sizes: tuple[int, int, int, int]  # B, S, H, D
    bias: Tensor | None
    cache: Tensor | None
    new_cache: Tensor | None
    mask: Tensor | None
    rate: float
    seed_offset: Tensor | None
    context: Tensor | None  # this and `state` are given when backward will need them
    state: Tensor | None

    def _split(self, rows: Tensor) -> list[Tensor]:
        """Query, key and value, each `[B, S, H, D]`."""
        batch, length, heads, size = self.sizes
        rows = rows.reshape(batch, length, 3, heads, size)
        return [rows[:, :, part] for part in range(3)]

    def _mask(self, tools: Tools) -> Tensor | None:
        if self.mask is None or self.mask.dtype.kind not in "iu":
            return self.mask
        mask = unbroadcast(self.mask)
        return device_of(mask).xp.not_equal(mask, 0, out=tools.empty(mask.shape, BOOL))

    def _execution(self, tools: Tools, qkv: Tensor, context: Tensor, backend: str) -> Execution:
        """The attention call, with this block's tensors as its outputs, so that none is copied."""
        op, (query, key, value) = lookup("scaled_dot_product_attention"), self._split(qkv)
        if self.new_cache is not None:
            key, value = self.new_cache.swapaxes(2, 3)
        values = [query, key, value, self._mask(tools), self.rate]
        values += (False, True, None, None, True, None)  # the op's defaults
        plan = prepare(op, values, (backend,), self.state is not None)
        return Execution(op, plan, [*values, context, self.state, self.seed_offset])

    def _rows(self, context: Tensor) -> Tensor:
        batch, length, heads, size = self.sizes
        return context.reshape(batch * length, heads * size)

    def forward(self, tools: Tools, qkv: Tensor, keep: bool, backend: str) -> Tensor:
        if self.bias is not None:
            tools.forward(Step(qkv, qkv, self.bias))
        if self.cache is not None and self.new_cache is not None:
            cached = self.cache.shape[3]
            self.new_cache[:, :, :, :cached] = self.cache
            for slot, fresh in enumerate(self._split(qkv)[1:]):
                self.new_cache[slot, :, :, cached:] = fresh.swapaxes(1, 2)
        context = self.context if keep else tools.empty(self.sizes, qkv.dtype)
        _, plan, values = self._execution(tools, qkv, context, backend)
        if plan.run is not None:
            plan.run(*plan.lower(values))
        return self._rows(context)

    def result(self, tools: Tools, qkv: Tensor) -> Tensor:
        return self._rows(self.context)

    def backward(
        self, tools: Tools, qkv: Tensor, context_grad: Tensor, grads: "SelfAttention", backend: str
    ) -> Tensor:
        wanted = ["query", "key", "value", *([] if grads.mask is None else ["attn_mask"])]
        execution = self._execution(tools, qkv, self.context, backend)
        qkv_grad = tools.empty(qkv.shape, qkv.dtype)
        query_grad, *parts = self._split(qkv_grad)
        into = {"query": query_grad}
        if self.cache is None:
            into["key"], into["value"] = parts
        found = gradients(execution, {"out": context_grad.reshape(self.sizes)}, wanted, into)
        for slot, name in enumerate(() if self.cache is None else ("key", "value")):
            cached = found[name].shape[1] - self.sizes[1]
            parts[slot][...] = found[name][:, cached:]
            if grads.cache is not None:
                grads.cache[slot] = found[name][:, :cached].swapaxes(1, 2)
        if grads.mask is not None:
            grads.mask[...] = found["attn_mask"]
        if grads.bias is not None:
            tools.backward(Step(qkv, qkv), Step(qkv_grad, qkv_grad, grads.bias))
        return qkv_grad

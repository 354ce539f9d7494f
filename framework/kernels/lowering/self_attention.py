"""The middle of the attention block: the cache, and the op `scaled_dot_product_attention`."""

from typing import Any, NamedTuple

from framework.base.dtypes import BOOL, Tensor
from framework.base.view import View, unbroadcast
from framework.kernels.lowering.step import Step, Tools
from framework.kernels.program import Builder

_OP = "scaled_dot_product_attention"


def _is_nonzero(mask: Tensor) -> Tensor:
    return mask != 0


def bool_or_float(program: Builder, mask: View | None) -> View | None:
    """In an integer mask, nonzero keeps."""
    if mask is None or mask.dtype.kind not in "iu":
        return mask
    mask = mask if mask.growing else unbroadcast(mask)
    return program.derive(mask.shape, BOOL, _is_nonzero, mask)


class SelfAttention(NamedTuple):
    """Turns the projected rows, `[B * S, 3 * H * D]`, into the context, `[B * S, H * D]`."""

    sizes: tuple[int, int, int, int]  # B, S, H, D
    bias: View | None
    cache: View | None
    new_cache: View | None
    mask: View | None
    rate: float
    seed_offset: View | None
    context: View | None  # this and `state` are given when backward will need them
    state: View | None

    def _split(self, rows: View) -> list[View]:
        """Query, key and value, each `[B, S, H, D]`."""
        batch, length, heads, size = self.sizes
        rows = rows.reshape(batch, length, 3, heads, size)
        return [rows[:, :, part] for part in range(3)]

    def _call(self, tools: Tools, qkv: View, context: View | None) -> dict[str, Any]:
        """The op's arguments, with this block's tensors as its outputs, so that none is copied."""
        (query, key, value), mask = self._split(qkv), bool_or_float(tools.program, self.mask)
        if self.new_cache is not None:
            key, value = (self.new_cache[slot].swapaxes(1, 2) for slot in range(2))
        arguments = {"query": query, "key": key, "value": value, "attn_mask": mask}
        outputs = {"out": context, "softmax_state": self.state, "seed_offset": self.seed_offset}
        return arguments | outputs | {"dropout_p": self.rate}

    def _rows(self, context: View | None) -> View:
        batch, length, heads, size = self.sizes
        assert context is not None
        return context.reshape(batch * length, heads * size)

    def forward(self, tools: Tools, qkv: View, keep: bool, backend: str) -> View:
        program = tools.program
        if self.bias is not None:
            tools.forward(Step(qkv, qkv, self.bias))
        if self.cache is not None and self.new_cache is not None:
            cached = self.cache.shape[3]
            program.copy(self.new_cache[:, :, :, :cached], self.cache)
            for slot, fresh in enumerate(self._split(qkv)[1:]):
                program.copy(self.new_cache[slot, :, :, cached:], fresh.swapaxes(1, 2))
        context = self.context if keep else program.empty(self.sizes, qkv.dtype)
        program.op(_OP, backend, **self._call(tools, qkv, context))
        return self._rows(context)

    def result(self, tools: Tools, qkv: View) -> View:
        return self._rows(self.context)

    def backward(
        self, tools: Tools, qkv: View, context_grad: View, grads: "SelfAttention", backend: str
    ) -> View:
        program, call = tools.program, self._call(tools, qkv, self.context)
        qkv_grad = program.empty(qkv.shape, qkv.dtype)
        query_grad, *fresh = self._split(qkv_grad)
        whole = fresh
        if self.cache is not None:
            whole = [program.empty(call["key"].shape, qkv.dtype) for _ in fresh]
        call |= {"out_grad": context_grad.reshape(*self.sizes), "attn_mask_grad": grads.mask}
        program.op_backward(
            _OP, backend, **call, query_grad=query_grad, key_grad=whole[0], value_grad=whole[1]
        )
        for slot, grad in enumerate(() if self.cache is None else whole):
            cached = grad.shape[1] - self.sizes[1]
            program.copy(fresh[slot], grad[:, cached:])
            if grads.cache is not None:
                program.copy(grads.cache[slot], grad[:, :cached].swapaxes(1, 2))
        if grads.bias is not None:
            tools.backward(Step(qkv, qkv), Step(qkv_grad, qkv_grad, grads.bias))
        return qkv_grad

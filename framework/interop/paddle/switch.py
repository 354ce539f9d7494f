"""Paddle as a host of `accelerate`. Its layers call these functions, so they follow."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.jit.sot.utils.paddle_api_config import break_graph_functions

from framework import ops
from framework.interop.paddle import dense, gpu_only
from framework.interop.paddle.diversion import diverted
from framework.interop.switch import left, take

Function = Callable[..., Any]
_FUNCTIONAL, _FLASH = "paddle.nn.functional:", "paddle.nn.functional.flash_attention:"
_INCUBATE = "paddle.incubate.nn.functional:"

# Each of Paddle's functions, with ours that takes the same arguments.
ON_ANY_DEVICE: dict[str, Function] = {
    _FUNCTIONAL + "scaled_dot_product_attention": dense.scaled_dot_product_attention,
    _FLASH + "flash_attention": dense.flash_attention,
    _FLASH + "flash_attn_qkvpacked": dense.flash_attn_qkvpacked,
    "paddle.nn:MultiHeadAttention.forward": dense.multi_head_attention,
}
HALF_TYPES_ON_GPU: dict[str, Function] = {
    _FLASH + "flash_attn_unpadded": ops.flash_attn_unpadded,
    _FLASH + "flash_attn_varlen_qkvpacked": ops.flash_attn_varlen_qkvpacked,
    _FLASH + "flashmask_attention": ops.flashmask_attention,
    _FLASH + "flash_attn_varlen_func": ops.flash_attn_varlen_func,
    _FLASH + "flash_attention_v3_varlen": ops.flash_attention_v3_varlen,
    _FLASH + "calc_reduced_attention_scores": ops.calc_reduced_attention_scores,
    _INCUBATE + "fused_dot_product_attention": gpu_only.fused_dot_product_attention,
}
ON_GPU: dict[str, Function] = {
    _FUNCTIONAL + "sparse_attention": gpu_only.sparse_attention,
    "paddle.sparse.nn.functional:attention": gpu_only.csr_attention,
    "paddle.incubate.nn.memory_efficient_attention:memory_efficient_attention": (
        gpu_only.memory_efficient_attention
    ),
    **{
        _INCUBATE + op.__name__: op
        for op in (
            ops.variable_length_memory_efficient_attention,
            ops.fused_multi_head_attention,
            ops.fused_feedforward,
            ops.fused_bias_dropout_residual_layer_norm,
            ops.fused_multi_transformer,
            ops.fused_linear,
            ops.fused_rotary_position_embedding,
            ops.masked_multihead_attention,
            ops.block_multihead_attention,
            ops.blha_get_max_len,
        )
    },
}


def _on_cpu() -> bool:
    return paddle.get_device() == "cpu"


def _where_paddle_cannot(ours: Function, gpu_lacks: tuple[Any, ...]) -> Function:
    """`gpu_lacks` has the dtypes for which Paddle has no kernel on a GPU either."""
    op = getattr(ours, "op", None)
    if op is not None and op.backward is None:  # nor has Paddle's, though a layer's weights ask
        ours = paddle.no_grad()(ours)

    def run(lead: Any, *args: Any, **named: Any) -> Any:
        # A Paddle that has the kernel can save a graph with it, to be run on a GPU.
        if paddle.in_dynamic_mode() or paddle.is_compiled_with_cuda() or not _on_cpu():
            dense.require_dynamic(lead)
            place = lead.place
            if not (place.is_cpu_place() or (place.is_gpu_place() and lead.dtype in gpu_lacks)):
                raise dense.Leave(dense.ON_GPU)
        return take(ours, lead, *args, **named)

    return run


def _or_original(ours: Function, original: Function) -> Function:
    def run(*args: Any, **named: Any) -> Any:
        try:
            return ours(*args, **named)
        except dense.Leave as reason:
            left[str(reason)] += 1
        return original(*args, **named)

    return run


@contextmanager
def host() -> Iterator[None]:
    wide = paddle.float32, paddle.float64
    needing_gpu = {
        path: _where_paddle_cannot(ours, wide) for path, ours in HALF_TYPES_ON_GPU.items()
    }
    needing_gpu |= {path: _where_paddle_cannot(ours, ()) for path, ours in ON_GPU.items()}
    with ExitStack() as stack:
        for path, ours in (ON_ANY_DEVICE | needing_gpu).items():
            function = pkgutil.resolve_name(path)
            stack.enter_context(diverted(function, functools.partial(_or_original, ours)))
            # `to_static` must not put into a graph what cannot run there.
            if path in needing_gpu and _on_cpu() and function not in break_graph_functions:
                break_graph_functions.add(function)
                stack.callback(break_graph_functions.discard, function)
        yield

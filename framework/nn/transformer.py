"""The attention block and the feed-forward block, as layers that own their parameters."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from framework import ops
from framework.base.dtypes import Tensor
from framework.base.registry import Arg
from framework.infermeta import checks
from framework.infermeta.fused import ACTIVATIONS, NO_RING, epsilons, one_of
from framework.nn.layer import Call, Layer, Slot
from framework.runtime import random
from framework.runtime.arguments import admit_attribute


def _xavier_uniform(shape: tuple[int, ...]) -> np.ndarray:
    """As in Paddle, axes after the second count as a convolution's window."""
    bound = math.sqrt(6 / ((shape[0] + shape[1]) * math.prod(shape[2:])))
    return np.random.default_rng(random.next_state()).uniform(-bound, bound, shape)


@contextmanager
def _naming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise type(error)(f"{type(layer).__name__}: {error}") from None


def _positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if admit_attribute(Arg(name, "int"), size) <= 0:
            raise ValueError(f"{name} must be above 0, got {size}")


def _check_options(epsilon: float, **rates: float) -> None:
    epsilons(epsilon=admit_attribute(Arg("epsilon", "float"), epsilon))
    for name, rate in rates.items():
        checks.rate(name, admit_attribute(Arg(name, "float"), rate))


def _share(name: str, size: int, nranks: int, ring_id: int) -> int:
    """How much of `size` one rank holds."""
    if size % nranks:
        raise ValueError(f"nranks must divide {name} = {size}, got {nranks}")
    if nranks > 1 and ring_id == NO_RING:
        raise ValueError(f"nranks = {nranks} needs a ring_id to sum over, got {ring_id}")
    return size // nranks


class _Block(Layer):
    def _add_linear(self, prefix: str, shapes: tuple[Any, Any], weight: Any, bias: Any) -> None:
        self._add_parameter(f"{prefix}_weight", Slot(shapes[0], _xavier_uniform), weight)
        self._add_parameter(f"{prefix}_bias", Slot(shapes[1], np.zeros), bias)

    def _add_norm(self, prefix: str, used: bool, features: int, scale: Any, bias: Any) -> None:
        for part, default, attr in (("scale", np.ones, scale), ("bias", np.zeros, bias)):
            slot = Slot((features,), default, is_norm=True)
            self._add_parameter(f"{prefix}_{part}", slot, attr if used else False)


class FusedMultiHeadAttention(_Block):
    """`fused_multi_head_attention` with its parameters.

    Each `*_attr` is a parameter's first value, a function from its shape to that value, or False
    for no bias or scale. With `nranks` above 1, the layer holds one rank's share of the heads.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout_rate: float = 0.5,
        attn_dropout_rate: float = 0.5,
        kdim: int | None = None,
        vdim: int | None = None,
        normalize_before: bool = False,
        need_weights: bool = False,
        qkv_weight_attr: Any = None,
        qkv_bias_attr: Any = None,
        linear_weight_attr: Any = None,
        linear_bias_attr: Any = None,
        pre_ln_scale_attr: Any = None,
        pre_ln_bias_attr: Any = None,
        ln_scale_attr: Any = None,
        ln_bias_attr: Any = None,
        epsilon: float = 1e-5,
        nranks: int = 1,
        ring_id: int = -1,
        transpose_qkv_wb: bool = False,
        name: str | None = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype)
        with _naming(self):
            _positive(embed_dim=embed_dim, num_heads=num_heads, nranks=nranks)
            _check_options(epsilon, dropout_rate=dropout_rate, attn_dropout_rate=attn_dropout_rate)
            if embed_dim % num_heads:
                raise ValueError(f"num_heads must divide embed_dim = {embed_dim}, got {num_heads}")
            if kdim not in (None, embed_dim) or vdim not in (None, embed_dim):
                raise ValueError(
                    f"kdim and vdim must be None or embed_dim = {embed_dim}, as keys and values "
                    f"come from the query; got {kdim} and {vdim}"
                )
            if need_weights:
                raise ValueError("need_weights must be False: the weights are never stored")
            self.num_heads = _share("num_heads", num_heads, nranks, ring_id)
        self.embed_dim, self.head_dim = embed_dim, embed_dim // num_heads
        self.dropout_rate, self.attn_dropout_rate = dropout_rate, attn_dropout_rate
        self.normalize_before, self.transpose_qkv_wb = normalize_before, transpose_qkv_wb
        self.epsilon, self.ring_id, self.name = epsilon, ring_id, name

        width, parts = self.num_heads * self.head_dim, (3, self.num_heads, self.head_dim)
        transposed = (embed_dim, 3 * width), (3 * width,)
        shapes = transposed if transpose_qkv_wb else ((*parts, embed_dim), parts)
        self._add_linear("qkv", shapes, qkv_weight_attr, qkv_bias_attr)
        shapes = (width, embed_dim), (embed_dim,)
        self._add_linear("linear", shapes, linear_weight_attr, linear_bias_attr)
        self._add_norm("pre_ln", normalize_before, embed_dim, pre_ln_scale_attr, pre_ln_bias_attr)
        self._add_norm("ln", not normalize_before, embed_dim, ln_scale_attr, ln_bias_attr)

    def _call(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> Call:
        for name, given in (("key", key), ("value", value)):
            if given is not None and given is not query:
                raise ValueError(
                    f"FusedMultiHeadAttention: {name} must be None or the query itself, got "
                    "another array; for cross-attention, use scaled_dot_product_attention"
                )
        arguments = {
            "x": query,
            "attn_mask": attn_mask,
            "cache_kv": cache,
            "pre_layer_norm": self.normalize_before,
            "pre_ln_epsilon": self.epsilon,
            "ln_epsilon": self.epsilon,
            "dropout_rate": self.dropout_rate,
            "attn_dropout_rate": self.attn_dropout_rate,
            "ring_id": self.ring_id,
            "num_heads": self.num_heads,
            "transpose_qkv_wb": self.transpose_qkv_wb,
        }
        inputs = {"query": "x", "attn_mask": "attn_mask", "cache": "cache_kv"}
        return Call(ops.fused_multi_head_attention, arguments, inputs)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> Any:
        """Attend within `[batch, length, embed_dim]`. With a cache, gives `(out, new cache)`."""
        return self._run(self._call(query, key, value, attn_mask, cache))


class FusedFeedForward(_Block):
    """`fused_feedforward` with its parameters.

    Each `*_attr` is as in `FusedMultiHeadAttention`. With `nranks` above 1, the layer holds one
    rank's share of `dim_feedforward`.
    """

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int,
        dropout_rate: float = 0.1,
        epsilon: float = 1e-5,
        activation: str = "relu",
        act_dropout_rate: float | None = None,
        normalize_before: bool = False,
        linear1_weight_attr: Any = None,
        linear1_bias_attr: Any = None,
        linear2_weight_attr: Any = None,
        linear2_bias_attr: Any = None,
        ln1_scale_attr: Any = None,
        ln1_bias_attr: Any = None,
        ln2_scale_attr: Any = None,
        ln2_bias_attr: Any = None,
        nranks: int = 1,
        ring_id: int = -1,
        name: str | None = None,
        *,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(dtype)
        act_dropout_rate = dropout_rate if act_dropout_rate is None else act_dropout_rate
        with _naming(self):
            _positive(d_model=d_model, dim_feedforward=dim_feedforward, nranks=nranks)
            _check_options(epsilon, dropout_rate=dropout_rate, act_dropout_rate=act_dropout_rate)
            one_of("activation", activation, ACTIVATIONS)
            hidden = _share("dim_feedforward", dim_feedforward, nranks, ring_id)
        self.d_model, self.dim_feedforward = d_model, hidden
        self.dropout_rate, self.act_dropout_rate = dropout_rate, act_dropout_rate
        self.normalize_before, self.activation = normalize_before, activation
        self.epsilon, self.ring_id, self.name = epsilon, ring_id, name

        shapes = (d_model, hidden), (hidden,)
        self._add_linear("_linear1", shapes, linear1_weight_attr, linear1_bias_attr)
        shapes = (hidden, d_model), (d_model,)
        self._add_linear("_linear2", shapes, linear2_weight_attr, linear2_bias_attr)
        self._add_norm("_ln1", normalize_before, d_model, ln1_scale_attr, ln1_bias_attr)
        self._add_norm("_ln2", not normalize_before, d_model, ln2_scale_attr, ln2_bias_attr)

    def _call(self, src: Tensor, cache: None = None) -> Call:
        if cache is not None:
            raise ValueError("FusedFeedForward: cache must be None, as the block has no state")
        arguments = {
            "x": src,
            "dropout1_rate": self.act_dropout_rate,
            "dropout2_rate": self.dropout_rate,
            "activation": self.activation,
            "ln1_epsilon": self.epsilon,
            "ln2_epsilon": self.epsilon,
            "pre_layer_norm": self.normalize_before,
            "ring_id": self.ring_id,
        }
        return Call(ops.fused_feedforward, arguments, {"src": "x"})

    def forward(self, src: Tensor, cache: None = None) -> Tensor:
        """The block on `[..., d_model]`."""
        return self._run(self._call(src, cache))

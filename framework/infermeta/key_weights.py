"""Infermeta for the ops that sum each key's weights."""

from typing import Any

from framework.base.dtypes import ACCUMULATOR
from framework.base.hooks import Variant
from framework.infermeta import checks
from framework.infermeta.attention import Named, attention
from framework.infermeta.heads import attention_heads
from framework.infermeta.meta_tensor import MetaTensor
from framework.infermeta.serving import served_heads


def key_weights(hooks: Variant, /, **args: Any) -> Named:
    """The arguments are those of an attention whose values are the keys."""
    args |= {"value": args["key"], "v_scale": args["k_scale"]}
    lse, heads = attention(hooks, **args)["lse"], served_heads(args)
    assert lse is not None
    checks.floats(lse=args["lse"])
    checks.shape("lse", args["lse"], lse.shape, "what attention returns for these queries")
    shape = heads.batch, heads.heads, heads.key_length
    return {"weights": MetaTensor(shape if args["cu_seqlens_k"] is None else shape[1:], lse.dtype)}


def reduced_scores(query: MetaTensor, key: MetaTensor, softmax_lse: MetaTensor) -> MetaTensor:
    heads = attention_heads(query, key, key)
    checks.floats(softmax_lse=softmax_lse)
    layout = "[batch, heads, query length or more]"
    checks.shape("softmax_lse", softmax_lse, (heads.batch, heads.heads, None), layout)
    rows = softmax_lse.shape[2]
    if rows is not None and heads.query_length is not None and rows < heads.query_length:
        raise ValueError(
            f"softmax_lse must be {layout}, got shape {softmax_lse.shape} "
            f"for {heads.query_length} queries"
        )
    return MetaTensor((heads.batch, heads.heads, 1, heads.key_length), ACCUMULATOR[heads.dtype])

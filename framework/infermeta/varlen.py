"""Infermeta for `flash_attn_varlen_func`."""

from typing import Any

from framework.base.hooks import Variant
from framework.infermeta import checks
from framework.infermeta.heads import tied_heads
from framework.infermeta.meta_tensor import MetaTensor
from framework.infermeta.serving import rows_of


def flash_v3(hooks: Variant, /, **args: Any) -> dict[str, MetaTensor]:
    q, k, v = (
        rows_of(name, args[name], f"cu_seqlens_{side}", args[f"cu_seqlens_{side}"])
        for name, side in (("query", "q"), ("key", "k"), ("value", "k"))
    )
    checks.agree("number of sequences", cu_seqlens_q=q[0], cu_seqlens_k=k[0])
    dtype = checks.one_float_dtype(**{name: args[name] for name in ("query", "key", "value")})
    heads = tied_heads(q, k, v, dtype)
    for side in "qk":
        checks.length(f"max_seqlen_{side}", args[f"max_seqlen_{side}"])
        checks.integers(**{(name := f"seqused_{side}"): args[name]})
        checks.shape(name, args[name], (heads.batch,), "[sequences]")
    for name in ("q_descale", "k_descale", "v_descale"):
        checks.floats(**{name: args[name]})
        checks.shape(name, args[name], (heads.batch, heads.key_heads), "[sequences, key heads]")
    if args["qv"] is not None:
        raise ValueError(
            "qv must be None, as in Paddle; for its effect, join it to query and value to key"
        )
    if len(args["window_size"]) != 2:
        raise ValueError(f"window_size must be (left, right), got {args['window_size']}")
    if not 0 <= args["softcap"] < float("inf"):
        raise ValueError(f"softcap must be finite, and 0 for none or above; got {args['softcap']}")
    checks.finite("softmax_scale", args["softmax_scale"])
    packed = heads._replace(batch=1)
    out, lse = (MetaTensor(x.shape[1:], x.dtype) for x in (packed.out, packed.lse))
    return {"out": out, "lse": lse, "softmax_state": packed.state}

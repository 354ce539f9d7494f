"""Infermeta for the fused transformer blocks."""

from framework.base.dtypes import ACCUMULATOR
from framework.infermeta import checks
from framework.infermeta.meta_tensor import MetaTensor, Size

Outputs = tuple[MetaTensor | None, ...]

UPSCALE, DOWNSCALE = "upscale_in_train", "downscale_in_infer"
ACTIVATIONS = ("relu", "gelu")
NO_RING = -1


def one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def epsilons(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < float("inf"):
            raise ValueError(f"{name} must be 0 or more and finite, got {value}")


def dropouts(training: bool, mode: str, **rates: float) -> MetaTensor | None:
    one_of("mode", mode, (UPSCALE, DOWNSCALE))
    for name, rate in rates.items():
        checks.rate(name, rate)
    return checks.seed_offset(training and any(rates.values()))


def features_of(x: MetaTensor) -> Size:
    if x.ndim == 0:
        raise ValueError("x must be [..., features], got shape ()")
    checks.length("x's last size", x.shape[-1])
    return x.shape[-1]


def _per_feature(features: Size, **tensors: MetaTensor | None) -> None:
    checks.floats(**tensors)
    for name, tensor in tensors.items():
        checks.shape(name, tensor, (features,), "[features]")


def _product(a: Size, b: Size) -> Size:
    return None if a is None or b is None else a * b


def bias_dropout_residual_layer_norm(
    x: MetaTensor,
    residual: MetaTensor,
    bias: MetaTensor | None,
    ln_scale: MetaTensor | None,
    ln_bias: MetaTensor | None,
    dropout_rate: float,
    ln_epsilon: float,
    training: bool,
    mode: str,
) -> Outputs:
    checks.one_float_dtype(x=x, residual=residual)
    checks.shape("residual", residual, x.shape, "shaped like x")
    _per_feature(features_of(x), bias=bias, ln_scale=ln_scale, ln_bias=ln_bias)
    epsilons(ln_epsilon=ln_epsilon)
    return x, dropouts(training, mode, dropout_rate=dropout_rate)


def feedforward(
    x: MetaTensor,
    linear1_weight: MetaTensor,
    linear2_weight: MetaTensor,
    linear1_bias: MetaTensor | None,
    linear2_bias: MetaTensor | None,
    ln1_scale: MetaTensor | None,
    ln1_bias: MetaTensor | None,
    ln2_scale: MetaTensor | None,
    ln2_bias: MetaTensor | None,
    dropout1_rate: float,
    dropout2_rate: float,
    activation: str,
    ln1_epsilon: float,
    ln2_epsilon: float,
    pre_layer_norm: bool,
    training: bool,
    mode: str,
    ring_id: int,
    add_residual: bool,
) -> Outputs:
    dtype = checks.one_float_dtype(
        x=x, linear1_weight=linear1_weight, linear2_weight=linear2_weight
    )
    features = features_of(x)
    checks.shape("linear1_weight", linear1_weight, (features, None), "[features, hidden]")
    hidden = linear1_weight.shape[1]
    checks.length("linear1_weight's last size", hidden)
    checks.shape("linear2_weight", linear2_weight, (hidden, features), "[hidden, features]")
    checks.floats(linear1_bias=linear1_bias)
    checks.shape("linear1_bias", linear1_bias, (hidden,), "[hidden]")
    _per_feature(features, linear2_bias=linear2_bias, ln1_scale=ln1_scale, ln1_bias=ln1_bias)
    _per_feature(features, ln2_scale=ln2_scale, ln2_bias=ln2_bias)
    one_of("activation", activation, ACTIVATIONS)
    epsilons(ln1_epsilon=ln1_epsilon, ln2_epsilon=ln2_epsilon)
    seed = dropouts(training, mode, dropout1_rate=dropout1_rate, dropout2_rate=dropout2_rate)
    return x, MetaTensor((*x.shape[:-1], hidden), dtype), x, seed


def _heads_first_layout(
    weight: MetaTensor, bias: MetaTensor | None, features: Size, num_heads: int, whole: bool
) -> tuple[Size, Size]:
    layout = "[3, heads, head size, features]"
    if weight.ndim == 2:
        raise ValueError(
            f"qkv_weight must be {layout}, got shape {weight.shape}; for [features, 3 * features], "
            "pass transpose_qkv_wb=True and num_heads"
        )
    checks.shape("qkv_weight", weight, (3, None, None, features), layout)
    _, heads, size, _ = weight.shape
    checks.shape("qkv_bias", bias, (3, heads, size), "[3, heads, head size]")
    if whole and num_heads > 0:
        checks.agree("number of heads", qkv_weight=heads, num_heads=num_heads)
    return heads, size


def _transposed_layout(
    weight: MetaTensor, bias: MetaTensor | None, features: Size, num_heads: int, whole: bool
) -> tuple[Size, Size]:
    if num_heads <= 0:
        raise ValueError(f"transpose_qkv_wb needs num_heads above 0, got {num_heads}")
    checks.shape("qkv_weight", weight, (features, None), "[features, 3 * heads * head size]")
    if whole and features is not None and features % num_heads:
        raise ValueError(f"num_heads must divide x's {features} features, got {num_heads}")
    columns = weight.shape[1]
    if columns is not None and columns % (3 * num_heads):
        raise ValueError(
            f"3 * num_heads = {3 * num_heads} must divide qkv_weight's {columns} columns"
        )
    checks.shape("qkv_bias", bias, (columns,), "[3 * heads * head size]")
    return num_heads, None if columns is None else columns // (3 * num_heads)


def multi_head_attention(
    x: MetaTensor,
    qkv_weight: MetaTensor,
    linear_weight: MetaTensor,
    pre_layer_norm: bool,
    pre_ln_scale: MetaTensor | None,
    pre_ln_bias: MetaTensor | None,
    ln_scale: MetaTensor | None,
    ln_bias: MetaTensor | None,
    pre_ln_epsilon: float,
    qkv_bias: MetaTensor | None,
    linear_bias: MetaTensor | None,
    cache_kv: MetaTensor | None,
    attn_mask: MetaTensor | None,
    dropout_rate: float,
    attn_dropout_rate: float,
    ln_epsilon: float,
    training: bool,
    mode: str,
    ring_id: int,
    add_residual: bool,
    num_heads: int,
    transpose_qkv_wb: bool,
) -> Outputs:
    checks.rank("x", x, "[batch, length, features]")
    dtype = checks.one_float_dtype(
        x=x, qkv_weight=qkv_weight, linear_weight=linear_weight, cache_kv=cache_kv
    )
    batch, length, features = *x.shape[:2], features_of(x)
    whole = ring_id == NO_RING  # a rank of a ring holds only its share of the heads
    layout = _transposed_layout if transpose_qkv_wb else _heads_first_layout
    heads, size = layout(qkv_weight, qkv_bias, features, num_heads, whole)
    width = _product(heads, size)
    if whole and None not in (width, features) and width != features:
        raise ValueError(
            f"qkv_weight's {heads} heads of size {size} must add up to x's {features} features"
        )
    checks.shape("linear_weight", linear_weight, (width, features), "[heads * head size, features]")
    checks.floats(qkv_bias=qkv_bias)
    _per_feature(features, pre_ln_scale=pre_ln_scale, pre_ln_bias=pre_ln_bias)
    _per_feature(features, linear_bias=linear_bias, ln_scale=ln_scale, ln_bias=ln_bias)
    epsilons(pre_ln_epsilon=pre_ln_epsilon, ln_epsilon=ln_epsilon)

    keys, new_cache = length, None
    if cache_kv is not None:
        expected = (2, batch, heads, None, size)
        checks.shape("cache_kv", cache_kv, expected, "[2, batch, heads, cached length, head size]")
        cached = cache_kv.shape[3]
        keys = None if cached is None or length is None else cached + length
        new_cache = MetaTensor((2, batch, heads, keys, size), dtype)
    checks.length("the key length", keys)
    if attn_mask is not None:
        if attn_mask.dtype.kind not in "iu":
            checks.mask_dtype("attn_mask", attn_mask)
        checks.mask_shape("attn_mask", attn_mask, (batch, heads, length, keys))
    return (
        x,
        new_cache,
        MetaTensor((batch, length, 3, heads, size), dtype),
        MetaTensor((batch, length, heads, size), dtype),
        MetaTensor((batch, heads, length, 2), ACCUMULATOR[dtype]),
        x,
        dropouts(training, mode, dropout_rate=dropout_rate, attn_dropout_rate=attn_dropout_rate),
    )

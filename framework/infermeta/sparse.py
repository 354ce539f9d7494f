"""Infermeta for attention over a CSR pattern."""

from framework.base.dtypes import BOOL, is_float
from framework.infermeta import checks
from framework.infermeta.heads import BHSD, attention_heads
from framework.infermeta.meta_tensor import MetaTensor, Size


def _pattern_part(name: str, tensor: MetaTensor, last: str, batch: Size, heads: Size) -> None:
    checks.integers(**{name: tensor})
    checks.rank(name, tensor, f"[batch, heads, {last}]")
    if not checks.broadcasts(tensor.shape[:2], (batch, heads)):
        raise ValueError(
            f"{name} must have batch size 1 or {batch}, and 1 or {heads} heads; "
            f"got shape {tensor.shape}"
        )


def _keep_mask(name: str, mask: MetaTensor | None, sizes: tuple[Size, Size], layout: str) -> None:
    if mask is None:
        return
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise TypeError(
            f"{name} must be bool or float, with 0 to hide, got {mask.dtype}; "
            f"pass {name}.astype(bool)"
        )
    if mask.ndim != 2 or not checks.broadcasts(mask.shape, sizes):
        raise ValueError(f"{name} must be {layout} = {sizes}, got shape {mask.shape}")


def attention(
    query: MetaTensor,
    key: MetaTensor,
    value: MetaTensor,
    offsets: MetaTensor,
    columns: MetaTensor,
    key_padding_mask: MetaTensor | None,
    attn_mask: MetaTensor | None,
) -> tuple[MetaTensor, MetaTensor]:
    sizes = attention_heads(query, key, value, BHSD)
    batch, heads, rows, keys = sizes.scores
    _pattern_part("sparse_csr_offset", offsets, "query length + 1", batch, heads)
    _pattern_part("sparse_csr_columns", columns, "entries", batch, heads)
    pointers = (*offsets.shape[:2], None if rows is None else rows + 1)
    checks.shape("sparse_csr_offset", offsets, pointers, "[batch, heads, query length + 1]")
    _keep_mask("key_padding_mask", key_padding_mask, (batch, keys), "[batch, key length]")
    _keep_mask("attn_mask", attn_mask, (rows, keys), "[query length, key length]")
    return MetaTensor((batch, heads, rows, sizes.value_size), sizes.dtype), sizes.state

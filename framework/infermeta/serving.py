"""The rules for packed sequences, paged caches, and caches that are narrower than the query."""

from collections.abc import Mapping
from typing import Any

from framework.base.dtypes import FLOAT32, INT8, DType, is_narrow
from framework.infermeta import checks
from framework.infermeta.heads import BSHD, PACKED, POOL, Heads, Shape, tied_heads
from framework.infermeta.meta_tensor import MetaTensor, Size


def table_capacity(
    block_table: MetaTensor, kv_lens: MetaTensor | None, batch: Size, pool: MetaTensor
) -> Size:
    """The most keys that a sequence can hold."""
    if kv_lens is None:
        raise ValueError("block_table needs kv_lens")
    checks.integers(block_table=block_table)
    checks.shape("block_table", block_table, (batch, None), "[batch, pages per sequence]")
    pages, page_size = block_table.shape[1], pool.shape[1]
    capacity = None if pages is None or page_size is None else pages * page_size
    checks.length("block_table's pages times the page size", capacity)
    return capacity


def sequences_in(name: str, bounds: MetaTensor) -> Size:
    checks.integers(**{name: bounds})
    if bounds.ndim != 1 or bounds.shape[0] == 0:
        raise ValueError(f"{name} must be [batch + 1] prefix sums, got shape {bounds.shape}")
    return None if bounds.shape[0] is None else bounds.shape[0] - 1


def rows_of(name: str, tensor: MetaTensor, bounds_name: str, bounds: MetaTensor | None) -> Shape:
    """`[batch, length, heads, head size]`, where packed rows have their total as the length."""
    if bounds is None:
        checks.rank(name, tensor, BSHD)
        return tensor.shape
    checks.rank(f"with {bounds_name}, {name}", tensor, PACKED)
    return sequences_in(bounds_name, bounds), *tensor.shape


def storage(
    name: str, stored: MetaTensor, scale_name: str, scale: MetaTensor | None, **served: DType
) -> None:
    """`served` names the one tensor whose dtype `stored` has, unless it is narrow."""
    ((other, dtype),) = served.items()
    if stored.dtype != dtype and not is_narrow(stored.dtype):
        raise TypeError(
            f"expected one dtype, but {other} is {dtype}, {name} is {stored.dtype}; a cache in "
            "another dtype must be float16, bfloat16, int8 or float8_e4m3fn"
        )
    if scale is None:
        if stored.dtype == INT8:
            raise ValueError(f"{name} is int8, so it needs {scale_name}")
    elif scale.dtype != FLOAT32:
        raise TypeError(f"{scale_name} must be float32, got {scale.dtype}")
    elif not checks.broadcasts(scale.shape, stored.shape[:-1]):
        raise ValueError(
            f"{scale_name} must broadcast to {name}'s shape without its last axis, "
            f"{stored.shape[:-1]}, got shape {scale.shape}"
        )


def served_heads(args: Mapping[str, Any]) -> Heads:
    """For `attention`'s arguments, of which an op may have only some."""
    query, key, value = args["query"], args["key"], args["value"]
    table, kv_lens, bounds = map(args.get, ("block_table", "kv_lens", "cu_seqlens_k"))
    q = rows_of("query", query, "cu_seqlens_q", args.get("cu_seqlens_q"))
    if bounds is not None and (table is not None or kv_lens is not None):
        raise ValueError("cu_seqlens_k gives the keys' lengths; leave out kv_lens and block_table")
    if table is None:
        k, v = (rows_of(name, args[name], "cu_seqlens_k", bounds) for name in ("key", "value"))
    else:
        checks.rank("key", key, POOL)
        checks.rank("value", value, POOL)
        k, v = key.shape, value.shape
    checks.floats(query=query)
    storage("key", key, "k_scale", args.get("k_scale"), query=query.dtype)
    storage("value", value, "v_scale", args.get("v_scale"), query=query.dtype)
    heads = tied_heads(q, k, v, query.dtype, paged=table is not None)
    if table is None:
        return heads
    return heads._replace(key_length=table_capacity(table, kv_lens, heads.batch, key))

"""Writes new keys and values into a paged cache on the GPU."""

from framework.base.dtypes import DType
from framework.base.view import ALIGNMENT
from framework.kernels.cuda.host.arguments import (
    Indices1,
    Indices2,
    Strided3,
    Strided4,
    in_chunks,
    indices,
    strided,
)
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, typed_unit
from framework.kernels.cuda.host.structs import I64, Bool, Int, Real, Struct
from framework.kernels.lowering.cache import CacheWrite, Store, full_scale, limits
from framework.kernels.program import Builder


class Transfer(Struct):
    """Both sides are `[batch or page, row, head, size]`."""

    cache: Strided4
    fresh: Strided4
    size: Int
    in_chunks: Bool  # rows are only copied, and their last axis counts aligned 16-byte chunks
    scales: Strided3
    fills_scales: Bool
    full_scale: Real
    lowest: Real
    highest: Real


class PagedWriteParams(Struct):
    keys: Transfer
    values: Transfer
    block_table: Indices2
    kv_lens: Indices1
    new_lens: Indices1
    bounds: Indices1
    batch: I64
    tokens: I64
    heads: Int
    pages: I64
    page_size: I64
    pages_per_sequence: I64


def kernel_for(rows: DType, keys: DType, values: DType) -> Kernel:
    unit = typed_unit("paged.cu", rows)
    constants = *unit.constants, ("StoredKey", keys), ("StoredValue", values)
    return Kernel(unit._replace(constants=constants), "write_pages", 128)


def _transfer(store: Store) -> Transfer:
    cache, fresh, scales, fills_scales = store
    is_copy = scales is None and cache.dtype == fresh.dtype
    if is_chunked := is_copy and in_chunks(cache) and in_chunks(fresh):
        cache, fresh = (view[..., :: ALIGNMENT // view.itemsize] for view in (cache, fresh))
    lowest, highest = limits(cache.dtype)
    return Transfer(
        cache=strided(cache),
        fresh=strided(fresh),
        size=cache.shape[3],
        in_chunks=is_chunked,
        scales=strided(scales),
        fills_scales=fills_scales,
        full_scale=full_scale(cache.dtype),
        lowest=lowest,
        highest=highest,
    )


def write(program: Builder, lowered: CacheWrite) -> None:
    """A token whose page, length or bounds are out of range is left out."""
    keys, values, block_table = lowered.keys, lowered.values, lowered.block_table
    entries, tokens, heads, _ = keys.rows.shape
    batch, pages_per_sequence = block_table.shape
    if not batch:
        return
    arguments = PagedWriteParams(
        keys=_transfer(keys),
        values=_transfer(values),
        block_table=indices(program, block_table),
        kv_lens=indices(program, lowered.kv_lens),
        new_lens=indices(program, lowered.new_lens),
        bounds=indices(program, lowered.bounds),
        batch=batch,
        tokens=tokens,
        heads=heads,
        pages=keys.cache.shape[0],
        page_size=keys.cache.shape[1],
        pages_per_sequence=pages_per_sequence,
    )
    kernel = kernel_for(keys.rows.dtype, keys.cache.dtype, values.cache.dtype)
    launch_kernel(program, kernel, entries * tokens, arguments)

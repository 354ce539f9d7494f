"""Writes new keys and values into a paged cache on the GPU."""

from framework.base.view import ALIGNMENT, View
from framework.kernels.cuda.host.arguments import (
    Indices1,
    Indices2,
    Strided4,
    in_chunks,
    indices,
    strided,
)
from framework.kernels.cuda.host.launch import launch_kernel
from framework.kernels.cuda.host.runtime import Kernel, Unit
from framework.kernels.cuda.host.structs import I64, Int, Struct
from framework.kernels.lowering.cache import CacheWrite
from framework.kernels.program import Builder

KERNEL = Kernel(Unit("paged.cu"), "write_pages", 128)


class Transfer(Struct):
    """Both sides are `[batch or page, row, head, run]`, with runs of `unit` bytes."""

    cache: Strided4
    fresh: Strided4
    units_per_head: Int
    unit: Int


class PagedWriteParams(Struct):
    keys: Transfer
    values: Transfer
    block_table: Indices2
    kv_lens: Indices1
    new_lens: Indices1
    tokens: I64
    heads: I64
    pages: I64
    page_size: I64
    pages_per_sequence: I64


def _transfer(cache: View, fresh: View) -> Transfer:
    unit = ALIGNMENT if in_chunks(cache) and in_chunks(fresh) else cache.itemsize
    cache, fresh = (view[..., :: unit // view.itemsize] for view in (cache, fresh))
    return Transfer(
        cache=strided(cache), fresh=strided(fresh), units_per_head=cache.shape[3], unit=unit
    )


def write(program: Builder, lowered: CacheWrite) -> None:
    """Put token `s` of `S` at position `kv_lens[b] - S + s`, for the last `new_lens[b]` tokens.

    A token whose page or length is out of range is left out.
    """
    (key_cache, key, *_), (value_cache, value, *_), block_table, kv_lens, new_lens, _ = lowered
    batch, tokens, heads, _ = key.shape
    arguments = PagedWriteParams(
        keys=_transfer(key_cache, key),
        values=_transfer(value_cache, value),
        block_table=indices(program, block_table),
        kv_lens=indices(program, kv_lens),
        new_lens=indices(program, new_lens),
        tokens=tokens,
        heads=heads,
        pages=key_cache.shape[0],
        page_size=key_cache.shape[1],
        pages_per_sequence=block_table.shape[1],
    )
    launch_kernel(program, KERNEL, batch * tokens, arguments)

"""`write_kv_cache`'s checks."""

import numpy as np

from framework.base.dtypes import INT64
from framework.base.view import View
from framework.kernels.lowering.indices import (
    check_range,
    has_only_pages,
    on_host,
    padded_rows,
    refuse_bad_pages,
)
from framework.kernels.program import Builder


def _refuse_written_pages(
    table: np.ndarray, lengths: np.ndarray, counts: np.ndarray | int, pages: int, page_size: int
) -> None:
    if not has_only_pages(table, pages):
        refuse_bad_pages(table, lengths, (pages, page_size), lengths.astype(INT64) - counts)


def write(
    program: Builder,
    key_cache: View,
    value_cache: View,
    key: View,
    value: View,
    block_table: View,
    kv_lens: View,
    new_lens: View | None,
    *outputs: View,
) -> tuple[View | None, ...]:
    padded_rows(program, "kv_lens", kv_lens, block_table.shape[1] * key_cache.shape[1])
    check_range(program, "new_lens", new_lens, 0, key.shape[1], "key's length")
    if on_host(block_table, kv_lens, new_lens):
        counts = key.shape[1] if new_lens is None else new_lens
        program.check(_refuse_written_pages, block_table, kv_lens, counts, *key_cache.shape[:2])
    for source in (key, value):
        for cache in (key_cache, value_cache):
            program.keep_apart(source, cache)
    return key_cache, value_cache, key, value, block_table, kv_lens, new_lens

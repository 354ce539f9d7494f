"""Writes new keys and values into a paged cache on the host."""

import numpy as np

from framework.base.dtypes import INT64, Tensor


def write(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    new_lens: Tensor | None,
) -> None:
    from_end = np.arange(-key.shape[1], 0)
    lengths = kv_lens.astype(INT64)
    counts = lengths if new_lens is None else np.minimum(lengths, new_lens.astype(INT64))
    sequence, token = np.nonzero(from_end >= -counts[:, None])
    page, row = np.divmod(lengths[sequence] + from_end[token], key_cache.shape[1])
    page = block_table[sequence, page]
    key_cache[page, row] = key[sequence, token]
    value_cache[page, row] = value[sequence, token]

"""`write_kv_cache` on the CPU."""

from typing import Any

import numpy as np

from framework.base.dtypes import INT64, Tensor
from framework.kernels.cpu.host import pool
from framework.kernels.cpu.host.compiler import Build, kernel
from framework.kernels.cpu.rowwise.records import CacheJob
from framework.kernels.math import paged as array_code

_ELEMENT_COST = 20  # operations that take as long as copying one element
_TASK_ELEMENTS = 16384


def write(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, *indices: Tensor | None
) -> None:
    elements = key.size + value.size
    if not key_cache.strides[3] == value_cache.strides[3] == key.itemsize or not elements:
        array_code.write(key_cache, value_cache, key, value, *indices)  # `put` needs dense rows
        return
    tokens = key.shape[0] * key.shape[1]
    band = -(-_TASK_ELEMENTS * tokens // elements)
    dense = [None if x is None else np.ascontiguousarray(x, INT64) for x in indices]
    entry = kernel("rowwise.paged:write", CacheJob, Build(key.dtype))
    fields: tuple[Any, ...] = (key_cache, value_cache, key, value, *dense, band)
    pool.launch(entry, CacheJob(*fields), -(-tokens // band), elements * _ELEMENT_COST)

"""`write_kv_cache` on the CPU."""

from framework.base.dtypes import INT64
from framework.base.numbers import ceil_div
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.rowwise.records import CacheJob
from framework.kernels.lowering.cache import CacheWrite
from framework.kernels.math import paged as array_code
from framework.kernels.program import Builder

_ELEMENT_COST = 20  # operations that take as long as copying one element
_TASK_ELEMENTS = 16384


def write(program: Builder, lowered: CacheWrite) -> None:
    (key_cache, key, k_scale, _), (value_cache, value, v_scale, _), *indices, bounds = lowered
    tensors, elements = (key_cache, value_cache, key, value), key.size + value.size
    is_copy = key_cache.dtype == value_cache.dtype == key.dtype and not (
        k_scale or v_scale or bounds
    )
    if not (
        is_copy and elements and key_cache.strides[3] == value_cache.strides[3] == key.itemsize
    ):
        program.call(array_code.write, lowered)  # `put` needs dense rows
        return
    tokens = key.shape[0] * key.shape[1]
    band = ceil_div(_TASK_ELEMENTS * tokens, elements)
    block_table, kv_lens, new_lens = (x and program.dense(x, INT64) for x in indices)
    job = CacheJob(*tensors, block_table=block_table, kv_lens=kv_lens, new_lens=new_lens, band=band)
    tasks, work = ceil_div(tokens, band), elements * _ELEMENT_COST
    launch_kernel(program, "rowwise.paged:write", Build(key.dtype), job, tasks, work)

"""`write_kv_cache` on the CPU."""

from framework.base.dtypes import INT64
from framework.base.numbers import ceil_div
from framework.kernels.cpu.host.compiler import Build
from framework.kernels.cpu.host.launch import launch_kernel
from framework.kernels.cpu.host.records import cache_kind
from framework.kernels.cpu.rowwise.records import CacheJob, CacheStore
from framework.kernels.lowering.cache import CacheWrite, Store, full_scale, limits
from framework.kernels.program import Builder

_ELEMENT_COST = 20  # operations that take as long as copying one element
_TASK_ELEMENTS = 16384


def _described(store: Store) -> CacheStore:
    cache = store.cache
    run = cache.shape[3] if cache.strides[3] == cache.itemsize else 1
    kind = cache_kind(cache.dtype)
    return CacheStore(*store, kind, run, *limits(cache.dtype), full_scale(cache.dtype))


def write(program: Builder, lowered: CacheWrite) -> None:
    keys, values, *indices = lowered
    tokens, elements = keys.rows.shape[0] * keys.rows.shape[1], keys.rows.size + values.rows.size
    if not (elements and lowered.kv_lens.size):
        return
    band = ceil_div(_TASK_ELEMENTS * tokens, elements)
    table, lengths, new_lens, bounds = (x and program.dense(x, INT64) for x in indices)
    job = CacheJob(_described(keys), _described(values), table, lengths, new_lens, bounds, band)
    tasks, work = ceil_div(tokens, band), elements * _ELEMENT_COST
    launch_kernel(program, "rowwise.paged:write", Build(keys.rows.dtype), job, tasks, work)

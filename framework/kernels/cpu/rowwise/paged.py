"""Copies new tokens into their pages. The indices have been checked."""

from framework.kernels.cpu.attention.addressing import entry
from framework.kernels.cpu.host.records import Array
from framework.kernels.cpu.rowwise.records import CacheJob
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import native
from framework.kernels.cpu.simd.memory import fetch, locate, put


@native
def _copy_token(cache: Array, page: int, row: int, source: Array, b: int, token: int) -> None:
    size, stride = source.shape[3], source.strides[3]
    for head in range(source.shape[2]):
        target, start = locate(cache, page, row, head), locate(source, b, token, head)
        for at in range(0, size, build.LANES):
            x = fetch(start + at * stride, stride, size - at)
            put(target + at * build.STORED_BYTES, x, size - at)


@native
def write(job: CacheJob, task: int, scratch: int) -> None:
    batch, length = job.key.shape[0], job.key.shape[1]
    for number in range(task * job.band, min((task + 1) * job.band, batch * length)):
        b, token = divmod(number, length)
        position = entry(job.kv_lens, b, 0) - length + token
        if position >= 0 and token >= length - entry(job.new_lens, b, length):
            slot, row = divmod(position, job.key_cache.shape[1])
            page = entry(job.block_table, b * job.block_table.shape[1] + slot, 0)
            _copy_token(job.key_cache, page, row, job.key, b, token)
            _copy_token(job.value_cache, page, row, job.value, b, token)

"""Writes new keys and values into a paged cache on the GPU."""

from framework.base.devices import device_of
from framework.base.dtypes import Tensor
from framework.kernels.cuda.host.arguments import Temporaries, Words, in_chunks, indices, strided
from framework.kernels.cuda.host.runtime import Unit, load, pack

UNIT = Unit("paged.cu")


def _transfer(cache: Tensor, fresh: Tensor) -> Words:
    to, source = strided(cache, 4), strided(fresh, 4)
    if in_chunks(to, cache) and in_chunks(source, fresh):
        return (*to[:-1], 16, *source[:-1], 16, cache.shape[3] * cache.itemsize // 16, 16)
    return (*to, *source, cache.shape[3], cache.itemsize)


def write(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    new_lens: Tensor | None,
) -> None:
    """Put token `s` of `S` at position `kv_lens[b] - S + s`, for the last `new_lens[b]` tokens.

    A token whose page or length is out of range is left out.
    """
    device = device_of(key_cache)
    temporaries = Temporaries(device)
    batch, tokens, heads, _ = key.shape
    words = (
        *_transfer(key_cache, key),
        *_transfer(value_cache, value),
        *indices(temporaries.on_device(block_table), 2),
        *indices(temporaries.on_device(kv_lens)),
        *indices(temporaries.on_device(new_lens)),
        *(tokens, heads, *key_cache.shape[:2], block_table.shape[1]),
    )
    load(device, UNIT, "write_pages", 128).launch(batch * tokens, pack(words))

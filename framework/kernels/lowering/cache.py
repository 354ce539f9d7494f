"""`write_kv_cache` as a `CacheWrite`, and its checks."""

from typing import NamedTuple

import numpy as np

from framework.base.dtypes import INT8, INT64, DType, Tensor, is_bfloat16, is_float8
from framework.base.hooks import BadInputError
from framework.base.view import View
from framework.kernels.lowering import indices
from framework.kernels.lowering.indices import check_range, on_host
from framework.kernels.lowering.storage import row_scales
from framework.kernels.program import Builder


class Store(NamedTuple):
    """New rows, and the pool that they go to.

    In the accumulator dtype of `rows`, an element `x` becomes `x / scale`, or `x` for a scale that
    is None or 0. If `x` is finite that is clamped to `limits`. It is then rounded once, to nearest
    even. An infinity or NaN stays one, but float8 makes both NaN, and int8 clamps and gives NaN 0.
    """

    cache: Tensor  # [pages, page size, Hk, D], in the rows' dtype or a narrow one
    rows: Tensor  # [B, S, Hk, D], or [1, tokens, Hk, D] if packed; any float dtype
    scale: Tensor | None = None  # float32 [pages, page size, Hk], with zero strides if it repeats
    # Whether each row's scale is first set to `float32(max |x| / full_scale)`, which NaN makes NaN.
    fills_scale: bool = False


class CacheWrite(NamedTuple):
    """Sequence `b`'s last new row goes to position `kv_lens[b] - 1`, and the others before it.

    Rows that would come before position 0, or are in no sequence, are skipped. Index arrays are as
    in `Rows`: those on the host are checked, and a kernel skips what a bad one on a GPU would move.
    """

    keys: Store
    values: Store
    block_table: Tensor  # [B, pages per sequence]
    kv_lens: Tensor  # [B]
    new_lens: Tensor | None = None  # [B]: only so many of a sequence's last rows are new
    bounds: Tensor | None = None  # [B + 1]: rows are packed, from `bounds[b]` to `bounds[b + 1]`


def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest finite value of a cache's dtype."""
    if dtype == INT8:
        return -128.0, 127.0
    if is_float8(dtype):
        return -448.0, 448.0
    largest = (2 - 2.0**-7) * 2.0**127 if is_bfloat16(dtype) else float(np.finfo(dtype).max)
    return -largest, largest


def full_scale(dtype: DType) -> float:
    """What a row's largest magnitude is stored as, when its scale is computed."""
    return limits(dtype)[1] if dtype.itemsize == 1 else 1.0


def places(write: CacheWrite) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """For arrays on the host: the batch entry and row of each new token, and its page and row."""
    lengths, size = write.kv_lens.astype(INT64), write.keys.rows.shape[1]
    counts = np.minimum(lengths, _counts(size, write.new_lens, write.bounds))
    sequence = np.repeat(np.arange(len(counts)), counts)
    from_end = np.arange(len(sequence)) - np.cumsum(counts)[sequence]
    slot, row = np.divmod(lengths[sequence] + from_end, write.keys.cache.shape[1])
    target = write.block_table[sequence, slot], row
    if write.bounds is None:
        return (sequence, size + from_end), target
    return (0 * sequence, write.bounds[1:].astype(INT64)[sequence] + from_end), target


def _counts(size: int, new_lens: Tensor | None, bounds: Tensor | None) -> Tensor:
    if bounds is not None:
        return indices.steps_of(bounds)
    return size if new_lens is None else new_lens.astype(INT64)


def _refuse_written_pages(
    table: Tensor, lengths: Tensor, new_lens: Tensor, bounds: Tensor, size: int, *pool: int
) -> None:
    if not indices.has_only_pages(table, pool[0]):
        firsts = lengths.astype(INT64) - _counts(size, new_lens, bounds)
        indices.refuse_bad_pages(table, lengths, pool, firsts)


def _refuse_bad_scales(scale: np.ndarray, name: str) -> None:
    if (bad := scale[~((scale >= np.finfo(scale.dtype).tiny) & (scale < np.inf))]).size:
        raise BadInputError(f"{name} must be finite, and 2**-126 or more, got {bad[0]}")


def _refuse_written_scales(write: CacheWrite, scale: np.ndarray, name: str) -> None:
    """Those of other slots may hold anything."""
    _refuse_bad_scales(scale[places(write)[1]], name)


def _store(program: Builder, name: str, cache: View, rows: View, scale: View | None) -> Store:
    if scale is None or scale.shape != cache.shape[:-1]:
        return Store(cache, rows, row_scales(program, scale, cache))
    if scale.device != program.device:
        why = f"{name} has one scale for each row of the cache, so it is written"
        raise BadInputError(TypeError(f"{why}, and must be on {program.device}"))
    program.will_fill(scale)
    return Store(cache, rows, scale, fills_scale=True)


def _refuse_latent(first: int, second: int, distances: range) -> None:
    if second - first in distances:
        raise BadInputError(
            "the caches, or their scales, share memory, so a scale for each row would suit only "
            "one of them. Write a latent cache once: pass value_cache[..., :0], value[..., :0] "
            "and v_scale=1"
        )


def _check_latent(program: Builder, keys: Store, values: Store) -> None:
    """A slice of a row has another largest magnitude than the row."""
    short, long = sorted((keys.cache, values.cache), key=lambda cache: cache.shape[3])
    if not (keys.fills_scale or values.fills_scale) or short.shape == long.shape or not long.size:
        return
    step, pairs = long.strides[3] or 1, []
    if short.size:
        pairs.append((long, short, range(0, long.shape[3] * step, step)))
    if keys.fills_scale and values.fills_scale:
        pairs.append((keys.scale, values.scale, range(1)))
    for first, second, distances in pairs:
        if first.memory.is_input and second.memory.is_input:
            program.check(_refuse_latent, first.address, second.address, distances)


def _check(program: Builder, write: CacheWrite, scales: dict[str, View | None]) -> None:
    _, _, table, lengths, new_lens, bounds = write
    pool, size = write.keys.cache.shape[:3], write.keys.rows.shape[1]
    check_range(program, "kv_lens", lengths, 0, table.shape[1] * pool[1], indices.STORED)
    check_range(program, "new_lens", new_lens, 0, size, "key's length")
    if bounds is not None:
        indices.check_sums(program, "cu_seqlens_q", bounds, size)
    if is_known := on_host(table, lengths, new_lens, bounds):
        program.check(_refuse_written_pages, table, lengths, new_lens, bounds, size, *pool[:2])
    for name, scale in scales.items():
        if scale is None or scale.shape == pool or not on_host(scale):
            continue
        if all(length == 1 for length in scale.shape[:-1]):
            program.check(_refuse_bad_scales, scale, name)
        elif is_known:
            program.call(_refuse_written_scales, write, scale.broadcast_to(*pool), name)


def write(
    program: Builder,
    key_cache: View,
    value_cache: View,
    key: View,
    value: View,
    block_table: View,
    kv_lens: View,
    new_lens: View | None,
    *rest: View | None,
) -> CacheWrite:
    """`rest` has the two outputs, after `cu_seqlens_q` and the scales if the op takes those."""
    bounds, k_scale, v_scale = rest[:-2] or (None, None, None)
    if bounds is not None:
        key, value = key[None], value[None]
    keys = _store(program, "k_scale", key_cache, key, k_scale)
    values = _store(program, "v_scale", value_cache, value, v_scale)
    lowered = CacheWrite(keys, values, block_table, kv_lens, new_lens, bounds)
    _check(program, lowered, {"k_scale": k_scale, "v_scale": v_scale})
    _check_latent(program, keys, values)
    filled = (store.scale for store in (keys, values) if store.fills_scale and store.scale)
    for target in (key_cache, value_cache, *filled):
        for source in (key, value):
            program.keep_apart(source, target)
    return lowered

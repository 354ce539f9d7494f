"""Which keys a tile sees: its interval, the mask tensor and the hook's keep expression.

For each block these come down to a level: HIDDEN, CLEAR, MIXED, or, where a float mask holds only
large negative numbers, the largest of them. Such a faint block is skipped once its weights are
sure to underflow.
"""

import math

from framework.base.addresses import CACHE_LINE
from framework.kernels.cpu.attention.addressing import (
    block_keys,
    column_stride,
    list_keys,
    locate_places,
    mask_rows,
    query_rows,
)
from framework.kernels.cpu.attention.records import BLOCK, Job, Tile, Work
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.matmul.packing import transpose
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import (
    doubles_at,
    fetch,
    fetch_key,
    fetch_kind,
    load,
    locate,
    prefetch,
    single_at,
    store,
)
from framework.kernels.cpu.simd.rows import read_row
from framework.kernels.cpu.simd.structs import given
from framework.kernels.cpu.simd.vectors import (
    absolute,
    any_lane,
    lane_maximum,
    lane_numbers,
    lane_sum,
    maximum,
    minimum,
    real,
    where,
)

HIDDEN, MIXED, CLEAR = -math.inf, 1.0, 2.0
FAINT = -1000.0
_UNDERFLOW_32, _UNDERFLOW_64 = 105.0, 746.0  # exp(-x) is 0 from here on
_STRIP = 32  # keys


@inline
def interval(job: Job, work: Work, row: int) -> tuple[int, int]:
    """The first key that a row sees, and the one after its last. It also takes vectors."""
    position = row + work.offset
    first = minimum(maximum(position - job.left, 0), work.key_length)
    return first, minimum(maximum(position + job.right + 1, 0), work.key_length)


@native
def open_view(job: Job, work: Work, tile: Tile) -> None:
    for lane in range(0, tile.width, build.LANES):
        first, end = interval(job, work, load(tile.row + lane))
        store(tile.first_key + lane, first)
        store(tile.end_key + lane, end)
    tile.begin, tile.solid_end = interval(job, work, tile.first_row)
    tile.solid_begin, tile.end = interval(job, work, tile.last_row)
    tile.reach = -1.0
    if given(job.mask) and not job.pads_keys:
        mask_rows(tile.mask_rows, work, tile, job.mask)


@inline
def _level_of(largest: float, is_zero: bool) -> float:
    return CLEAR if is_zero else largest if largest <= FAINT else MIXED


@native
def open_block(job: Job, work: Work, block: int) -> None:
    work.block, work.count, work.is_packed, work.padding_level = block, -1, 0, CLEAR
    if job.pads_keys:
        list_keys(job, work)
        largest, is_zero, biases = -math.inf, work.count > 0, work.key_bias
        for n in range(work.count):
            largest = max(largest, biases[n]) if biases[n] == biases[n] else 0.0
            is_zero &= biases[n] == 0
            if largest > FAINT and not is_zero:
                break
        work.padding_level = _level_of(largest, is_zero)


@native
def _scan_mask(job: Job, work: Work, tile: Tile) -> float:
    first, size = block_keys(work)
    kind, stride, rows = job.mask_kind, column_stride(job.mask), tile.mask_rows
    size = size if stride else 1
    largest, nonzero = real(-math.inf), real(0) != 0
    for lane in range(tile.count):
        if lane and rows[lane] == rows[lane - 1]:
            continue
        for line in range(0, BLOCK * stride if 0 < stride <= 8 else 0, CACHE_LINE):
            prefetch(rows[lane] + (first + 2 * BLOCK) * stride + line)
        for at in range(0, size, build.LANES):
            bias = fetch_kind(kind, rows[lane] + (first + at) * stride, stride, size - at)
            if size - at < build.LANES:
                is_real = lane_numbers() < size - at
                nonzero |= (bias != 0) & is_real
                bias = where(is_real, bias, -math.inf)
            else:
                nonzero |= bias != 0
            largest = maximum(where(bias == bias, bias, 0), largest)
        if lane & 3 == 0 and any_lane(nonzero) and any_lane(largest > FAINT):
            return MIXED
    return _level_of(lane_maximum(largest), not any_lane(nonzero))


@native
def _mask_level(job: Job, work: Work, tile: Tile) -> float:
    if job.pads_keys or not given(job.mask):
        return work.padding_level
    if not given(job.levels):
        return _scan_mask(job, work, tile)
    # Tasks that share a mask share its levels. If two race, they write the same value.
    levels = doubles_at(locate(job.levels, work.sequence, work.key_head, tile.number))
    level = levels + (work.block - tile.begin // BLOCK)
    if level[0] == 0:
        level[0] = _scan_mask(job, work, tile)
    return level[0]


@native
def classify(job: Job, work: Work, tile: Tile) -> float:
    """The block's level for this tile. It notes what `hide` must do, and resets the patch."""
    first, size = block_keys(work)
    end = first + size
    if end <= tile.begin or first >= tile.end:
        return HIDDEN
    heads, rows = (tile.first_head, tile.last_head), (tile.first_row, tile.last_row)
    some, every = build.hook.bounds(job, work, heads, rows, (first, end - 1))
    if not some:
        return HIDDEN
    level = _mask_level(job, work, tile)
    work.is_cut = first < tile.solid_begin or end > tile.solid_end
    work.is_masked, work.is_filtered, work.next_key = level != CLEAR, not every, 0
    # A score expression has no bound, so under one nothing is faint.
    return MIXED if build.hook.CHANGES_SCORES and level > HIDDEN else level


@native
def first_kept(job: Job, work: Work, first: Tile, last: Tile, block: int, end: int) -> int:
    """The next block that the hook may leave to these tiles, in steps that double, then halve."""
    rows, heads = (first.first_row, last.last_row), (first.first_head, last.last_head)
    if first.first_row != last.first_row:  # the tiles then go through all of the group's heads
        heads = work.key_head * job.tiling.group, (work.key_head + 1) * job.tiling.group - 1
    run = 1
    while block < end and run:
        keys = block * BLOCK, min((block + run) * BLOCK, work.key_length) - 1
        if build.hook.bounds(job, work, heads, rows, keys)[0]:
            end, run = min(end, block + run), run >> 1
        else:
            block, run = block + run, run << 1
    return min(block, end)


@native
def _key_peak(job: Job, work: Work) -> float:
    """The block's largest key element, over the tile's key heads."""
    peak = doubles_at(locate(job.peaks, work.sequence, work.key_head, work.block))
    if peak[0] == 0:
        if work.count < 0:
            list_keys(job, work)
        size, strides, largest = job.tiling.size, job.key.strides, real(1e-30)
        is_scaled = build.HAS_OWN_STORAGE and given(job.key_scale)
        if is_scaled:
            locate_places(work.addresses, work.places, work.count, job.key_scale, work.key_head)
        for n in range(work.count):
            for head in range(work.tile_heads):
                row, scale = work.key_rows[n] + head * strides[2], real(1)
                if is_scaled:
                    scale = real(single_at(work.addresses[n] + head * job.key_scale.strides[2]))
                for at in range(0, size, build.LANES):
                    x = fetch_key(row + at * strides[3], strides[3], size - at)
                    largest = maximum(absolute(x * scale), largest)
        peak[0] = lane_maximum(largest)
    return peak[0]


@native
def highest_score(job: Job, work: Work, tile: Tile, level: float) -> float:
    """A bound on a faint block's scores."""
    if tile.reach < 0:
        size, stride = job.tiling.size, job.query.strides[3]
        rows = query_rows(work, tile, job.query)[0]
        for lane in range(tile.count):
            total = real(0)
            for at in range(0, size, build.LANES):
                total += absolute(fetch(rows[lane] + at * stride, stride, size - at))
            tile.reach = max(tile.reach, abs(job.scale) * lane_sum(total), 0.0)
    highest = level * 0.999 + tile.reach * _key_peak(job, work) * 1.001  # margins for rounding
    return highest if highest == highest else math.inf


@native
def underflows(tile: Tile, maxima: Reals, highest: float) -> bool:
    """Whether scores up to `highest` are sure to weigh nothing in each of the tile's rows."""
    least = real(math.inf)
    for lane in range(0, tile.count, build.LANES):
        is_real = lane_numbers() < tile.count - lane
        least = minimum(where(is_real, load(maxima + lane), math.inf), least)
    underflow = _UNDERFLOW_32 if build.REAL_BYTES == 4 else _UNDERFLOW_64
    return highest + underflow < -lane_maximum(-least)


@native
def _sees_none(job: Job, work: Work, tile: Tile, lane: int, low: int, high: int) -> bool:
    """Whether keys low..high are surely hidden from a vector of lanes, along which rows rise."""
    last = lane + build.LANES - 1
    if tile.end_key[last] <= low or tile.first_key[lane] > high:
        return True
    heads, rows = (tile.first_head, tile.last_head), (tile.row[lane], tile.row[last])
    return not build.hook.bounds(job, work, heads, rows, (low, high))[0]


@native
def next_patch(job: Job, work: Work, tile: Tile) -> bool:
    """Move to the next rectangle of the block that may hold visible keys, if there is one."""
    count, index = work.count, work.index
    is_staircase = max(tile.end - tile.solid_end, tile.solid_begin - tile.begin) > _STRIP
    while work.next_key < count:
        key0, key1, lane0, lane1 = work.next_key, count, 0, tile.width
        if (work.is_cut and is_staircase) or (work.is_filtered and not build.NARROW):
            key1 = min(count, key0 + _STRIP)
        work.next_key = key1
        if work.is_cut:
            while key1 > key0 and index[key1 - 1] >= tile.end:
                key1 -= 1
            while key0 + 4 <= key1 and index[key0 + 3] < tile.begin:
                key0 += 4
            if key0 == key1:
                continue
        if (work.is_cut or work.is_filtered) and not build.NARROW:
            low, high = index[key0], index[key1 - 1]
            while lane0 < lane1 and _sees_none(job, work, tile, lane0, low, high):
                lane0 += build.LANES
            while lane1 > lane0 and _sees_none(job, work, tile, lane1 - build.LANES, low, high):
                lane1 -= build.LANES
        if lane0 < lane1:
            if build.LANES < 4:  # a product adds to 4 rows at a time, so each needs its weights
                lane0, lane1 = lane0 & -4, min((lane1 + 3) & -4, tile.width)
            work.key0, work.key1, work.lane0, work.lane1 = key0, key1, lane0, lane1
            return True
    return False


@native
def _add_mask(job: Job, work: Work, tile: Tile) -> None:
    key0, lane0, lane1, scores = work.key0, work.lane0, work.lane1, work.scores
    count = work.key1 - key0
    if job.pads_keys:
        for n in range(key0, work.key1):
            for lane in range(lane0, lane1, build.LANES):
                at = scores + (n * build.TILE + lane)
                store(at, load(at) + work.key_bias[n])
        return
    kind, stride = job.mask_kind, column_stride(job.mask)
    rows, biases = work.bias_rows, work.bias
    for lane in range(lane0, lane1, build.LANES):
        for n in range(min(build.LANES, tile.count - lane) if build.NARROW else build.LANES):
            start = tile.mask_rows[lane + n] + work.index[key0] * stride
            if kind == build.KIND:  # the usual bias, with a tighter loop
                read_row(rows + n * BLOCK, start, stride, count)
                continue
            for key in range(0, count, build.LANES):
                store(
                    rows + (n * BLOCK + key),
                    fetch_kind(kind, start + key * stride, stride, count - key),
                )
        transpose(biases, build.LANES, rows, BLOCK, build.LANES, count)
        for n in range(count):
            at, bias = scores + ((key0 + n) * build.TILE + lane), load(biases + n * build.LANES)
            store(at, where(bias == -math.inf, bias, load(at) + bias))


@native
def hide(job: Job, work: Work, tile: Tile) -> None:
    """Add the mask to the patch's scores, and make hidden ones -inf, padding keys included."""
    key0, key1, index = work.key0, work.key1, work.index
    if work.is_masked:
        _add_mask(job, work, tile)
    for lane in range(work.lane0, work.lane1, build.LANES):
        column = work.scores + lane
        if work.is_filtered:
            build.hook.keep(job, work, tile, lane)
        if work.is_cut:
            first, end = load(tile.first_key + lane), load(tile.end_key + lane)
            if any_lane((first > index[key0]) | (end <= index[key1 - 1])):
                for n in range(key0, key1):
                    at, is_seen = column + n * build.TILE, (first <= index[n]) & (end > index[n])
                    store(at, where(is_seen, load(at), -math.inf))
        for n in range(key1, (key1 + 3) & -4):
            store(column + n * build.TILE, -math.inf)

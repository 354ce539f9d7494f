"""The names that hook programs use and `simd` and `elementary` lack. See `kernels.hooks`."""

import math

from framework.kernels.cpu.attention.records import HookOperand, Work
from framework.kernels.cpu.host.records import Ints, Reals, Vec
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import I64, Builder, Value, inline, native, primitive
from framework.kernels.cpu.simd.memory import doubles_at, gather, ints_at, load, store
from framework.kernels.cpu.simd.structs import viewer
from framework.kernels.cpu.simd.vectors import (
    alike,
    all_lanes,
    any_lane,
    doubles,
    first_lane,
    int64s,
    is_vector,
    lane_maximum,
    lane_numbers,
    lane_sum,
    maximum,
    minimum,
    minus,
    plus,
    real,
    reverse,
    splat,
    spread,
    times,
    where,
)
from framework.kernels.summaries import MOST_SEARCHED, RUN

operand_at = viewer(HookOperand)
_LIMIT = 2.0**62
Box = tuple[tuple[int, ...], tuple[int, ...]]  # the first and the last index of each of four axes


@primitive
def lane_heads(builder: Builder, first_head: Value, heads: Value) -> Value:
    """A wide tile has one head when there is a hook, and a scalar makes tensor reads cheap."""
    return heads if build.NARROW else first_head


@inline
def infinity() -> Vec:
    return real(math.inf)


@inline
def trunc(x: Vec) -> Vec:
    return int64s(minimum(maximum(where(x == x, x, 0), -_LIMIT), _LIMIT))


@primitive
def _quotient(builder: Builder, x: Value, y: Value) -> Value:
    return builder.sdiv(*alike(builder, x, y))


@inline
def floordiv(x: Vec, y: Vec) -> Vec:
    # Dividing by 0 traps, and so does dividing the least integer by -1.
    is_special = (y == 0) | (y == -1)
    divisor = where(is_special, 1, y)
    quotient = _quotient(x, divisor)
    rest = x - quotient * divisor
    return where(is_special, x * y, where((rest != 0) & ((rest ^ y) < 0), quotient - 1, quotient))


@inline
def mod(x: Vec, y: Vec) -> Vec:
    return where(y == 0, 0, minus(x, times(floordiv(x, y), y)))


@inline
def _clamp(index: Vec, size: int) -> Vec:
    return minimum(maximum(index, 0), size - 1)


@inline
def flat(tensor: HookOperand, i0: Vec, i1: Vec, i2: Vec, i3: Vec) -> Vec:
    outer = _clamp(i0, tensor.size0) * tensor.size1 + _clamp(i1, tensor.size1)
    return (outer * tensor.size2 + _clamp(i2, tensor.size2)) * tensor.size3 + _clamp(
        i3, tensor.size3
    )


@primitive
def _steps_by(builder: Builder, index: Value, step: Value) -> Value:
    """Whether the lanes' indices rise by `step`. A scalar's rise by 0."""
    if not is_vector(index):
        return builder.icmp_signed("==", step, I64(0))
    rise = builder.mul(lane_numbers.source(builder), spread(builder, step))
    expected = builder.add(spread(builder, first_lane.source(builder, index)), rise)
    return all_lanes.source(builder, builder.icmp_signed("==", index, expected))


@inline
def read(data: Reals | Ints, index: Vec) -> Vec:
    """`data[index]`. Gathers are slow, and most indices are equal or consecutive."""
    first = first_lane(index)
    if _steps_by(index, 0):
        return splat(data[first])
    if _steps_by(index, 1):
        return load(data + first)
    if _steps_by(index, -1):
        return reverse(load(data + (first - (build.LANES - 1))))
    return gather(data, int64s(index))


@inline
def scatter(work: Work, tensor: HookOperand, index: Vec, amount: Vec) -> None:
    """Add into this task's copy of the tensor's gradient, if that is wanted."""
    if tensor.grads == 0:
        return
    size = tensor.size0 * tensor.size1 * tensor.size2 * tensor.size3
    sums, first = doubles_at(tensor.grads) + work.task * size, first_lane(index)
    if _steps_by(index, 0):
        sums[first] += lane_sum(amount)
    elif _steps_by(index, 1):
        store(sums + first, load(sums + first) + doubles(amount))
    elif _steps_by(index, -1):
        at = sums + (first - (build.LANES - 1))
        store(at, load(at) + doubles(reverse(amount)))
    else:
        store(work.addresses, index)
        store(work.amounts, amount)
        for lane in range(build.LANES):
            sums[work.addresses[lane]] += work.amounts[lane]


@native
def _extreme(tensor: HookOperand, box: Box, flip: int) -> int:
    """The largest element of a box; with `flip` at -1, which inverts the order, the least."""
    low, high = box
    first, last = _clamp(low[3], tensor.size3), _clamp(high[3], tensor.size3)
    cells, size, level = ints_at(tensor.data), tensor.size3, ints_at(tensor.summary)
    rows = tensor.size0 * tensor.size1 * tensor.size2
    while tensor.summary and last - first >= MOST_SEARCHED:
        first, last, size = first // RUN, last // RUN, ceil_div(size, RUN)
        cells, level = level + (flip + 1) * rows * size, level + 2 * rows * size
    count, largest = last - first + 1, splat(-(2**63))
    for i0 in range(_clamp(low[0], tensor.size0), _clamp(high[0], tensor.size0) + 1):
        for i1 in range(_clamp(low[1], tensor.size1), _clamp(high[1], tensor.size1) + 1):
            for i2 in range(_clamp(low[2], tensor.size2), _clamp(high[2], tensor.size2) + 1):
                row = cells + (((i0 * tensor.size1 + i1) * tensor.size2 + i2) * size + first)
                for at in range(0, count - build.LANES + 1, build.LANES):
                    largest = maximum(load(row + at) ^ flip, largest)
                for at in range(count & -build.LANES, count):
                    largest = maximum(row[at] ^ flip, largest)
    return lane_maximum(largest) ^ flip


@inline
def lowest(tensor: HookOperand, box: Box) -> int:
    return _extreme(tensor, box, -1)


@inline
def highest(tensor: HookOperand, box: Box) -> int:
    return _extreme(tensor, box, 0)


@inline
def among(tensor: HookOperand, row: Vec, value: Vec) -> Vec:
    found = splat(0) != 0
    for n in range(tensor.size3):
        found |= read(ints_at(tensor.data), row + n) == value
    return found


@native
def _holds(cells: Ints, count: int, least: int, largest: int) -> bool:
    """Whether some cell is from `least` to `largest`."""
    for at in range(0, count - build.LANES + 1, build.LANES):
        if any_lane((load(cells + at) >= least) & (load(cells + at) <= largest)):
            return True
    found = False
    for at in range(count & -build.LANES, count):
        found |= (cells[at] >= least) & (cells[at] <= largest)
    return found


@native
def some_among(tensor: HookOperand, box: Box) -> bool:
    """The last axis of `box` has the values that are looked for."""
    low, high = box
    count = (_clamp(high[2], tensor.size2) - _clamp(low[2], tensor.size2) + 1) * tensor.size3
    for i0 in range(_clamp(low[0], tensor.size0), _clamp(high[0], tensor.size0) + 1):
        for i1 in range(_clamp(low[1], tensor.size1), _clamp(high[1], tensor.size1) + 1):
            rows = ints_at(tensor.data) + flat(tensor, i0, i1, low[2], 0)
            if _holds(rows, max(count, 0), low[3], high[3]):
                return True
    return False


@native
def all_among(tensor: HookOperand, box: Box) -> bool:
    low, high = box
    spare = minus(high[3], low[3])
    if spare < 0 or spare >= tensor.size3:
        return False
    for i0 in range(_clamp(low[0], tensor.size0), _clamp(high[0], tensor.size0) + 1):
        for i1 in range(_clamp(low[1], tensor.size1), _clamp(high[1], tensor.size1) + 1):
            for i2 in range(_clamp(low[2], tensor.size2), _clamp(high[2], tensor.size2) + 1):
                row = ints_at(tensor.data) + flat(tensor, i0, i1, i2, 0)
                for n in range(spare + 1):
                    if not _holds(row, tensor.size3, plus(low[3], n), plus(low[3], n)):
                        return False
    return True


@inline
def corners(box: tuple[Vec, ...]) -> Box:
    """`box` is (lo0, hi0, lo1, hi1, ...). Its lanes, if it has any, are all alike."""
    low = first_lane(box[0]), first_lane(box[2]), first_lane(box[4]), first_lane(box[6])
    high = first_lane(box[1]), first_lane(box[3]), first_lane(box[5]), first_lane(box[7])
    return low, high

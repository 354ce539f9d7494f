"""The narrow kernel's register tiles. Both read the rows of a user's tensor in place.

In `dot_tile`, a vector holds `width` words of each of several query rows, and meets copies of the
same words of a key. So the more rows there are, the fewer lanes have to be summed at the end.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from framework.kernels.cpu.attention.records import KEY_RUN
from framework.kernels.cpu.matmul.register_tiles import Terms, for_each_size, offset, summed
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import I64, Builder, Value, inline, primitive, real_type
from framework.kernels.cpu.simd.memory import load_stored, load_vector, store_vector, widen
from framework.kernels.cpu.simd.pairs import exact_across, exact_neighbours, interleaved
from framework.kernels.cpu.simd.vectors import real, shuffle, sums_of_runs

_REGISTERS = build.INSTRUCTIONS.registers
MOST_HEIGHT = 8 if _REGISTERS >= 32 else 6  # of `sum_tile`


@inline
def most_dot_rows() -> int:
    return min(_REGISTERS // 8, build.LANES) if build.CONVERTS_KEYS else build.LANES


@inline
def dot_shape(rows: int) -> tuple[int, int]:
    """The height and the width of the least `dot_tile` for these rows.

    Converting a few words would cost as much as a whole vector, so such keys are read whole.
    """
    width = build.LANES
    while rows * width > 3 * build.LANES and not build.CONVERTS_KEYS:
        width >>= 1
    in_vector = build.LANES // width
    return (rows + in_vector - 1) & -in_vector, width


def _starts(builder: Builder, rows: list[Value], first: Value, count: int) -> list[Value]:
    cells = (builder.gep(rows[0], [builder.add(first, I64(n))]) for n in range(count))
    return [builder.add(builder.load(cell), rows[1]) for cell in cells]


def _widened(builder: Builder, address: Value, kind: int, count: Value | None) -> list[Value]:
    """The reals for one vector of words. Only 8-bit elements are widened for pairs."""
    found = []
    for first in range(0, build.LANES * build.DEPTH, build.LANES):
        left = None if count is None else builder.sub(count, I64(first))
        raw = load_stored(builder, builder.add(address, I64(first)), kind, build.LANES, left)
        found.append(widen(builder, raw, kind))
    return found


def _key_words(builder: Builder, address: Value, width: int, count: Value | None) -> Value:
    if build.CONVERTS_KEYS:
        reals = _widened(builder, address, build.KEY_KIND, count)
        return exact_neighbours(builder, *reals) if build.PAIRED else reals[0]
    raw = load_stored(builder, address, build.KEY_KIND, width * build.DEPTH, count)
    words = builder.bitcast(raw, ir.VectorType(real_type(), width))
    return shuffle(builder, words, words, [lane % width for lane in range(build.LANES)])


def _dots(
    builder: Builder, queries: Value, keys: Sequence[Value], size: Value, vectors: int, width: int
) -> list[Value]:
    """Vectors whose lanes are the products, `[key][row]`."""
    per_step = I64(width * build.DEPTH)
    if not build.MASKS_LOADS:  # such rows were copied, and padded with zeros
        size = builder.add(size, I64(width * build.DEPTH - 1))
    steps, rest = builder.udiv(size, per_step), builder.urem(size, per_step)

    def terms(step: Value, count: Value | None = None) -> Terms:
        start = offset(builder, queries, (step, vectors * build.LANES))
        down = [
            load_vector(builder, offset(builder, start, (I64(n), build.LANES)))
            for n in range(vectors)
        ]
        shift = builder.mul(step, I64(width * build.DEPTH * build.KEY_BYTES))
        for key in keys:
            words = _key_words(builder, builder.add(key, shift), width, count)
            yield from ((query, words) for query in down)

    loops: list[tuple[Value, Callable[[Value], Terms]]] = [(steps, terms)]
    if build.MASKS_LOADS and width * build.DEPTH > 1:
        has_tail = builder.zext(cgutils.is_not_null(builder, rest), I64)
        loops.append((has_tail, lambda _: terms(steps, rest)))
    return sums_of_runs(builder, summed(builder, len(keys) * vectors, *loops), width)


@primitive
def dot_tile(
    builder: Builder,
    rows: Value,
    scores: Value,
    queries: Value,
    keys: list[Value],
    size: Value,
    factor: Value,
) -> None:
    """`scores[key][row] = query . key * factor`, for KEY_RUN keys and the rows of a `dot_shape`.

    `queries` is `[step][row][width]`, and `keys` (row addresses, bytes to add to each). Each key's
    lanes are overwritten up to a power of two.
    """
    lanes, factor = build.LANES, real.source(builder, factor)
    widths = dict(map(dot_shape.source, range(1, most_dot_rows.source() + 1)))

    def tile(height: int) -> None:
        vectors, stored = height * widths[height] // lanes, 1 << (height - 1).bit_length()
        together = KEY_RUN if vectors * (KEY_RUN + 1) + 2 <= _REGISTERS else KEY_RUN // 2
        with cgutils.for_range_slice(builder, I64(0), I64(KEY_RUN), I64(together)) as (first, _):
            starts = _starts(builder, keys, first, together)
            sums = _dots(builder, queries, starts, size, vectors, widths[height])
            sums = [builder.fmul(x, factor) for x in sums + sums[-1:]]
            for key in range(together):
                number, lane = divmod(key * height, lanes)
                products = shuffle(
                    builder, sums[number], sums[number + 1], range(lane, lane + stored)
                )
                target = offset(builder, scores, (builder.add(first, I64(key)), build.TILE))
                store_vector(builder, target, products)

    for_each_size(builder, rows, [*widths], tile)


@inline
def sum_vectors(height: int) -> int:
    """The vectors across a whole `sum_tile`."""
    return 4 if 4 * (height + build.DEPTH) + 2 <= _REGISTERS else 2


def _value_words(
    builder: Builder, starts: Sequence[Value], vectors: int, count: Value | None
) -> list[Value]:
    """Words with a factor from each of `build.DEPTH` rows."""
    found, kind, elements = [], build.VALUE_KIND, build.LANES * build.DEPTH
    for n in range(vectors // build.DEPTH):
        shift = I64(n * elements * build.VALUE_BYTES)
        rows = [builder.add(start, shift) for start in starts]
        if not build.PAIRED:
            found += _widened(builder, rows[0], kind, count)
        elif kind == build.KIND:
            raw = [load_stored(builder, row, kind, elements, count) for row in rows]
            found += interleaved(builder, *raw)
        else:
            even, odd = (_widened(builder, row, kind, count) for row in rows)
            found += [exact_across(builder, x, y) for x, y in zip(even, odd, strict=True)]
    return found


@primitive
def sum_tile(
    builder: Builder,
    rows: Value,
    sums: list[Value],
    weights: Value,
    values: list[Value],
    steps: Value,
    columns: Value,
) -> Value:
    """`sums[row] += weights[step][row] * values[step]`. Gives how many of `columns` that covered.

    `sums` is (start, row stride), and `values` (row addresses, bytes to add to each).
    """
    covered = cgutils.alloca_once(builder, I64)

    def tile(height: int, vectors: int, count: Value | None) -> None:
        def terms(step: Value) -> Terms:
            starts = _starts(builder, values, builder.mul(step, I64(build.DEPTH)), build.DEPTH)
            across = _value_words(builder, starts, vectors, count)
            for row in range(height):
                at = offset(builder, weights, (step, build.TILE), (I64(row), 1))
                weight = FAMILY.factor_at(builder, at)
                yield from ((weight, words) for words in across)

        targets = [
            offset(builder, sums[0], (sums[1], row), (I64(vector), build.LANES))
            for row in range(height)
            for vector in range(vectors)
        ]
        # Going on from the earlier sums makes the bits the same for any number of steps.
        earlier = [load_vector(builder, target) for target in targets]
        totals = summed(builder, len(targets), (steps, terms), onto=earlier)
        for target, total in zip(targets, totals, strict=True):
            store_vector(builder, target, total)
        builder.store(I64(vectors * build.LANES), covered)

    def tiles(height: int) -> None:
        vectors = sum_vectors.source(height)
        is_whole = builder.icmp_signed(">=", columns, I64(vectors * build.LANES))
        with builder.if_else(is_whole) as (whole, rest):
            with whole:
                tile(height, vectors, None)
            with rest:
                tile(height, build.DEPTH, columns if build.MASKS_LOADS else None)

    for_each_size(builder, rows, range(1, MOST_HEIGHT + 1), tiles)
    return builder.load(covered)

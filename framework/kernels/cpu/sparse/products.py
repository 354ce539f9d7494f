"""One row's products with the listed rows of a user's tensor, which are read in place."""

from framework.kernels.cpu.host.records import Ints, Reals
from framework.kernels.cpu.matmul.register_tiles import Terms, for_each_size, offset, summed
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import I64, Builder, Value, native, primitive
from framework.kernels.cpu.simd.memory import load_vector, read_in_place, store_vector
from framework.kernels.cpu.simd.vectors import spread, sums_of

_DOT_ROWS = 8  # as many addresses as stay in registers
_SUM_VECTORS = 4


def _vector(builder: Builder, row: Value, number: Value, count: Value | None = None) -> Value:
    shift = builder.mul(number, I64(build.LANES * build.STORED_BYTES))
    return read_in_place(builder, builder.add(row, shift), count)


@primitive
def row_dots(builder: Builder, row: Value, keys: Value, size: Value) -> Value:
    """One row's products with a vector's worth of padded rows' addresses, a lane for each."""
    steps = builder.udiv(builder.add(size, I64(build.LANES - 1)), I64(build.LANES))

    def some(numbers: range) -> list[Value]:
        starts = [builder.load(builder.gep(keys, [I64(n)])) for n in numbers]

        def terms(step: Value) -> Terms:
            x = load_vector(builder, offset(builder, row, (step, build.LANES)))
            return [(_vector(builder, start, step), x) for start in starts]

        return summed(builder, len(starts), (steps, terms))

    together = min(_DOT_ROWS, build.LANES)
    firsts = range(0, build.LANES, together)
    return sums_of(builder, [x for n in firsts for x in some(range(n, n + together))])


@primitive
def _add_vectors(
    builder: Builder, sums: Value, weights: Value, rows: Value, count: Value, span: list[Value]
) -> None:
    """`span` is the first vector of the rows to take, how many, and the elements in the last."""
    first, vectors, in_last = span

    def tile(width: int) -> None:
        numbers = [builder.add(first, I64(n)) for n in range(width)]

        def terms(step: Value) -> Terms:
            row, weight = (builder.load(builder.gep(x, [step])) for x in (rows, weights))
            for number in numbers:
                elements = in_last if number is numbers[-1] else None
                yield spread(builder, weight), _vector(builder, row, number, elements)

        for number, total in zip(numbers, summed(builder, width, (count, terms)), strict=True):
            target = offset(builder, sums, (number, build.LANES))
            store_vector(builder, target, builder.fadd(total, load_vector(builder, target)))

    for_each_size(builder, vectors, range(1, _SUM_VECTORS + 1), tile)


@native
def add_weighted_rows(sums: Reals, weights: Reals, rows: Ints, count: int, size: int) -> None:
    total = ceil_div(size, build.LANES)
    for first in range(0, total, _SUM_VECTORS):
        vectors = min(_SUM_VECTORS, total - first)
        in_last = size - (first + vectors - 1) * build.LANES
        _add_vectors(sums, weights, rows, count, (first, vectors, in_last))

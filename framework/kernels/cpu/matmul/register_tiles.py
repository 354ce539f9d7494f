"""The register-tiled products. One micro-kernel serves every product of the wide kernels."""

from collections.abc import Callable, Iterable, Sequence

from numba.core import cgutils

from framework.kernels.cpu.host.records import Ints, Reals
from framework.kernels.cpu.simd import build, lookahead
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.int16 import shrunk
from framework.kernels.cpu.simd.language import (
    I32,
    I64,
    Builder,
    Value,
    native,
    primitive,
    real_type,
)
from framework.kernels.cpu.simd.memory import load_vector, store_vector
from framework.kernels.cpu.simd.pairs import dot_pairs
from framework.kernels.cpu.simd.vectors import convert, fma, real, spread, vector_of

Terms = Iterable[tuple[Value, Value]]
ROWS = 4
_TALL = 6  # taller tiles load less; two of them make three of ROWS
_WIDE_VECTORS = build.INSTRUCTIONS.wide_vectors


def summed(
    builder: Builder,
    count: int,
    *loops: tuple[Value, Callable[[Value], Terms]],
    is_int16: bool = False,
    onto: Sequence[Value] = (),
) -> list[Value]:
    """`count` sums of products, kept in registers.

    Each loop is its number of steps, and what lists a step's product for each sum.
    """
    zero = vector_of(I32 if is_int16 else real_type())(None)
    multiply_add = FAMILY.dot_int16 if is_int16 else dot_pairs if build.PAIRED else fma.source
    sums = [cgutils.alloca_once_value(builder, start) for start in onto or [zero] * count]
    for steps, terms in loops:
        with cgutils.for_range(builder, steps) as loop:
            for (a, b), total in zip(terms(loop.index), sums, strict=True):
                builder.store(multiply_add(builder, a, b, builder.load(total)), total)
    return [builder.load(total) for total in sums]


def for_each_size(
    builder: Builder, size: Value, sizes: Sequence[int], emit: Callable[[int], None]
) -> None:
    """Specialise on a small run-time number. The last of `sizes` takes anything else."""
    done, blocks = builder.append_basic_block(), [builder.append_basic_block() for _ in sizes]
    switch = builder.switch(size, blocks[-1])
    for constant, block in zip(sizes, blocks, strict=True):
        if block is not blocks[-1]:
            switch.add_case(I64(constant), block)
        builder.position_at_end(block)
        emit(constant)
        builder.branch(done)
    builder.position_at_end(done)


def offset(builder: Builder, pointer: Value, *terms: tuple[Value, Value | int]) -> Value:
    for stride, count in terms:
        pointer = builder.gep(
            pointer, [builder.mul(stride, I64(count) if isinstance(count, int) else count)]
        )
    return pointer


def _scaled(
    builder: Builder, sums: list[Value], width: int, scales: list[Value], corner: list[Value]
) -> Terms:
    """A register tile's int32 sums, each as two real factors. `matmul` describes the scales."""
    down, *across = (
        builder.gep(start, [first]) for start, first in zip(scales, corner, strict=False)
    )
    columns = [
        load_vector(builder, builder.gep(start, [I64(vector * build.LANES)]))
        for start in across
        for vector in range(width)
    ]
    for number, total in enumerate(sums):
        row, vector = divmod(number, width)
        if vector == 0:
            scale = spread(builder, builder.load(builder.gep(down, [I64(row)])))
        x = convert(builder, total, real_type())
        yield (builder.fmul(x, scale), columns[vector]) if across else (shrunk(builder, x), scale)


@primitive
def _register_tile(
    builder: Builder,
    rows: Value,
    vectors: Value,
    c: list[Value],
    a: list[Value],
    b: list[Value],
    depth: Value,
    factor: Value | list[Value],
    corner: list[Value],
    add: Value,
    ahead: Value,
) -> None:
    lanes, is_int16 = I64(build.LANES), isinstance(factor, list)
    fetch_ahead = lookahead.fetcher(builder, ahead, depth)

    def tile(height: int, width: int) -> None:
        def terms(step: Value) -> Terms:
            fetch_ahead(step)
            starts = (offset(builder, b[0], (b[1], step), (lanes, n)) for n in range(width))
            across = [load_vector(builder, start) for start in starts]
            for row in range(height):
                x = FAMILY.factor_at(builder, offset(builder, a[0], (a[1], row), (a[2], step)))
                yield from ((x, y) for y in across)

        sums = summed(builder, height * width, (depth, terms), is_int16=is_int16)
        targets = [
            offset(builder, c[0], (c[1], row), (lanes, vector))
            for row in range(height)
            for vector in range(width)
        ]
        with builder.if_else(add) as branches:
            for adds, branch in zip((True, False), branches, strict=True):
                with branch:
                    put(sums, width, targets, adds)

    def put(sums: list[Value], width: int, targets: list[Value], adds: bool) -> None:
        if isinstance(factor, list):
            terms = _scaled(builder, sums, width, factor, corner)
        else:
            scale = real.source(builder, factor if build.PAIRED and not adds else I64(1))
            terms = ((total, scale) for total in sums)
        for (x, scale), target in zip(terms, targets, strict=True):
            earlier = load_vector(builder, target) if adds else None
            total = fma.source(builder, x, scale, earlier) if adds else builder.fmul(x, scale)
            store_vector(builder, target, total)

    def tiles_of_height(height: int) -> None:
        widths = range(1, _WIDE_VECTORS + 1)
        for_each_size(builder, vectors, widths, lambda width: tile(height, width))

    for_each_size(builder, rows, (_TALL, ROWS), tiles_of_height)


@native
def matmul(
    c: tuple[Reals, int],
    a: tuple[Reals, int, int],
    b: tuple[Reals, int],
    rows: int,
    columns: int,
    depth: int,
    factor: float | tuple[Reals, ...],
    add: bool,
    ahead: Ints,
) -> None:
    """`C = A B`, or if `add`, `C += A B`. Columns round up to a vector.

    A product of pairs is stored times `factor`, as scaling an operand would round it again. For
    int16 operands `factor` lists scales: the rows' and the columns'. With only the rows', the sums
    are also divided by `2**SHRINK_BITS`.

    `c` is (start, row stride), `a` (start, row stride, depth stride) and `b` (start, depth stride).
    Rows round up to ROWS. Meanwhile the lines on the `lookahead` stack `ahead` are fetched.
    """
    column, most = 0, _WIDE_VECTORS
    while column < columns:
        left = ceil_div(columns - column, build.LANES)
        vectors = most - 1 if left == most + 1 and most > 2 else min(left, most)
        panel = b[0] + column, b[1]
        row, tall_rows = 0, (rows + ROWS - 1) // (2 * _TALL) * (2 * _TALL)
        while row < rows:
            height = _TALL if row < tall_rows else ROWS
            target, source = (c[0] + (row * c[1] + column), c[1]), (a[0] + row * a[1], a[1], a[2])
            corner = row, column
            _register_tile(
                height, vectors, target, source, panel, depth, factor, corner, add, ahead
            )
            row += height
        column += vectors * build.LANES

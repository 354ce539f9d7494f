"""The register-tiled products. One micro-kernel serves every product of the wide kernels."""

from collections.abc import Callable, Iterable, Sequence

from numba.core import cgutils

from framework.base.addresses import CACHE_LINE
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
from framework.kernels.cpu.simd.memory import load_vector, prefetch, read_in_place, store_vector
from framework.kernels.cpu.simd.pairs import dot_pairs
from framework.kernels.cpu.simd.vectors import convert, fma, real, spread, sums_of, vector_of

Terms = Iterable[tuple[Value, Value]]
ROWS = 4
_TALL = 6  # taller tiles load less; two of them make three of ROWS
_WIDE_VECTORS, _NARROW_VECTORS = build.INSTRUCTIONS.wide_vectors, build.INSTRUCTIONS.narrow_vectors
DOT_KEYS = build.INSTRUCTIONS.dot_keys
_ROW_DOT_KEYS = 8  # as many addresses as stay in registers


def summed(
    builder: Builder,
    count: int,
    *loops: tuple[Value, Callable[[Value], Terms]],
    is_int16: bool = False,
) -> list[Value]:
    """`count` sums of products, kept in registers.

    Each loop is its number of steps, and what lists a step's product for each sum.
    """
    zero = vector_of(I32 if is_int16 else real_type())(None)
    multiply_add = FAMILY.dot_int16 if is_int16 else dot_pairs if build.PAIRED else fma.source
    sums = [cgutils.alloca_once_value(builder, zero) for _ in range(count)]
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
    fetch_ahead = (lambda step: None) if build.NARROW else lookahead.fetcher(builder, ahead, depth)

    def b_vector(step: Value, vector: int, is_last: bool) -> Value:
        if not build.NARROW:
            return load_vector(builder, offset(builder, b[0], (b[1], step), (lanes, vector)))
        row = builder.add(builder.load(builder.gep(b[0], [step])), b[1])
        address = builder.add(row, I64(vector * build.LANES * build.STORED_BYTES))
        if ahead.type == I64 and vector * build.LANES * build.STORED_BYTES % CACHE_LINE == 0:
            prefetch.source(builder, builder.add(address, ahead))
        left = builder.sub(b[2], I64(vector * build.LANES))
        return read_in_place(builder, address, left if is_last else None)

    def tile(height: int, width: int) -> None:
        def terms(step: Value) -> Terms:
            fetch_ahead(step)
            across = [b_vector(step, vector, vector == width - 1) for vector in range(width)]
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
        widths = range(1, (_NARROW_VECTORS if build.NARROW else _WIDE_VECTORS) + 1)
        for_each_size(builder, vectors, widths, lambda width: tile(height, width))

    for_each_size(
        builder,
        rows,
        range(1, ROWS + 1) if build.NARROW else (_TALL, ROWS),
        tiles_of_height,
    )


@native
def matmul(
    c: tuple[Reals, int],
    a: tuple[Reals, int, int],
    b: tuple[Reals | Ints, int],
    rows: int,
    columns: int,
    depth: int,
    factor: float | tuple[Reals, ...],
    add: bool,
    ahead: Ints | int | None,
) -> None:
    """`C = A B`, or if `add`, `C += A B`. Columns round up to a vector.

    A product of pairs is stored times `factor`, as scaling an operand would round it again. For
    int16 operands `factor` lists scales: the rows' and the columns'. With only the rows', the sums
    are also divided by `2**SHRINK_BITS`.

    `c` is (start, row stride) and `a` (start, row stride, depth stride). In wide kernels `b` is
    (start, depth stride), and rows round up to ROWS. In narrow ones it is (row addresses, 0) of a
    user's tensor, whose elements are converted as they are loaded.

    Meanwhile memory is fetched `ahead`: in wide kernels the `lookahead` stack, and in narrow ones
    whatever lies this many bytes past each element of `b`, or nothing if None.
    """
    column, most = 0, _NARROW_VECTORS if build.NARROW else _WIDE_VECTORS
    while column < columns:
        left = ceil_div(columns - column, build.LANES)
        vectors = most - 1 if left == most + 1 and most > 2 else min(left, most)
        panel = (
            b[0] + (0 if build.NARROW else column),
            column * build.STORED_BYTES if build.NARROW else b[1],
            columns - column,
        )
        row, tall_rows = 0, 0 if build.NARROW else (rows + ROWS - 1) // (2 * _TALL) * (2 * _TALL)
        while row < rows:
            height = _TALL if row < tall_rows else min(ROWS, rows - row)
            target, source = (c[0] + (row * c[1] + column), c[1]), (a[0] + row * a[1], a[1], a[2])
            corner = row, column
            _register_tile(
                height, vectors, target, source, panel, depth, factor, corner, add, ahead
            )
            row += height
        column += vectors * build.LANES


def _dot_tile(
    builder: Builder,
    queries: Sequence[Value],
    keys: Sequence[Value],
    size: Value,
    ahead: Value | None,
) -> list[Value]:
    """For each key address and then each row, a vector whose lanes add up to their product."""
    lanes = I64(build.LANES)
    steps, rest = builder.udiv(size, lanes), builder.urem(size, lanes)

    def terms(step: Value, count: Value | None = None) -> Terms:
        shift = builder.mul(step, I64(build.LANES * build.STORED_BYTES))
        addresses = [builder.add(key, shift) for key in keys]
        for address in () if ahead is None else addresses:
            prefetch.source(builder, builder.add(address, ahead))
        across = [read_in_place(builder, address, count) for address in addresses]
        down = [load_vector(builder, offset(builder, row, (lanes, step))) for row in queries]
        return [(key, query) for key in across for query in down]

    tail = builder.zext(cgutils.is_not_null(builder, rest), I64), lambda _: terms(steps, rest)
    return summed(builder, len(keys) * len(queries), (steps, terms), tail)


def _listed(builder: Builder, addresses: Value, numbers: Iterable[int]) -> list[Value]:
    return [builder.load(builder.gep(addresses, [I64(n)])) for n in numbers]


@primitive
def dots(
    builder: Builder,
    rows: Value,
    scores: Value,
    queries: list[Value],
    keys: list[Value],
    size: Value,
    ahead: Value,
) -> None:
    """`scores[key][row] = query . key`, for up to ROWS rows.

    `keys` is (row addresses, how many), which rounds up to DOT_KEYS. Features lie along the lanes,
    so each product ends in a sum across them. `ahead` is as in `matmul`.
    """

    def tile(height: int, first: Value) -> None:
        starts = _listed(builder, builder.gep(keys[0], [first]), range(DOT_KEYS))
        down = [offset(builder, queries[0], (queries[1], row)) for row in range(height)]
        sums = _dot_tile(builder, down, starts, size, ahead)
        corner = offset(builder, scores, (first, build.TILE))
        for start in range(0, len(sums), build.LANES):
            batch = sums[start : start + build.LANES]
            padded = batch + batch[-1:] * ((1 << (len(batch) - 1).bit_length()) - len(batch))
            totals = sums_of(builder, padded)
            for lane in range(len(batch)):
                key, row = divmod(start + lane, height)
                target = builder.gep(corner, [I64(key * build.TILE + row)])
                builder.store(builder.extract_element(totals, I32(lane)), target)

    def tiles(height: int) -> None:
        with cgutils.for_range_slice(builder, I64(0), keys[1], I64(DOT_KEYS)) as (first, _):
            tile(height, first)

    for_each_size(builder, rows, range(1, ROWS + 1), tiles)


@primitive
def row_dots(builder: Builder, row: Value, keys: Value, size: Value) -> Value:
    """One row's products with a vector's worth of padded rows' addresses, a lane for each."""
    sums, padded = [], builder.and_(builder.add(size, I64(build.LANES - 1)), I64(-build.LANES))
    for first in range(0, build.LANES, _ROW_DOT_KEYS):
        starts = _listed(builder, keys, range(first, min(first + _ROW_DOT_KEYS, build.LANES)))
        sums += _dot_tile(builder, [row], starts, padded, None)
    return sums_of(builder, sums)

"""`out = a @ b` for a few rows. The weights, `b`, are read in place, once.

Memory sets the pace. So a task cuts its weights into a few streams that lie far apart, walks each
from start to end, and prefetches along it at an even rate.
"""

from collections.abc import Sequence

from numba.core import cgutils

from framework.base.addresses import CACHE_LINE
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.matmul.packing import clear, pack_features, pack_rows, put_row
from framework.kernels.cpu.matmul.register_tiles import Terms, summed
from framework.kernels.cpu.matmul.thin_records import DOT_STREAMS, STRIP_WORDS, ThinJob, ThinWork
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.families import FAMILY
from framework.kernels.cpu.simd.language import (
    I32,
    I64,
    Builder,
    Value,
    inline,
    native,
    primitive,
    real_type,
)
from framework.kernels.cpu.simd.memory import (
    atomic_add,
    fetch,
    load,
    load_vector,
    locate,
    prefetch_near,
    read_in_place,
    reals_at,
    store,
    store_vector,
)
from framework.kernels.cpu.simd.pairs import dot_pairs, interleaved, pair_across
from framework.kernels.cpu.simd.rows import list_evenly, row_of
from framework.kernels.cpu.simd.structs import viewer
from framework.kernels.cpu.simd.vectors import fma, sums_of

_VECTORS = build.INSTRUCTIONS.wide_vectors  # across a tile of `strips`
_MOST_HEIGHT = 6 * _VECTORS // DOT_STREAMS  # of a tile of `dots`, whose sums fill the registers
_as_work = viewer(ThinWork)


def _moved(builder: Builder, start: Value, stride: Value, count: Value | int) -> Value:
    """A pointer or an address, `count` strides on."""
    shift = builder.mul(stride, I64(count) if isinstance(count, int) else count)
    return builder.add(start, shift) if start.type == I64 else builder.gep(start, [shift])


def _words_at(builder: Builder, address: Value) -> Value:
    """A vector of words from a dense run of weights."""
    if build.PAIRED:
        return load_vector(builder, builder.inttoptr(address, real_type().as_pointer()))
    return read_in_place(builder, address)


@primitive
def _dot_tile(
    builder: Builder,
    rows: Value,
    sums: list[Value],
    a: list[Value],
    streams: Value,
    steps: Value,
    tail: list[Value],
    fetching: list[Value],
) -> None:
    """`sums[row][stream] += a[row] . weights[stream]`, over whole vectors and then a staged tail.

    `sums` is (start, row stride, stream stride), `a` (start, row stride), and `tail` (start, 0 or
    1). `fetching` is how far past each stream's start prefetching begins, and its bytes per step.
    """
    lanes, step_bytes = I64(build.LANES), I64(build.LANES * build.DEPTH * build.STORED_BYTES)
    starts = [builder.load(builder.gep(streams, [I64(n)])) for n in range(DOT_STREAMS)]

    def tile(height: int) -> None:
        def factors(step: Value) -> list[Value]:
            top = _moved(builder, a[0], lanes, step)
            return [load_vector(builder, _moved(builder, top, a[1], row)) for row in range(height)]

        def terms(step: Value) -> Terms:
            down, ahead = factors(step), _moved(builder, fetching[0], fetching[1], step)
            for start in starts:
                prefetch_near.source(builder, builder.add(start, ahead))
                weights = _words_at(builder, _moved(builder, start, step_bytes, step))
                yield from ((x, weights) for x in down)

        def last_terms(_: Value) -> Terms:
            down = factors(steps)
            for stream in range(DOT_STREAMS):
                weights = load_vector(builder, _moved(builder, tail[0], lanes, stream))
                yield from ((x, weights) for x in down)

        found = summed(builder, DOT_STREAMS * height, (steps, terms), (tail[1], last_terms))
        for first in range(0, len(found), build.LANES):
            some = found[first : first + build.LANES]
            totals = sums_of(builder, some)
            for lane in range(len(some)):
                stream, row = divmod(first + lane, height)
                target = _moved(builder, _moved(builder, sums[0], sums[1], row), sums[2], stream)
                total = builder.extract_element(totals, I32(lane))
                builder.store(builder.fadd(builder.load(target), total), target)

    for height in range(1, _MOST_HEIGHT + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            tile(height)


@inline
def _open(job: ThinJob, scratch: int, a_rows: int) -> ThinWork:
    work = _as_work(scratch)
    work.matrix_bytes = a_rows * job.a_row * build.REAL_BYTES
    return work


@native
def _put_band(job: ThinJob, sums: Reals, first: int, columns: int) -> None:
    for row in range(job.a.shape[0]):
        target = row_of(job.out, row) + first * build.STORED_BYTES
        put_row(target, sums + row * job.sum_row, columns, 1.0)


@inline
def _add_dots(job: ThinJob, work: ThinWork, first: int, columns: int, top: int, terms: int) -> None:
    """Some terms of a band's sums. A stream is a run of neighbouring columns."""
    a, b, rows, step = job.a, job.b, job.a.shape[0], build.LANES * build.DEPTH
    list_evenly(work.addresses, a.data + top * a.strides[1], rows, a.strides[0])
    pack_features(work.a, job.a_row, (work.addresses, rows, terms, a.strides[1]), 1.0)
    steps, rest = divmod(terms, step)
    run, passes = ceil_div(columns, DOT_STREAMS), ceil_div(rows, _MOST_HEIGHT)
    # Later passes find the weights in the cache, and all share the fetching of the next ones.
    height, pace = ceil_div(rows, passes), ceil_div(step * build.STORED_BYTES, passes)
    for n in range(run):
        for stream in range(DOT_STREAMS):
            start = row_of(b, top) + (first + min(stream * run + n, columns - 1)) * b.strides[1]
            work.streams[stream] = start
            work.addresses[stream] = start + (terms - rest) * build.STORED_BYTES
        if rest:
            tails = work.addresses, DOT_STREAMS, rest, build.STORED_BYTES
            pack_features(work.staged, build.LANES, tails, 1.0)
        row, ahead = 0, job.ahead
        while row < rows:
            _dot_tile(
                min(height, rows - row),
                (work.sums + (row * job.sum_row + n), job.sum_row, run),
                (work.a + row * job.a_row, job.a_row),
                work.streams,
                steps,
                (work.staged, min(rest, 1)),
                (ahead, pace),
            )
            row, ahead = row + height, ahead + steps * pace


@native
def dots(job: ThinJob, index: int, scratch: int) -> None:
    """A band of columns, each of which is dense."""
    rows, depth, first = job.a.shape[0], job.a.shape[1], index * job.band
    work, columns = _open(job, scratch, rows), min(job.band, job.b.shape[1] - first)
    clear(work.sums, rows * job.sum_row)
    for top in range(0, depth, job.terms):
        _add_dots(job, work, first, columns, top, min(job.terms, depth - top))
    _put_band(job, work.sums, first, columns)


def _add_products(
    builder: Builder, sums: list[Value], a: list[Value], rows: Value, weights: Sequence[Value]
) -> None:
    """`sums[row] += a[row] @ weights`, whose STRIP_WORDS x `_VECTORS` vectors stay in registers."""
    multiply_add = dot_pairs if build.PAIRED else fma.source
    with cgutils.for_range(builder, rows) as loop:
        start = _moved(builder, sums[0], sums[1], loop.index)
        places = [builder.gep(start, [I64(n * build.LANES)]) for n in range(_VECTORS)]
        totals = [load_vector(builder, place) for place in places]
        factors = _moved(builder, a[0], a[1], builder.mul(loop.index, I64(STRIP_WORDS)))
        for word in range(STRIP_WORDS):
            x = FAMILY.factor_at(builder, _moved(builder, factors, a[1], word))
            pairs = zip(weights[word * _VECTORS :], totals, strict=False)
            totals = [multiply_add(builder, x, y, total) for y, total in pairs]
        for place, total in zip(places, totals, strict=True):
            store_vector(builder, place, total)


def _words_across(builder: Builder, starts: Sequence[Value]) -> list[Value]:
    """`_VECTORS` of words, with a factor from each of one or two rows of weights."""
    vector_bytes = I64(build.LANES * build.DEPTH * build.STORED_BYTES)
    found = []
    for n in range(_VECTORS // build.DEPTH):
        loaded = [_words_at(builder, _moved(builder, start, vector_bytes, n)) for start in starts]
        found += interleaved(builder, *loaded) if build.PAIRED else loaded
    return found


@primitive
def _strip_tile(
    builder: Builder, sums: list[Value], a: list[Value], rows: Value, b: list[Value], ahead: Value
) -> None:
    """`_add_products` of weights in place. `b` is (address, bytes from one stream to the next)."""
    starts = [_moved(builder, b[0], b[1], stream) for stream in range(STRIP_WORDS * build.DEPTH)]
    for start in starts:
        for line in range(0, _VECTORS * build.LANES * build.STORED_BYTES, CACHE_LINE):
            prefetch_near.source(builder, builder.add(start, builder.add(ahead, I64(line))))
    words = [starts[n : n + build.DEPTH] for n in range(0, len(starts), build.DEPTH)]
    _add_products(builder, sums, a, rows, [x for w in words for x in _words_across(builder, w)])


@primitive
def _staged_tile(
    builder: Builder, sums: list[Value], a: list[Value], rows: Value, staged: Value
) -> None:
    places = (builder.gep(staged, [I64(n * build.LANES)]) for n in range(STRIP_WORDS * _VECTORS))
    _add_products(builder, sums, a, rows, [load_vector(builder, place) for place in places])


@native
def _pack_by_stream(job: ThinJob, target: Reals, first: int, terms: int, run: int) -> None:
    """`a[:, first : first + terms]` as `[row][word][place in a stream]`, and zeros after it."""
    stride = job.a.strides[1]
    for line in range(job.a.shape[0] * STRIP_WORDS):
        row, word = divmod(line, STRIP_WORDS)
        for at in range(0, run, build.LANES):
            term = word * build.DEPTH * run + at
            start = row_of(job.a, row) + (first + term) * stride
            x = fetch(start, stride, terms - term)
            if build.PAIRED:
                x = pair_across(x, fetch(start + run * stride, stride, terms - term - run))
            store(target + (line * job.a_row + at), x)


@native
def _add_up(job: ThinJob, band: int) -> Reals:
    """Every part's sums, in the place of the first."""
    total = reals_at(locate(job.partials, band, 0, 0))
    for part in range(1, job.partials.shape[1]):
        sums = reals_at(locate(job.partials, band, part, 0))
        for at in range(0, job.partials.shape[2], build.LANES):
            store(total + at, load(total + at) + load(sums + at))
    return total


@native
def strips(job: ThinJob, index: int, scratch: int) -> None:
    """A band of columns over a part of the dense rows. A strip has one row from each stream."""
    b, rows, parts = job.b, job.a.shape[0], ceil_div(job.b.shape[0], job.terms)
    work, (band, part) = _open(job, scratch, rows * STRIP_WORDS), divmod(index, parts)
    first, top = band * job.band, part * job.terms
    columns, terms = min(job.band, b.shape[1] - first), min(job.terms, b.shape[0] - top)
    streams, group = STRIP_WORDS * build.DEPTH, _VECTORS * build.LANES
    run = ceil_div(terms, streams)
    # Not in `partials`: a core's prefetcher would keep taking lines from the next core's part.
    sums = work.sums
    clear(sums, rows * job.sum_row)
    _pack_by_stream(job, work.a, top, terms, run)

    between = run * b.strides[0]
    for n in range(run):
        a, start = (work.a + n, job.a_row), row_of(b, top + n) + first * build.STORED_BYTES
        is_full, at = n + (streams - 1) * run < terms, 0
        while is_full and at + group <= columns:
            weights = start + at * build.STORED_BYTES, between
            _strip_tile((sums + at, job.sum_row), a, rows, weights, job.ahead)
            at += group
        while at < columns:
            count, width = ceil_div(terms - n, run), min(group, columns - at)
            list_evenly(work.addresses, start + at * build.STORED_BYTES, streams, between)
            clear(work.staged, STRIP_WORDS * group)
            pack_rows(work.staged, group, (work.addresses, count, width, build.STORED_BYTES))
            _staged_tile((sums + at, job.sum_row), a, rows, work.staged)
            at += group

    if parts == 1:
        _put_band(job, sums, first, columns)
        return
    partial = reals_at(locate(job.partials, band, part, 0))
    for at in range(0, rows * job.sum_row, build.LANES):
        store(partial + at, load(sums + at))
    if atomic_add(job.arrivals + band, 1) == parts - 1:
        job.arrivals[band] = 0
        _put_band(job, _add_up(job, band), first, columns)

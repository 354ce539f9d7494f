"""The arguments of the attention kernels."""

from collections.abc import Sequence
from typing import Annotated

from framework.kernels.cuda.attention.shared.exact_sum import ExactSum
from framework.kernels.cuda.host.arguments import (
    Divisor,
    Dropout,
    Floats1,
    Indices1,
    Strided2,
    Strided3,
    Strided4,
)
from framework.kernels.cuda.host.structs import I64, Bool, Int, Pointer, Real, Struct, Unsigned


class Matrix(Struct):
    """A `[batch or page, row, head, feature]` tensor."""

    array: Strided4
    width: Int
    in_chunks: Bool  # rows consist of aligned 16-byte chunks


class Side(Struct):
    """Where the queries, or the keys, of each sequence lie."""

    lengths: Indices1 = None
    starts: Indices1 = None
    longest: Int
    stored: I64  # the rows that the tensor, or a row of the block table, has room for


class Layout(Struct):
    queries: Side
    keys: Side
    batch: Int
    key_heads: Int
    group: Divisor  # query heads per key head


class Window(Struct):
    offsets: Indices1
    offset: I64  # when there are no `offsets`
    aligns_ends: Bool  # the offset is the key length minus the query length
    left: I64
    right: I64


class MaskTensor(Struct):
    values: Strided4  # [batch, head, query, key]
    cells: Strided4  # see mask.cuh
    pads_keys: Bool


class Paging(Struct):
    table: Strided2
    page_size: Divisor
    pages: I64


class Problem(Struct):
    """What the forward and backward tile kernels all take."""

    layout: Layout
    query: Matrix | None
    key: Matrix | None
    value: Matrix | None
    key_scales: Strided3  # [batch or page, row, head] of float32
    value_scales: Strided3
    window: Window
    mask: MaskTensor | None
    paging: Paging | None
    dropout: Dropout | None
    dropout_gain: Real
    scale: Real
    hook: Annotated[Struct, "hook::Arguments"]


class Results(Struct):
    """What forward leaves for each query. `state` and `lse` have their axes in `out`'s order."""

    out: Matrix | None
    state: Strided4
    lse: Strided4
    sinks: Floats1


class Partials(Struct):
    """Unnormalised results over part of the keys: `[tile * splits + split, row, 1, feature]`."""

    out: Matrix | None
    state: Strided2


class Schedule(Struct):
    tiles: Unsigned  # per sequence and key head
    slabs: Unsigned  # that the output's columns are cut into
    splits: Unsigned  # that the keys are cut into
    section: Unsigned  # how many key heads' data fit in the L2 cache
    list: Annotated[Pointer, "const ListedTile*"] = None  # if only some of the tiles exist


class ForwardParams(Struct):
    problem: Problem
    schedule: Schedule
    results: Results
    partials: Partials | None = None


class MergeParams(Struct):
    layout: Layout
    results: Results
    partials: Partials
    schedule: Schedule
    tile_height: Int
    rows: Int  # the most that a tile has


class ListTilesParams(Struct):
    layout: Layout
    results: Results
    list: Annotated[Pointer, "ListedTile*"]
    room: Int
    tile_height: Int
    most_short_rows: Int  # for a key head, of a sequence that is left out
    past_the_end: Int  # the rank that fills the rest of the list


class KeyWeightsParams(Struct):
    problem: Problem
    schedule: Schedule
    results: Results  # `lse` is read, or else `state`
    sums: Strided4  # zero at first, and laid out like keys of size 1 with the query's heads
    fold: Divisor  # heads that a block takes: 1, 2, 4 or 8


class ExactDeltasParams(Struct):
    problem: Problem
    schedule: Schedule
    results: Results
    out_grad: Matrix | None
    lse_grad: Strided4
    corrected: Strided4  # `lse_grad` plus the error


class QueryRecordsParams(Struct):
    layout: Layout
    results: Results
    out_grad: Matrix | None
    lse_grad: Strided4
    dropout: Dropout | None
    records: Strided3
    sink_shares: Strided3
    blocks_per_sequence: Unsigned


class BackwardParams(Struct):
    problem: Problem
    schedule: Schedule
    out_grad: Matrix | None
    query_grad: Matrix | None
    key_grad: Matrix | None
    value_grad: Matrix | None
    records: Strided3
    # The mask's gradient if each element gets one amount. Otherwise only strides, which count
    # elements of the first sum.
    mask_grad: Strided4
    # The mask's, then one for each scatter of the hook.
    sums: Annotated[Sequence[ExactSum | None], "ExactSum[1 + hook::kScatters]"]

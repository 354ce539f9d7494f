"""The jobs and scratch memory of the kernels that work row by row."""

from typing import Annotated, NamedTuple

from framework.kernels.cpu.attention.records import TILE_BYTES, PerLane, RoundedRows
from framework.kernels.cpu.host.records import ABSENT, Array, Ints, Lookahead, Matrix, Reals

STRETCH = 64  # the stored entries that a sparse row takes at a time
MOST_LANES = 16  # a row padded to a multiple of this is whole vectors on any processor
PANEL_DEPTH = 512  # words: a packed panel of a product stays in the second-level cache
INT16_PANEL_DEPTH = 256  # reals: rounding's error grows with the square root of this
PRODUCT_STRIP = 12  # rows, which make whole register tiles
MOST_BAND = 86 * PRODUCT_STRIP
_LIST_BYTES = 8 * STRETCH


class SparseJob(NamedTuple):
    query: Array
    key: Array
    value: Array
    out: Array
    state: Array
    offsets: Array
    columns: Array
    key_mask: Array
    pair_mask: Array
    offset_bytes: int
    column_bytes: int
    key_mask_bytes: int
    pair_mask_bytes: int
    scale: float
    row: int  # the reals in a scratch row, which holds either head size
    band: int  # the query rows, or for key gradients the keys, of one task
    copies_head: int = 0  # whether a task first copies its keys and values to aligned vectors
    early_entries: int = 0  # whose scores are all found before their values are read
    out_grad: Array = ABSENT
    query_grad: Array = ABSENT
    key_grad: Array = ABSENT
    value_grad: Array = ABSENT
    factors: Array = (
        ABSENT  # [B, H, entries, 2], zeroed: each entry's weight and its score's gradient
    )


class SparseWork:
    """At `rest` lie STRETCH staged rows, a head's copy, or a band's key and value gradients."""

    matrix_bytes: int
    early_scores: Reals  # by entry; they follow the head's copy
    entries: Annotated[Ints, _LIST_BYTES]
    columns: Annotated[Ints, _LIST_BYTES]
    addresses: Annotated[Ints, _LIST_BYTES]
    scores: Annotated[Reals, _LIST_BYTES]
    products: Annotated[Reals, _LIST_BYTES]
    query: Matrix
    out_grad: Matrix
    sums: Matrix
    carried: Matrix  # what was moved out of `sums`
    rest: Matrix


class StepJob(NamedTuple):
    x: Array
    out: Array  # in backward, its gradient
    residual: Array
    bias: Array
    scale: Array
    shift: Array
    bias_kind: int
    scale_kind: int
    shift_kind: int
    activation: int
    seed_offset: Array
    flip: int
    threshold: int
    gain: float
    epsilon: float  # negative for no norm
    centres: int
    residual_gain: float
    gated: Array
    gated_bias: Array
    band: int  # the rows of one task
    x_grad: Array = ABSENT
    residual_grad: Array = ABSENT
    column_sums: Array = (
        ABSENT  # [tasks, 3, padded columns], zeroed: for the bias, the scale and the shift
    )


class BandSumJob(NamedTuple):
    column_sums: Array
    bias: Array  # gradients, each optional
    scale: Array
    shift: Array
    bias_kind: int
    scale_kind: int
    shift_kind: int


class StepWork:
    matrix_bytes: int
    bias: Matrix
    gated_bias: Matrix
    scale: Matrix
    shift: Matrix
    values: Matrix
    slopes: Matrix


class ProductJob(NamedTuple):
    a: Array
    b: Array
    out: Array
    words: Array  # `a` as products read it: itself, or a copy
    band: int  # the rows of one task
    panels: int  # and its columns, in tiles
    threads: int
    # For int16 products.
    rounded: Array = ABSENT  # `a` as [panel][row][word]
    steps: Array = ABSENT  # [panel][row]
    error: float = 0.0  # the most, relative to a row's results in one tile of columns


class ProductWork:
    matrix_bytes: int
    addresses: Annotated[Ints, 2 * _LIST_BYTES]
    ahead: Lookahead
    spare: Annotated[Reals, STRETCH * TILE_BYTES]
    panel: Annotated[Reals, PANEL_DEPTH * TILE_BYTES]
    rounded: RoundedRows
    column_steps: PerLane
    variances: Annotated[Reals, 4 * (MOST_BAND + MOST_LANES)]  # of the errors in a band's rows
    doubts: int  # how many of those are too large
    sums: Matrix  # of a band, and then where long ones are carried


class MergeJob(NamedTuple):
    out_a: Array
    lse_a: Array
    out_b: Array
    lse_b: Array
    lse_a_kind: int
    lse_b_kind: int
    out: Array  # in backward these two are gradients, and `lse` is optional
    lse: Array
    out_a_grad: Array = ABSENT
    lse_a_grad: Array = ABSENT
    out_b_grad: Array = ABSENT
    lse_b_grad: Array = ABSENT


class MergeWork:
    """Each matrix has a vector of positions for each head."""

    matrix_bytes: int
    share_a: Matrix
    share_b: Matrix
    gaps: Matrix


class CacheStore(NamedTuple):
    """A `lowering.cache.Store`, and what follows from the cache's dtype."""

    cache: Array
    rows: Array
    scale: Array
    fills_scale: int
    kind: int
    run: int  # the elements that lie together in the cache: a whole row, or 1
    least: float
    greatest: float
    full_scale: float


class CacheJob(NamedTuple):
    keys: CacheStore
    values: CacheStore
    block_table: Array  # contiguous int64, as are the other indices
    kv_lens: Array
    new_lens: Array
    bounds: Array
    band: int  # the tokens of one task

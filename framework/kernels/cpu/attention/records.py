"""What the attention kernels are told, and how they lay out their scratch memory.

Queries lie along the SIMD lanes, in tiles. Keys come in blocks. A tile's scores for one block are
`[key][lane]`, so softmax needs no step across lanes, and K and V are never transposed.
"""

from typing import Annotated, NamedTuple

from framework.kernels.cpu.host.records import (
    ABSENT,
    Array,
    Doubles,
    Int32s,
    Ints,
    Lookahead,
    Matrix,
    Reals,
    size_of,
)

TILE_BYTES = 256  # a tile has this many bytes of lanes: 64 in float32, 32 in float64
BLOCK = 64  # keys
MOST_RUNS = 2048  # of neighbouring bytes that wait to be prefetched
KEY_RUN = 8  # keys that the narrow kernel multiplies together
# The blocks in a leaf of `merging`: in the narrow kernel, in the wide one if a sequence has
# under FEW_TILES tiles, so that its keys may have to be shared out, and otherwise.
LEAF_BLOCKS, FEW_TILES = (4, 8, 32), 64
OPEN = 2**40  # a window side that hides nothing
KEY_SUM_TERMS = 512  # the tiles that add to a key's gradients between two carries
HOOK_SLOTS = 8  # the most reals, integers and tensors that a hook has

PerLane = Annotated[Reals, TILE_BYTES]
Indices = Annotated[Ints, 8 * BLOCK]
Places = Annotated[Ints, 16 * BLOCK]
Words = Annotated[Int32s, TILE_BYTES]
Scores = Annotated[Reals, (BLOCK + 1) * TILE_BYTES]


class Tiling(NamedTuple):
    """How a call is cut into tiles, chunks and tasks. A unit is one sequence and one key head."""

    sequences: int
    key_length: int
    key_heads: int
    group: int
    size: int
    value_size: int
    row: int  # reals from one row of a matrix to the next
    sums_row: int  # backward: likewise for the sums of a key and its value
    matrix_bytes: int
    work_bytes: int
    tile_bytes: int
    fold: int  # query heads that share a tile, position by position
    tiles: int  # in a chunk: they share each packed block, or in narrow forward take turns
    unit_tiles: int = 1  # in the longest unit
    unit_chunks: int = 1
    tile_heads: int = 1  # the most key heads of a sequence in a task; above 1 only if narrow
    head_tiles: int = 1  # that share those heads out, and take turns
    chunks: int = 1  # in all, if the sequences are not ragged
    streams: int = 0  # whether the narrow kernel prefetches
    narrow_length: int = 0  # forward: sequences with more queries are the wide kernel's
    splits: int = 1  # forward: the most tasks that share a chunk's keys
    span: int = 1  # and the fewest blocks that each takes, a power of two
    grain: int = 1  # chunks in a task, which lets small ones look ahead; backward: units
    slices: int = 1  # backward: sets of units
    parts: int = 1  # backward: tasks that share a unit


class HookOperand(NamedTuple):
    """A contiguous tensor, with leading axes of size 1 added to make its rank 4."""

    data: int
    size0: int
    size1: int
    size2: int
    size3: int
    grads: int  # float64, one copy for each task; 0 if not wanted
    summary: int  # see `kernels.summaries`; 0 unless the call is long


class Gradients(NamedTuple):
    out: Array
    lse: Array
    query: Array
    key: Array
    value: Array
    delta: Array  # [B, H, Sq], written if given
    mask: Array  # reals, or float64 where each element sums many terms
    key_sums: Array  # with parts above 1, these two hold what is summed across phases
    query_sums: Array
    mask_is_double: int
    mask_copy_bytes: int  # from one task's copy to the next; 0 if tasks touch separate elements
    noise: Doubles  # [task, 4] of `int16_noise`; 0 between runs


class Job(NamedTuple):
    tiling: Tiling
    query: Array
    key: Array
    value: Array
    out: Array
    state: Array
    scale: float
    right: int
    left: int = OPEN
    offset: int = 0
    offset_from_end: int = 0
    offsets: Array = ABSENT
    query_starts: Array = ABSENT
    query_lengths: Array = ABSENT
    key_starts: Array = ABSENT
    key_lengths: Array = ABSENT
    block_table: Array = ABSENT
    key_scale: Array = ABSENT
    value_scale: Array = ABSENT
    lse: Array = ABSENT
    sinks: Array = ABSENT
    sinks_kind: int = 0
    mask: Array = ABSENT
    mask_kind: int = 0
    pads_keys: int = 0
    levels: Array = ABSENT  # [batch, key heads, tiles, blocks in view] of the mask's; 0 until found
    peaks: Array = ABSENT  # [batch, key heads, blocks] of the largest key element, likewise
    seed_offset: Array = ABSENT
    threshold: int = 0
    gain: float = 1.0
    score_error: float = 0.0  # the most that int16 products may leave in a score
    hook: int = 0  # HOOK_SLOTS doubles, as many integers, then a HookOperand for each tensor
    order: Array = ABSENT  # the sequences, longest first
    task_ends: Array = ABSENT
    partials: Array = ABSENT  # [a tile's place, split, its part] of softmax states
    arrivals: Ints = ABSENT  # [place, part]: the splits that have ended; 0 between runs
    grads: Gradients = ABSENT
    phase: int = 0


class Rounded:
    """Up to 64 rows of reals, with the steps and the places of their int16 forms."""

    reals: Reals  # [row][feature]
    row: int
    count: int
    size: int
    is_finite: int
    # For sums over features.
    by_features: Reals  # a block's [row][word], or a tile's [word][lane]
    steps: PerLane
    inverse_steps: PerLane
    final_steps: PerLane  # times any scale that the products get later
    # For sums over rows, where each weight is multiplied by its row's gain.
    by_rows: Reals  # [word][feature]
    gains: PerLane
    inverse_coarse_steps: PerLane
    # Only a tile has these.
    least_step: float
    most_step: float
    turned: Reals  # the reals as [feature][lane], once they have been needed
    is_turned: int
    # A vector for each lane, on its way to being folded into that lane.
    peaks: Annotated[Reals, 4 * TILE_BYTES]
    sums: Annotated[Reals, 4 * TILE_BYTES]


RoundedRows = Annotated[Rounded, Rounded, size_of(Rounded)]


class Tile:
    """Query rows along the lanes. Lanes from `count` to `width` repeat the last row."""

    matrix_bytes: int
    number: int  # within its unit
    count: int
    width: int
    is_blank: int  # forward: its state has met no key, so `sums` holds nothing yet
    additions: int  # backward: to `sums`, counted for `long_sums`
    first_row: int
    last_row: int
    first_head: int
    last_head: int
    # Some lane sees keys begin..end-1, and every lane sees solid_begin..solid_end-1.
    begin: int
    end: int
    solid_begin: int
    solid_end: int
    reach: float  # bounds a score by its key's largest element; negative until it is needed
    # Forward. Its place and part are a chunk and a slot, or if narrow a sequence and a key head.
    place: int
    part: int
    key_heads: int
    has_queries: int
    takes_faint: int
    faint_top: float  # bounds the scores of the blocks that it has put off
    is_done: int
    # Its share of the blocks, and the leaves that it has closed. See `merging`.
    split: int
    splits: int
    first_block: int
    block: int
    end_block: int
    origin: int
    leaf_blocks: int
    leaf: int
    next_leaf_block: int
    held: int
    held_leaves: Indices
    row: Indices
    head: Indices
    mask_rows: Indices
    first_key: Words
    end_key: Words
    random_low: Words
    random_high: Words
    maximum: PerLane
    total: PerLane  # backward keeps its reciprocal here
    delta: PerLane
    rounded_queries: RoundedRows
    rounded_out_grads: RoundedRows
    queries: Matrix  # [feature][lane]; in the narrow kernel see `arrange_rows`
    sums: Matrix  # [lane][feature]: of the output, or of the query's gradient
    out_grads: Matrix
    query_rows: Matrix
    out_grad_rows: Matrix
    carried: Matrix  # what was moved out of `sums`
    query_words: Matrix
    out_grad_words: Matrix
    held_states: Matrix  # the last field: it runs on to the next tile


class Work:
    """A thread's place in the job. Its tiles follow it in memory."""

    matrix_bytes: int
    tiles_at: int
    task: int
    # The unit.
    sequence: int
    key_head: int
    tile_heads: int
    query_start: int
    query_length: int
    key_start: int
    key_length: int
    offset: int
    is_one_chunk: int
    # The block. Its list leaves out keys that a padding mask hides, and repeats the last one to a
    # multiple of KEY_RUN. `count` is negative until the list is made.
    block: int
    end_block: int  # after the last one of this task
    count: int
    is_even: int  # its rows are evenly spaced
    is_packed: int
    padding_level: float
    keys_at: Reals  # the block as products take it: packed, or where it lies
    keys_row: int
    values_at: Reals
    values_row: int
    index: Indices
    places: Places
    key_rows: Indices
    value_rows: Indices
    key_bias: Annotated[Reals, 8 * BLOCK]
    # What hides keys of this block from the current tile.
    is_cut: int
    is_masked: int
    is_filtered: int
    # The patch: entries key0..key1-1 of the list, for lanes lane0..lane1-1.
    key0: int
    key1: int
    lane0: int
    lane1: int
    next_key: int
    addresses: Indices
    # The narrow kernel's next keys, and the rows that it is prefetching. See `streaming`.
    later_places: Places
    later_rows: Indices
    later_count: int
    later_heads: int
    last_values: int
    runs_queued: int
    runs_taken: int
    run_at: int
    run_end: int
    backlog: int  # bytes
    runs: Annotated[Ints, 16 * MOST_RUNS]
    ahead: Lookahead
    scores: Scores
    bias_rows: Scores
    bias: Scores
    raw_scores: Scores
    score_grads: Scores
    pairs: Scores
    factors: PerLane  # that a tile's sums are multiplied by
    other_factors: PerLane  # and the other side's, in a merge
    logs: PerLane  # log-sum-exps on their way out
    amounts: PerLane  # that a hook's gradient scatters
    noise: PerLane  # four vectors, for `int16_noise`
    rounded_keys: RoundedRows
    rounded_values: RoundedRows
    spare: Matrix
    keys: Matrix
    values: Matrix
    keys_by_rows: Matrix  # in forward's int16 products, the values
    key_words: Matrix
    value_words: Matrix

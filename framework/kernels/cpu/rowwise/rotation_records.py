"""The job and scratch memory of the kernel that biases, turns and stores heads."""

from typing import NamedTuple

from framework.kernels.cpu.host.records import ABSENT, Array, Doubles, Ints, Matrix


class RoundingJob(NamedTuple):
    low: float
    high: float
    ties_away: int
    kind: int  # the target's


class PartJob(NamedTuple):
    source: Array
    target: Array
    scale: Array
    bias: Array
    gain: Array
    scale_kind: int
    bias_kind: int
    gain_kind: int
    factor: float
    reads_integers: int
    is_finished: int  # whether there is a gain, a factor or a rounding
    rounding: RoundingJob  # null unless the target has 8 bits
    turns: int
    is_cache: int


class AnglesJob(NamedTuple):
    width: int
    distance: int
    cos: Array
    sin: Array
    table_kind: int
    ids: Array  # contiguous int64, as are the other indices
    from_zero: int
    # These have an entry for each channel, and zeros up to a whole vector.
    signs: Ints
    cos_columns: Ints
    sin_columns: Ints
    frequencies: Doubles
    sine_sign: float  # -1 for the transpose


class RotationJob(NamedTuple):
    angles: AnglesJob
    pasts: Array
    past: int  # for every sequence, if there is no such array
    lengths: Array
    starts: Array
    block_table: Array
    first_slot: int
    band: int  # the tokens of one task
    row_bytes: int  # of the widest head in scratch memory
    first: PartJob
    second: PartJob = ABSENT
    third: PartJob = ABSENT


class RotationWork:
    """Each matrix is one head's row, but for `heads`, which has those of a part and a spare one."""

    matrix_bytes: int
    cos: Matrix
    sin: Matrix  # times `signs`
    signs: Matrix
    staged: Matrix
    heads: Matrix

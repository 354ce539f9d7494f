"""What forward does with one tile, in the wide kernel and the narrow one.

Faint blocks are put off. If they turn out to matter, the tile starts again and takes every block
in order, so that skipping them never changes a bit.
"""

import math

from framework.kernels.cpu.attention import merging, softmax
from framework.kernels.cpu.attention.addressing import list_keys
from framework.kernels.cpu.attention.records import Job, Tile, Work
from framework.kernels.cpu.attention.scores import finish_scores
from framework.kernels.cpu.attention.storage import scale_weights
from framework.kernels.cpu.attention.visibility import (
    FAINT,
    highest_score,
    next_patch,
    underflows,
)
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.dropout import kept
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import load, store
from framework.kernels.cpu.simd.structs import given
from framework.kernels.cpu.simd.vectors import where


@inline
def begin(job: Job, work: Work, tile: Tile, unit_tiles: int, split: int) -> None:
    merging.open_share(job, work, tile, unit_tiles, split)
    tile.has_queries, tile.takes_faint, tile.faint_top = 0, 0, -math.inf
    merging.start(job, tile)


@inline
def puts_off(job: Job, work: Work, tile: Tile, level: float) -> bool:
    if level > FAINT or tile.takes_faint:
        return False
    tile.faint_top = max(tile.faint_top, highest_score(job, work, tile, level))
    return True


@native
def _drop(job: Job, work: Work, tile: Tile) -> None:
    index, threshold = work.index, job.threshold
    for lane in range(work.lane0, work.lane1, build.LANES):
        low, high = load(tile.random_low + lane), load(tile.random_high + lane)
        for n in range(work.key0, work.key1):
            at = work.scores + (lane + n * build.TILE)
            store(at, where(kept(low, high, index[n], threshold), load(at), 0))


@inline
def take_block(job: Job, work: Work, tile: Tile) -> None:
    if work.count < 0:
        list_keys(job, work)
    while next_patch(job, work, tile):
        merging.enter_block(job, work, tile)
        if not tile.has_queries:
            build.products.load_queries(job, work, tile)
        build.products.multiply_keys(job, work, tile)
        finish_scores(job, work, tile)
        softmax.update(job, work, tile)
        if given(job.seed_offset):
            _drop(job, work, tile)
        scale_weights(job, work, tile)
        build.products.add_values(job, work, tile)
        tile.has_queries, tile.is_blank = 1, 0


@native
def conclude(job: Job, work: Work, tile: Tile) -> None:
    """After the tile's last block it is done, unless it has to start again."""
    state = merging.whole_share(job, work, tile)
    if tile.faint_top == -math.inf or underflows(tile, state[0], tile.faint_top):
        merging.hand_in(job, work, tile, state)
        tile.is_done = 1
    else:
        tile.takes_faint, tile.faint_top = 1, -math.inf
        merging.start(job, tile)

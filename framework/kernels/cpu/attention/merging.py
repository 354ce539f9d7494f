"""Adds up a row's keys in an order that depends on its own sequence alone.

A sequence's blocks fall into leaves. Each leaf has a softmax state of its own, and states merge in
pairs, as in a binary tree. A task takes a whole subtree, so the bits are the same however many
tasks there are, and the error grows only with the logarithm of the length.
"""

from framework.kernels.cpu.attention import softmax
from framework.kernels.cpu.attention.records import (
    BLOCK,
    FEW_TILES,
    LEAF_BLOCKS,
    Job,
    Tile,
    Work,
)
from framework.kernels.cpu.attention.visibility import interval
from framework.kernels.cpu.host.records import Reals
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.counts import ceil_div
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import atomic_add, locate, reals_at

_LAST_LEAF = 2**62


@native
def open_share(job: Job, work: Work, tile: Tile, unit_tiles: int, split: int) -> None:
    """Give the tile the blocks of its sequence that this split takes. It may be left out."""
    has_few = unit_tiles * job.tiling.key_heads < FEW_TILES
    leaf = LEAF_BLOCKS[0] if build.NARROW else LEAF_BLOCKS[1] if has_few else LEAF_BLOCKS[2]
    first = interval(job, work, 0)[0] // BLOCK
    blocks = ceil_div(interval(job, work, work.query_length - 1)[1], BLOCK) - first
    span = max(job.tiling.span, leaf)
    tile.origin, tile.leaf_blocks = first, leaf
    tile.split, tile.splits = split, max(ceil_div(blocks, span), 1)
    tile.first_block = max(first + split * span, tile.begin // BLOCK)
    tile.end_block = min(first + (split + 1) * span, ceil_div(tile.end, BLOCK))
    tile.is_done = split >= tile.splits


@inline
def start(job: Job, tile: Tile) -> None:
    tile.leaf, tile.next_leaf_block, tile.held = 0, 0, 0
    softmax.start(job, tile, tile.split == 0)


@inline
def _held(job: Job, tile: Tile, place: int) -> softmax.State:
    return softmax.saved_at(tile.held_states + place * softmax.state_reals(job))


@native
def _close_leaf(job: Job, work: Work, tile: Tile, next_leaf: int) -> None:
    """Hold the tile's state, and merge the subtrees that end before `next_leaf`."""
    leaves, top, leaf = tile.held_leaves, tile.held, tile.leaf
    state = softmax.state_of(tile)
    while top and leaves[top - 1] ^ leaf < leaf ^ next_leaf:
        top -= 1
        softmax.merge(job, work, tile, _held(job, tile, top), state)
        state, leaf = _held(job, tile, top), leaves[top]
    if top == tile.held:
        softmax.copy(job, tile, _held(job, tile, top), state)
    leaves[top], tile.held = leaf, top + 1
    softmax.start(job, tile, False)


@inline
def enter_block(job: Job, work: Work, tile: Tile) -> None:
    if work.block >= tile.next_leaf_block:
        leaf = (work.block - tile.origin) // tile.leaf_blocks
        if leaf != tile.leaf and not tile.is_blank:
            _close_leaf(job, work, tile, leaf)
        tile.leaf, tile.next_leaf_block = leaf, tile.origin + (leaf + 1) * tile.leaf_blocks


@inline
def whole_share(job: Job, work: Work, tile: Tile) -> softmax.State:
    """The state of all the leaves that the tile has met."""
    softmax.fill_blank(job, tile)
    if tile.held == 0:
        return softmax.state_of(tile)
    _close_leaf(job, work, tile, _LAST_LEAF)
    return _held(job, tile, 0)


@inline
def _partial(job: Job, tile: Tile, split: int) -> softmax.State:
    start: Reals = reals_at(locate(job.partials, tile.place, split, tile.part))
    return softmax.saved_at(start)


@native
def hand_in(job: Job, work: Work, tile: Tile, state: softmax.State) -> None:
    """The split that ends last merges them all, and writes the tile's outputs."""
    if tile.splits > 1:
        softmax.copy(job, tile, _partial(job, tile, tile.split), state)
        arrivals = job.arrivals + (tile.place * job.partials.shape[2] + tile.part)
        if atomic_add(arrivals, 1) < tile.splits - 1:
            return
        arrivals[0], gap = 0, 1
        while gap < tile.splits:
            for split in range(0, tile.splits - gap, 2 * gap):
                softmax.merge(
                    job, work, tile, _partial(job, tile, split), _partial(job, tile, split + gap)
                )
            gap *= 2
        state = _partial(job, tile, 0)
    softmax.finish(job, work, tile, state)

"""Sums whose error does not grow with the number of their terms.

Every so many additions, a running sum is carried into a second one, and keeps only what that
addition rounded off. So it stays as small as its terms, and nothing is lost.
"""

from framework.kernels.cpu.attention.records import Job, Tile
from framework.kernels.cpu.host.records import Reals, Vec
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.language import inline, native
from framework.kernels.cpu.simd.memory import load, store
from framework.kernels.cpu.simd.vectors import where

TERMS = 32  # sums over a block of keys, or the like, between two carries


@inline
def exact_sum(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    """The rounded sum, and what it lacks (Knuth's two-sum). One that is not finite lacks 0."""
    total = x + y
    from_y = total - x
    error = (x - (total - from_y)) + (y - from_y)
    return total, where(error == error, error, 0)


@native
def carry(carried: Reals, running: Reals, size: int, is_first: bool) -> None:
    """Before the first carry, `carried` may hold anything."""
    for at in range(0, size, build.LANES):
        total, error = exact_sum(where(is_first, 0, load(carried + at)), load(running + at))
        store(carried + at, total)
        store(running + at, error)


@native
def add_to(target: Reals, source: Reals, size: int) -> None:
    for at in range(0, size, build.LANES):
        store(target + at, load(target + at) + load(source + at))


@inline
def is_due(tile: Tile) -> bool:
    """Count an addition to the tile's sums. Gives whether it is time to carry them."""
    tile.additions += 1
    return tile.additions % TERMS == 0


@inline
def carry_sums(job: Job, tile: Tile) -> None:
    carry(tile.carried, tile.sums, tile.count * job.tiling.row, tile.additions == TERMS)


@inline
def settle_sums(job: Job, tile: Tile) -> None:
    """After the last addition, make the tile's sums whole."""
    if tile.additions >= TERMS:
        add_to(tile.sums, tile.carried, tile.count * job.tiling.row)

"""The jobs and scratch memory of the products with few rows."""

from typing import Annotated, NamedTuple

from framework.kernels.cpu.host.records import ABSENT, Array, Ints, Matrix, Reals

DOT_STREAMS = 4  # places in the weights that a task of `dots` reads at once
STRIP_WORDS = 4  # likewise for `strips`, which reads two places for each word of pairs
MOST_GROUP = 64  # columns that `strips` takes at a time, on any processor
_LIST_BYTES, _STAGED_BYTES = 256, 256 * max(DOT_STREAMS, STRIP_WORDS)


class ThinJob(NamedTuple):
    a: Array
    b: Array
    out: Array
    band: int  # the columns of one task
    a_row: int  # the reals in a scratch row of `a`
    sum_row: int  # and in a row of sums
    ahead: int  # from the weights that are being read to those that are prefetched, in bytes
    terms: int  # of the summed axis, that `dots` takes at a time, or that a task of `strips` takes
    partials: Array = ABSENT  # [bands, parts, rows * sum_row], if there are several parts
    arrivals: Ints = ABSENT  # for each band, the parts that are done; the last resets it


class ThinWork:
    matrix_bytes: int
    streams: Annotated[Ints, _LIST_BYTES]
    addresses: Annotated[Ints, _LIST_BYTES]
    staged: Annotated[Reals, _STAGED_BYTES]  # weights at an edge, padded with zeros
    a: Matrix
    sums: Matrix

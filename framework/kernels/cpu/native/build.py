"""Compile-time constants of the kernel being built. Numba freezes `build.NAME` where it is read."""

from typing import Any

from framework.dtypes import ACCUMULATOR
from framework.kernels.cpu.attention_records import TILE_BYTES
from framework.kernels.cpu.compiler import Build, processor
from framework.kernels.cpu.records import KINDS

current = Build()
AVX512 = processor().vector_bytes == 64
KIND: int  # of the stored dtype
REAL_KIND: int
STORED_BYTES: int
REAL_BYTES: int
LANES: int  # reals in a vector
TILE: int  # reals in a tile's row of scores
# Whether products run on bfloat16 pairs. A real-sized word then holds DEPTH = 2 factors.
PAIRED: bool
DEPTH: int
NARROW: bool
# Modules of `@native` functions.
hook: Any
products: Any  # `wide` or `narrow`


def configure(build: Build) -> None:
    global current, KIND, REAL_KIND, STORED_BYTES, REAL_BYTES, LANES, TILE, PAIRED, DEPTH, NARROW
    current, real = build, ACCUMULATOR[build.dtype]
    KIND, REAL_KIND = KINDS[build.dtype], KINDS[real]
    STORED_BYTES, REAL_BYTES = build.dtype.itemsize, real.itemsize
    LANES = processor().vector_bytes // REAL_BYTES
    TILE = TILE_BYTES // REAL_BYTES
    NARROW = "narrow" in build.flags
    PAIRED = build.is_paired
    DEPTH = 2 if PAIRED else 1

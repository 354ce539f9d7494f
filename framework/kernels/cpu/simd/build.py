"""Compile-time constants of the kernel being built. Numba freezes `build.NAME` where it is read.

Reads are noted, so that one translation of a function serves all builds that agree on what it read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.base.dtypes import ACCUMULATOR
from framework.kernels.cpu.attention.records import TILE_BYTES
from framework.kernels.cpu.host.compiler import Build, processor
from framework.kernels.cpu.host.records import KINDS, cache_kind

INSTRUCTIONS = processor().instructions
# Numba freezes plain numbers, so these are what `@native` functions branch on.
MASKS_LOADS = INSTRUCTIONS.masks_loads
KIND: int  # of the stored dtype
REAL_KIND: int
STORED_BYTES: int
# Attention's keys and values may have scales, and dtypes other than the query's.
HAS_OWN_STORAGE: bool
KEY_KIND: int
VALUE_KIND: int
KEY_BYTES: int
VALUE_BYTES: int
CONVERTS_KEYS: bool  # as opposed to multiplying their words as they are stored
REAL_BYTES: int
LANES: int  # reals in a vector
TILE: int  # reals in a tile's row of scores
# Whether products run on bfloat16 pairs. A real-sized word then holds DEPTH = 2 factors.
PAIRED: bool
DEPTH: int
NARROW: bool
INT16: bool  # whether operands are rounded to int16 where they can be; the rest are reals
# Modules of `@native` functions.
hook: Any
products: Any  # `wide`, `int16` or `narrow`

_constants: dict[str, Any] = {}
_readers: list[dict[str, Any]] = []


def configure(build: Build, hook: Any, products: Any) -> None:
    real = ACCUMULATOR[build.dtype]
    key, value = build.storage or (build.dtype, build.dtype)
    _constants.update(
        HAS_OWN_STORAGE=build.storage is not None,
        KEY_KIND=cache_kind(key),
        VALUE_KIND=cache_kind(value),
        CONVERTS_KEYS=key != (build.dtype if build.is_paired else real),
        KEY_BYTES=key.itemsize,
        VALUE_BYTES=value.itemsize,
        KIND=KINDS[build.dtype],
        REAL_KIND=KINDS[real],
        STORED_BYTES=build.dtype.itemsize,
        REAL_BYTES=real.itemsize,
        LANES=INSTRUCTIONS.vector_bytes // real.itemsize,
        TILE=TILE_BYTES // real.itemsize,
        PAIRED=build.is_paired,
        DEPTH=2 if build.is_paired else 1,
        NARROW="narrow" in build.flags,
        INT16="int16" in build.flags,
        hook=hook,
        products=products,
    )


def __getattr__(name: str) -> Any:
    if name not in _constants:
        raise AttributeError(name)
    note({name: _constants[name]})
    return _constants[name]


def note(read: dict[str, Any]) -> None:
    for reader in _readers:
        reader |= read


def agrees_with(read: dict[str, Any]) -> bool:
    return read.items() <= _constants.items()


@contextmanager
def reading() -> Iterator[dict[str, Any]]:
    """Collects the constants that are read meanwhile."""
    _readers.append({})
    try:
        yield _readers[-1]
    finally:
        _readers.pop()

"""Rounding of counts inside kernels, where `base.numbers` cannot be called."""

from framework.kernels.cpu.simd.language import inline


@inline
def ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit

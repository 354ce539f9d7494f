"""Rounding of sizes."""

from typing import TypeVar

Count = TypeVar("Count")


def ceil_div(count: Count, unit: int) -> Count:
    """For an integer, or an array of them."""
    return -(-count // unit)  # type: ignore[operator]


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def coarse_ceiling(length: int) -> int:
    """At most a quarter more, and one of four values between two powers of two."""
    return length if length <= 8 else ((length - 1) | ((1 << length.bit_length() - 3) - 1)) + 1

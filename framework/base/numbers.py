"""Rounding of sizes."""

from typing import TypeVar

Count = TypeVar("Count")


def ceil_div(count: Count, unit: int) -> Count:
    """For an integer, or an array of them."""
    return -(-count // unit)  # type: ignore[operator]


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def coarse_ceiling(length: int) -> int:
    """A power of two, or past 2,048 the next quarter of the way to one.

    Short calls get the fewest values, as each value costs a program that may outweigh them.
    """
    if length <= 2048:
        return length and 1 << (length - 1).bit_length()
    return round_up(length, 1 << length.bit_length() - 3)

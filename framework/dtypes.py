"""For the kernels of users' own ops: `ACCUMULATOR[dtype]` is the dtype to sum in."""

from framework.base.dtypes import ACCUMULATOR

__all__ = ["ACCUMULATOR"]

"""The checks that every op gets from its spec entry, for built-in and outside ops alike."""

from framework.testing.checks import CHECKS, Case, cases, opcheck
from framework.testing.compare import TOLERANCE, assert_close, relative_error
from framework.testing.targets import CPU, GPU, Target, available_targets

__all__ = [
    "CHECKS",
    "CPU",
    "GPU",
    "TOLERANCE",
    "Case",
    "Target",
    "assert_close",
    "available_targets",
    "cases",
    "opcheck",
    "relative_error",
]

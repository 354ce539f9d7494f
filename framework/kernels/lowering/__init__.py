"""Each op as a problem record, which every backend understands."""

from framework.kernels.lowering.problem import Problem as Problem
from framework.kernels.lowering.problem import Rows as Rows

"""Where a generated function's call begins."""

from typing import Any

import numpy as np

from framework.base.registry import Op
from framework.runtime.adapter import ARRAYS, adapter_of


def call(op: Op, args: list[Any]) -> Any:
    lead = args[op.lead]
    return (ARRAYS if type(lead) is np.ndarray else adapter_of(lead)).call(op, args)

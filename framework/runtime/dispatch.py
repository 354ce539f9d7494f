"""Where a generated function's call begins."""

from typing import Any

from framework.base.registry import Op
from framework.runtime.adapter import BY_TYPE, adapter_of


def call(op: Op, args: list[Any]) -> Any:
    lead = args[op.lead]
    return (BY_TYPE.get(type(lead)) or adapter_of(lead)).call(op, args)


def call_with_lists(op: Op, args: list[Any]) -> Any:
    lead = args[op.lead]
    first = lead[0] if isinstance(lead, (list, tuple)) and len(lead) > 0 else lead
    return (BY_TYPE.get(type(first)) or adapter_of(first)).call_with_lists(op, args)

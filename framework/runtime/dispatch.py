"""Where a generated function's call begins."""

import sys
from typing import Any

from framework.base.registry import Op
from framework.runtime.adapter import BY_TYPE, Adapter, adapter_of


def _adapter_of_new_type(op: Op, lead: Any) -> Adapter:
    # Here, because `paddle.jit.to_static` rewrites each function that it meets, and fails on some.
    if isinstance(lead, getattr(sys.modules.get("paddle.pir"), "Value", ())):
        raise TypeError(
            f"{op.name}: {op.data_type} belongs to a Paddle static graph, so it has no data; call "
            "the op in dynamic mode, and give paddle.jit.to_static only the layers around it"
        )
    return adapter_of(lead)


def call(op: Op, args: list[Any]) -> Any:
    lead = args[op.lead]
    return (BY_TYPE.get(type(lead)) or _adapter_of_new_type(op, lead)).call(op, args)


def call_with_lists(op: Op, args: list[Any]) -> Any:
    lead = args[op.lead]
    first = lead[0] if isinstance(lead, (list, tuple)) and len(lead) > 0 else lead
    return (BY_TYPE.get(type(first)) or _adapter_of_new_type(op, first)).call_with_lists(op, args)

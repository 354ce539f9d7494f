"""Questions about a call that are answered without running it."""

from collections.abc import Callable
from typing import Any

from framework.planning import choose, common_device, infer
from framework.registry import lookup
from framework.selection import Selection, enabled


def infer_meta(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
    """What `op` would return, with a `MetaTensor` for each array. Tensors may be `MetaTensor`s."""
    record = lookup(op)
    metas = infer(record, record.bind(*args, **kwargs))
    returned = record.returned_positions([metas[arg.name] for arg in record.args])
    return record.result([metas[output.name] for output in record.outputs], returned)


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Selection:
    """Which backend would run this call (`.backend`), and, as text, why each other would not."""
    record = lookup(op)
    values = record.bind(*args, **kwargs)
    metas = infer(record, values)
    return choose(record, common_device(record, values), metas, enabled.get())

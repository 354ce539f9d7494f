"""Questions about a call that are answered without running it."""

from collections.abc import Callable
from typing import Any

from framework.base.registry import Op, lookup
from framework.interop import library_of
from framework.runtime.planning import choose, common_device, infer
from framework.runtime.selection import Selection, enabled


def _native(op: Op, args: list[Any], as_metas: bool) -> list[Any]:
    """`args` with another library's tensors as `MetaTensor`s or as arrays."""
    given = (args[position] for position in (op.lead, *op.tensor_positions))
    library = library_of(next((x for x in given if hasattr(x, "__dlpack__")), None))
    if library is None:
        return args
    return library.converted(op, args, library.meta if as_metas else library.to_array)


def infer_meta(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
    """What `op` would return, with a `MetaTensor` for each array. Tensors may be `MetaTensor`s."""
    record = lookup(op)
    metas = infer(record, _native(record, record.bind(*args, **kwargs), as_metas=True))
    returned = record.returned_positions([metas[arg.name] for arg in record.args])
    return record.result([metas[output.name] for output in record.outputs], returned)


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Selection:
    """Which backend would run this call (`.backend`), and, as text, why each other would not."""
    record = lookup(op)
    values = _native(record, record.bind(*args, **kwargs), as_metas=False)
    metas = infer(record, values)
    return choose(record, common_device(record, values), metas, enabled.get())

"""Questions about a call that are answered without running it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from framework.base.registry import Op, lookup
from framework.infermeta.meta_tensor import MetaTensor
from framework.kernels.program import Program
from framework.runtime import programs
from framework.runtime.adapter import Adapter, adapter_of
from framework.runtime.building import forward_routine
from framework.runtime.lists import bound
from framework.runtime.planning import choose, common_device, infer
from framework.runtime.selection import Policy, Selection, in_force


@dataclass(frozen=True, repr=False)
class Explanation(Selection):
    build: Callable[[], Program] = field(compare=False)

    @property
    def program(self) -> Program:
        """As text: the call's kernels and why, its launches, and its memory."""
        return self.build()


def _adapter(op: Op, args: list[Any]) -> Adapter:
    given = (args[position] for position in (op.lead, *op.tensor_positions))
    return adapter_of(next((x for x in given if hasattr(x, "__dlpack__")), None))


def _program(op: Op, args: list[Any], policy: Policy) -> Program:
    adapter, values, context = (
        _adapter(op, args),
        [*args],
        (forward_routine, op, policy, False, False),
    )
    if any(isinstance(value, MetaTensor) for value in values):
        raise TypeError(f"{op.name}: a program depends on strides, so give arrays, not MetaTensors")
    key, _ = programs.describe(adapter, values, op.forward_positions, context)
    return programs.built(adapter.request(op, values, op.forward_positions, key), context).program


def infer_meta(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
    """What `op` would return, with a `MetaTensor` for each array. Tensors may be `MetaTensor`s."""
    record, values = bound(lookup(op), *args, **kwargs)
    adapter = _adapter(record, values)
    metas = infer(record, adapter.converted(record, values, adapter.meta))
    returned = record.returned_positions([metas[arg.name] for arg in record.args])
    return record.result([metas[output.name] for output in record.outputs], returned)


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Which backend would run this call (`.backend`), and, as text, why each other would not.

    `.program` is what it would run.
    """
    (record, given), policy = bound(lookup(op), *args, **kwargs), in_force.get()
    adapter = _adapter(record, given)
    values = adapter.converted(record, given, adapter.to_array)
    chosen = choose(record, common_device(record, values), infer(record, values), policy.backends)
    return Explanation(**vars(chosen), build=lambda: _program(record, given, policy))

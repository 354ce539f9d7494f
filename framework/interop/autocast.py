"""Which arguments an autocast region converts. Infermeta decides, so no op has to say."""

from collections.abc import Callable, Sequence
from typing import Any

from framework.base.dtypes import FLOAT64, FLOATS, DType, Tensor
from framework.base.registry import Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.runtime.adapter import Adapter
from framework.runtime.planning import infer

_tied: dict[tuple[Any, ...], list[int]] = {}


def _must_match(op: Op, metas: list[Any], candidates: list[int], dtype: DType) -> list[int]:
    """The candidates that infermeta refuses in their own dtype once the others have `dtype`."""
    converted = list(metas)
    for position in candidates:
        converted[position] = MetaTensor(metas[position].shape, dtype)
    infer(op, converted)

    def is_refused(position: int) -> bool:
        try:
            infer(op, [*converted[:position], metas[position], *converted[position + 1 :]])
        except TypeError:
            return True
        return False

    return [p for p in candidates if op.args[p].name == op.data_type or is_refused(p)]


def autocast(
    adapter: Adapter,
    op: Op,
    args: Sequence[Any],
    dtype: DType,
    cast: Callable[[Tensor, DType], Tensor],
) -> list[Any]:
    """`args` with the op's data, and what must share its dtype, as `dtype`.

    Masks, norm parameters and float64 stay as they are. A tensor that is written sets the dtype.
    """
    metas = adapter.converted(op, args, adapter.meta)
    lead = metas[op.lead].dtype
    if lead not in FLOATS or lead == FLOAT64:
        return list(args)
    written, factors = op.forward_positions.written, op.forward_positions.factors
    stored = (metas[position].dtype for position in written if metas[position] is not None)
    dtype = next((each for each in stored if each in FLOATS), dtype)
    dtypes = {p: metas[p].dtype for p in op.tensor_positions if isinstance(metas[p], MetaTensor)}
    key = (op, dtype, *dtypes.items())
    if (tied := _tied.get(key)) is None:
        if len(_tied) > 1024:  # an op with lists has a record for each set of lengths
            _tied.clear()
        candidates = [
            position
            for position, given in dtypes.items()
            if given in FLOATS
            and given not in (dtype, FLOAT64)
            and position not in written + factors
        ]
        tied = _tied[key] = _must_match(op, metas, candidates, dtype)
    return [cast(x, dtype) if position in tied else x for position, x in enumerate(args)]

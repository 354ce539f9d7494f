"""A hook's tensors, in the form that compiled kernels read."""

from framework.base.dtypes import INT64, DType
from framework.base.hooks import BoundHook
from framework.base.view import View
from framework.kernels.program import Builder
from framework.kernels.summaries import summary, summary_size


def operands_of(
    program: Builder, hook: BoundHook, real: DType, is_long: bool
) -> list[tuple[View, View | None]]:
    """Each contiguous tensor, and in a long call the summary of one that tile bounds search."""
    operands = []
    for spec, given in zip(hook.code.tensors, hook.tensors, strict=True):
        tensor = program.dense(given, real if spec.is_real else INT64)
        size = summary_size(tensor.shape) if is_long and spec.is_searched else 0
        operands.append((tensor, program.derive((size,), INT64, summary, tensor) if size else None))
    return operands

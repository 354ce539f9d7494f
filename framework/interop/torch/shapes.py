"""Output shapes for fake tensors, whose sizes may be symbols.

Infermeta knows only integers and unknown sizes. So it is asked which symbols an output's size
needs; if the size is their product it stays symbolic, and otherwise they are fixed by a guard.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from framework.base.registry import Op
from framework.infermeta.meta_tensor import MetaTensor
from framework.interop.torch.adapter import ADAPTER
from framework.interop.torch.schema import is_symbolic
from framework.interop.torch.views import TORCH_DTYPES, numpy_dtype
from framework.runtime.planning import infer

Layout = tuple[list[int | torch.SymInt], torch.dtype]
Metas = dict[str, Any]
_MAX_FACTORS = 3
_STRETCH = 257  # far enough to pass any cap or rounding that would mimic a product
_STAND_IN = 64  # for a size that depends on data


def _example(value: Any) -> Any:
    """`value` with each symbol as it is in the call being traced. Adds no guard."""
    if isinstance(value, tuple):
        return tuple(map(_example, value))
    if isinstance(value, torch.SymInt):
        return _STAND_IN if value.node.hint is None else int(value.node.hint)
    return value


def examples(values: Iterable[Any]) -> list[Any]:
    return [*map(_example, values)]


def example_meta(tensor: torch.Tensor) -> MetaTensor:
    return MetaTensor(examples(tensor.shape), numpy_dtype(tensor))


def _shifted(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_shifted, value))
    return _example(value) + 1 if isinstance(value, torch.SymInt) else value


def _fixed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_fixed, value))
    return int(value) if isinstance(value, torch.SymInt) else value


class _Call:
    def __init__(self, op: Op, args: Sequence[Any]) -> None:
        self.op, self.args = op, list(args)
        self.symbols = {
            str(size): size
            for position in op.tensor_positions
            for size in (() if args[position] is None else args[position].shape)
            if isinstance(size, torch.SymInt)
        }
        self.examples = {name: _example(size) for name, size in self.symbols.items()}
        self.revealing = functools.cache(
            lambda names: self.attempt({name: self.examples[name] for name in names})
        )

    def infer(self, sizes: Mapping[str, int], args: Sequence[Any] | None = None) -> Metas:
        """The outputs when the symbols in `sizes` have those values, and others are unknown."""

        def meta(tensor: torch.Tensor) -> MetaTensor:
            # A symbol that a guard has fixed meanwhile prints as its value, as an integer does.
            shape = [int(n) if n.isdigit() else sizes.get(n) for n in map(str, tensor.shape)]
            return MetaTensor(shape, numpy_dtype(tensor))

        metas = infer(self.op, ADAPTER.converted(self.op, examples(args or self.args), meta))
        return {output.name: metas[output.name] for output in self.op.outputs}

    def attempt(self, sizes: Mapping[str, int], args: Sequence[Any] | None = None) -> Metas | None:
        try:
            return self.infer(sizes, args)
        except ValueError:
            return None

    def size(self, output: str, axis: int) -> int | torch.SymInt:
        def of(metas: Metas | None) -> int | None:
            return None if metas is None else metas[output].shape[axis]

        subsets = (itertools.combinations(self.symbols, n) for n in range(_MAX_FACTORS + 1))
        for names in itertools.chain(*subsets, [tuple(self.symbols)]):
            if (size := of(self.revealing(names))) is None:
                continue
            factor, rest = divmod(size, math.prod(self.examples[name] for name in names) or 1)
            given = {name: self.examples[name] for name in names}
            if rest == 0 and all(
                of(self.attempt(given | {name: given[name] * _STRETCH})) == size * _STRETCH
                for name in names
            ):
                return math.prod((self.symbols[name] for name in names), start=factor)
            for name in names:
                int(self.symbols[name])
            return size
        raise ValueError(f"{self.op.name}: infermeta leaves axis {axis} of {output} unknown")


def checked_outputs(op: Op, args: Sequence[Any]) -> Metas:
    """Check the call being traced, and give its outputs by name. Adds no guard."""
    call = _Call(op, args)
    backed = [name for name, size in call.symbols.items() if size.node.hint is not None]
    return call.infer({name: call.examples[name] for name in backed})


def output_layouts(op: Op, args: Sequence[Any], names: Collection[str]) -> dict[str, Layout]:
    """The shape and dtype of each named output."""
    call, metas = _Call(op, args), checked_outputs(op, args)
    for position, value in enumerate(args):
        if is_symbolic(value):
            moved = [*args[:position], _shifted(value), *args[position + 1 :]]
            if call.attempt(call.examples, moved) != metas:
                call.args[position] = _fixed(value)
    return {
        name: ([call.size(name, axis) for axis in range(meta.ndim)], TORCH_DTYPES[meta.dtype])
        for name, meta in metas.items()
        if name in names
    }


def fix_offset(written: torch.Tensor) -> None:
    """Inductor takes a written view's offset as 0 if it is computed from symbols, so fix them."""
    offset = written.storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Atom:
        _fixed((*written.shape, *written.stride(), offset))

"""`Tensor[]`: for each set of lengths, an op with lists becomes a plain op, which is all that runs.

A list `x` becomes the tensors `x[0]`, `x[1]`, ... Its own name stays, ahead of them: as an argument
it says whether the list was given, and as an output it is always absent. The op's own functions
see none of this, as they get each list back as a tuple.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from framework.base.registry import TENSOR_LIST, Arg, Op, Output
from framework.runtime.arguments import admit_attribute, naming

Lengths = tuple[int | None, ...]  # of the lists among the arguments, and then among the outputs
_LONGEST_OUTPUT = 2**16
# A whole model's program takes several tokens' time to build, so short lengths all share one.
LEAST_CEILING = 1024


def list_of(name: str) -> str:
    """The list that `name` is a member of, or else itself."""
    return name.partition("[")[0]


def declared(names: Iterable[str]) -> list[str]:
    return [name for name in names if "[" not in name]


def _gathered(members: tuple[str, ...] | None, values: Mapping[str, Any]) -> tuple[Any, ...] | None:
    found = tuple(map(values.get, members or ()))
    return found if members == () or any(x is not None for x in found) else None


def grouped(op: Op, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """`values`, with each list as a tuple of its members, or None if they all are."""
    return {**values, **{name: _gathered(members, values) for name, members in op.members.items()}}


def spread(op: Op, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with each list's members under their own names."""
    flat = dict(values)
    for name in values.keys() & op.members.keys():
        given, members, flat[name] = values[name], op.members[name] or (), None
        if given is not None and not (
            isinstance(given, list | tuple) and len(given) == len(members)
        ):
            found = len(given) if isinstance(given, list | tuple) else type(given).__name__
            raise ValueError(f"{op.name}: {name} must be a list of {len(members)}, got {found}")
        flat.update(zip(members, given or [None] * len(members), strict=True))
    return flat


class FlatOp(Op):
    source: Op
    lengths: Lengths

    def result(self, outputs: Sequence[Any], positions: tuple[int, ...]) -> Any:
        names = self.names[len(self.args) :]
        values, lists = dict(zip(names, outputs, strict=False)), self.members
        shown = declared(names[position] for position in positions)
        found = [_gathered(lists[n], values) if n in lists else values[n] for n in shown]
        found = [list(x) if type(x) is tuple else x for x in found]
        return super().result(found, tuple(range(len(found))))


@functools.lru_cache(maxsize=128)
def flat_op(op: Op, lengths: Lengths) -> FlatOp:
    lists = [arg.name for arg in op.args if arg.type == TENSOR_LIST]
    lists += [output.name for output in op.outputs if output.size]
    members = {
        name + suffix: None if n is None else tuple(f"{name}[{i}]{suffix}" for i in range(n))
        for suffix in ("_grad", "")
        for name, n in zip(lists, lengths, strict=True)
        if not suffix or name + suffix not in op.position
    }

    def args() -> Iterator[Arg]:
        for arg in op.args:
            yield arg._replace(type="bool") if arg.name in members else arg
            yield from (Arg(name, "Tensor", arg.optional) for name in members.get(arg.name) or ())

    def outputs(given: Iterable[Output]) -> Iterator[Output]:
        for output in given:
            yield output._replace(inplace=None, size=()) if output.name in members else output
            for index, name in enumerate(members.get(output.name) or ()):
                inplace = output.inplace and f"{output.inplace}[{index}]"
                yield output._replace(name=name, inplace=inplace, size=())

    if (backward := op.backward) is not None:
        taken = tuple(x for name in backward.args for x in (name, *(members.get(name) or ())))
        backward = backward._replace(args=taken, outputs=tuple(outputs(backward.outputs)))
    fields: dict[str, Any] = {x.name: getattr(op, x.name) for x in dataclasses.fields(op) if x.init}
    fields |= {"args": tuple(args()), "outputs": tuple(outputs(op.outputs)), "backward": backward}
    lead = f"{op.data_type}[0]" if op.data_type in members else op.data_type
    fields |= {"data_type": lead, "unpack": None}
    flat = FlatOp(**fields)
    flat.function, flat.members, flat.source, flat.lengths = op.function, members, op, lengths
    return flat


def _length(op: Op, output: Output, args: Sequence[Any]) -> int | None:
    """The sum of its terms, or None if one of them is."""
    total = 0
    for term in output.size:
        value: Any = term
        if isinstance(term, str):
            arg, value = op.args[op.position[term]], args[op.position[term]]
            value = value if arg.type == TENSOR_LIST else admit_attribute(arg, value)
        if value is None:
            return None
        total += value if isinstance(value, int) else len(value)
    if not 0 <= total <= _LONGEST_OUTPUT:
        terms = " + ".join(map(str, output.size))
        raise ValueError(f"{output.name} takes 0 to {_LONGEST_OUTPUT} tensors; {terms} is {total}")
    return total


def flattened(op: Op, args: list[Any]) -> tuple[Op, list[Any]]:
    """The op to run and its arguments, from one value for each of `op.args`."""
    if not op.has_lists:
        return op, args
    values: list[Any] = []
    lengths: list[int | None] = []
    with naming(op):
        for arg, value in zip(op.args, args, strict=True):
            if arg.type != TENSOR_LIST:
                values.append(value)
            elif isinstance(value, list | tuple):
                if not value and arg.name == op.data_type:
                    raise ValueError(f"{arg.name} must have at least one tensor")
                values += True, *value
                lengths.append(len(value))
            elif value is None and arg.optional:
                values.append(None)
                lengths.append(None)
            else:
                raise TypeError(f"{arg.name} must be a list of tensors, got {type(value).__name__}")
        lengths += [_length(op, output, args) for output in op.outputs if output.size]
    return flat_op(op, tuple(lengths)), values


def bound(op: Op, /, *args: Any, **kwargs: Any) -> tuple[Op, list[Any]]:
    """The same, from a call to the public function."""
    return flattened(op, op.bind(*args, **kwargs))

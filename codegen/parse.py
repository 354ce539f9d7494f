"""Checks a spec's entries and turns them into records."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import shorthand
from .batch_axes import parse_batch_axes
from .functions import Located, locate
from .growing import CHECKING, parse_growing
from .model import (
    TENSOR_LIST,
    TENSOR_TYPES,
    Arg,
    Backward,
    Function,
    Kernel,
    Kernels,
    Op,
    Output,
    Unpack,
)
from .signature import identifier, parse_args, parse_outputs, parse_size
from .source import Node, read, unknown
from .variant import compile_variant

Fields = Mapping[str, Node]

_COMMON_KEYS = ("args", "output", "infer_meta", "kernel", "optional", "zeroed", "zeroed_when")
_OP_KEYS = (
    *("op", *_COMMON_KEYS, "intermediate", "inplace", "returned_when", "returns_list", "backward"),
    *("may_write", "unpack", "let", "score", "keep", "hook_args", "doc", "samples"),
)
_BACKWARD_KEYS = ("backward_op", "forward", *_COMMON_KEYS)
_KERNEL_KEYS = ("func", "param", "calls_ops")
_DATA_TYPES = ("Tensor", TENSOR_LIST)
_DEVICES = ("cpu", "cuda")
_BACKENDS = ("flash", "mem_efficient", "math")
_DTYPES = ("float16", "bfloat16", "float32", "float64")
# Dispatch consumes these arguments, so functions get them only by asking in `param`.
_DISPATCH_ARGS = ("name", "backend")


def _names(fields: Fields, key: str, known: Collection[str], kind: str) -> tuple[str, ...]:
    return fields[key].names(known, kind) if key in fields else ()


def _params(fields: Fields, known: Collection[str], default: Collection[str]) -> tuple[str, ...]:
    chosen = _names(fields, "param", known, "argument")
    return chosen or tuple(name for name in default if name not in _DISPATCH_ARGS)


def _infer_meta(
    node: Node, known: Collection[str], default: Collection[str], has_variant: bool = False
) -> Function:
    fields = node.fields(("func", "param"), required=("func",))
    function, params = locate(fields["func"], "infermeta"), _params(fields, known, default)
    if has_variant:
        function.check_call(["the expressions"], known, params)
    else:
        function.check_call(params, known)
    return Function(function.path, params)


def _step(fields: Fields, key: str) -> tuple[Located, bool]:
    """A kernel or a lowering, and whether it takes a builder."""
    function = locate(fields[key], "kernels")
    if "builds" not in fields:
        return function, function.is_built_in_step
    builds = fields["builds"].typed(bool)
    if function.path.startswith("framework.") and builds != function.is_built_in_step:
        raise fields["builds"].error("leave out `builds` for the library's own functions")
    return function, builds


def _kernel(
    node: Node, passed: Sequence[str] | None, known: Collection[str], calls_ops: bool
) -> Kernel:
    limits = ("max_head_size", "min_capability")
    fields = node.fields(
        ("run", "device", "backend", "dtypes", "builds", *limits), required=("run", "device")
    )
    function, builds = _step(fields, "run")
    if passed is not None and builds:
        passed = ("program", *passed)
    function.check_call(passed, known, ["backend"] * calls_ops)
    head_size, capability = (fields[key].typed(int) if key in fields else None for key in limits)
    return Kernel(
        function.path,
        fields["device"].names(_DEVICES, "device"),
        _names(fields, "backend", _BACKENDS, "backend") or _BACKENDS,
        _names(fields, "dtypes", _DTYPES, "dtype"),
        head_size,
        capability,
        builds,
    )


def _kernels(
    fields: Fields,
    args: Collection[str],
    outputs: Collection[str],
    is_lowered: bool,
    has_variant: bool = False,
) -> Kernels:
    params, known = _params(fields, args, args), (*args, *outputs)
    calls_ops = "calls_ops" in fields and fields["calls_ops"].typed(bool)
    passed = None if is_lowered else (*params, *outputs)
    choices = tuple(_kernel(item, passed, known, calls_ops) for item in fields["func"].items())
    if not choices:
        raise fields["func"].error("list at least one kernel")
    if "lower" not in fields:
        return Kernels(choices, params, None, calls_ops)
    node = fields["lower"]
    parts = node.fields(("func", "builds"), ("func",)) if node.is_mapping else {"func": node}
    lower, builds = _step(parts, "func")
    given = ("the expressions", "the values by name") if has_variant else (*params, *outputs)
    lower.check_call([*["program"] * builds, *given], known)
    return Kernels(choices, params, lower.path, calls_ops, builds)


def _inplace(node: Node, tensors: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    pairs = {}
    for item in node.text().split(","):
        match = re.fullmatch(r"\s*\(\s*(\w+)\s*->\s*(\w+)\s*\)\s*", item)
        if match is None or match[1] not in tensors or match[2] not in outputs:
            raise node.error(f"expected `(tensor argument -> output)`, found {item.strip()!r}")
        pairs[match[2]] = match[1]
    return pairs


def _conditions(
    fields: Fields, key: str, outputs: Collection[str], args: Collection[str]
) -> dict[str, str]:
    """For some of the outputs, an argument's name."""
    nodes = fields[key].fields(outputs) if key in fields else {}
    return {name: node.name(args, "argument") for name, node in nodes.items()}


def _outputs(fields: Fields, args: tuple[Arg, ...]) -> tuple[Output, ...]:
    names = parse_outputs(fields["output"])
    arg_names = [arg.name for arg in args]
    for name in names:
        if name in arg_names:
            raise fields["output"].error(f"{name!r} names both an argument and an output")
    intermediate = _names(fields, "intermediate", names, "output")
    if len(set(intermediate)) == len(names):
        raise fields["intermediate"].error("every output is intermediate, so nothing is returned")
    zeroed = _names(fields, "zeroed", names, "output")
    zeroed_when = _conditions(fields, "zeroed_when", names, arg_names)
    when = _conditions(fields, "returned_when", names, arg_names)
    tensors = {arg.name: arg.type for arg in args if arg.type in _DATA_TYPES}
    inplace = _inplace(fields["inplace"], tensors, names) if "inplace" in fields else {}
    for name, source in inplace.items():
        is_list = tensors[source] == TENSOR_LIST
        if names[name] not in (("", f"{source}.size()") if is_list else (None,)):
            form = f"Tensor[]({name}){{{source}.size()}}" if is_list else f"Tensor({name})"
            raise fields["inplace"].error(f"{name!r} is {source!r}, so declare it as `{form}`")
        names[name] = f"{source}.size()" if is_list else None
    if names.get("seed_offset") is not None:
        raise fields["output"].error("'seed_offset' is the call's random state, and not a list")
    return tuple(
        Output(
            name,
            name in intermediate,
            zeroed=name in zeroed or zeroed_when.get(name, False),
            when=when.get(name),
            inplace=inplace.get(name),
            size=() if size is None else parse_size(fields["output"], size, args),
        )
        for name, size in names.items()
    )


def _args(fields: Fields) -> tuple[Arg, ...]:
    args = parse_args(fields["args"])
    if not args or args[0].type not in _DATA_TYPES or args[0].optional:
        raise fields["args"].error("the first argument must be a required Tensor or Tensor[]")
    outputs = parse_outputs(fields["output"]) if "output" in fields else {}
    optional = _names(fields, "optional", [*(arg.name for arg in args[1:]), *outputs], "name")
    return tuple(replace(arg, optional=True) if arg.name in optional else arg for arg in args)


def _samples(node: Node, args: tuple[Arg, ...]) -> tuple[dict[str, Any], ...]:
    samples = []
    for item in node.items():
        fields = item.fields([*(arg.name for arg in args), "raises", "match"])
        if "raises" in fields:
            fields["raises"].name(("ValueError", "TypeError"), "error")
        else:
            item.fields(required=[arg.name for arg in args if not arg.has_default])
        samples.append(item.data())
    return tuple(samples)


def _check_forward_signature(node: Node, op: Op) -> None:
    """`forward` is the op's name, which Paddle's style follows with its whole signature."""
    match = re.fullmatch(r"(\w+)\s*(?:(\(.*\))\s*->(.*))?", node.text().strip(), re.DOTALL)
    if match is None or match[1] != op.name:
        raise node.error(f"expected `{op.name}` or `{op.name} (args) -> outputs`")
    if match[2] is not None:
        args = [(arg.type, arg.name) for arg in parse_args(node, match[2])]
        if args != [(arg.type, arg.name) for arg in op.public_args]:
            raise node.error(f"these arguments differ from those of op {op.name!r}")
        outputs = [(name, size is not None) for name, size in parse_outputs(node, match[3]).items()]
        if outputs != [(output.name, bool(output.size)) for output in op.outputs]:
            raise node.error(f"these outputs differ from those of op {op.name!r}")


def _backward(entry: Node, op: Op) -> Backward:
    fields = entry.fields(_BACKWARD_KEYS, required=("forward", "output", "infer_meta", "kernel"))
    _check_forward_signature(fields["forward"], op)
    public = [output.name for output in op.outputs if not output.intermediate]
    forward_names = [*(arg.name for arg in op.args), *(output.name for output in op.outputs)]
    names = [
        *forward_names,
        *(f"{name}_grad" for name in public if name == public[0] or name == "lse"),
    ]
    is_lowered = op.kernels.lower is not None
    if "args" in fields:
        known = [*forward_names, *(f"{name}_grad" for name in public)]
        names = [arg.name for arg in parse_args(fields["args"])]
        for name in names:
            if name not in known:
                raise fields["args"].error(unknown("argument", name, known))
        if is_lowered:  # the lowering takes all the values, so `args` only picks the gradients
            names = list(dict.fromkeys([*forward_names, *names]))

    outputs = parse_outputs(fields["output"])
    gradients = {f"{arg.name}_grad": arg.type for arg in op.args if arg.type in _DATA_TYPES}
    for name, size in outputs.items():
        if name not in gradients:
            raise fields["output"].error(unknown("gradient", name, gradients))
        if (size is not None) != (gradients[name] == TENSOR_LIST):
            raise fields["output"].error(
                f"{name!r} must be a {gradients[name]}, as its argument is"
            )
    optional = _names(fields, "optional", [*names, *outputs], "name")
    zeroed = (*_names(fields, "zeroed", outputs, "output"), *optional)
    zeroed_when = _conditions(fields, "zeroed_when", outputs, [arg.name for arg in op.args])
    kernel_fields = fields["kernel"].fields((*_KERNEL_KEYS, "data_type"), ("func",))
    kernels = _kernels(kernel_fields, names, outputs, is_lowered)
    covered = {(d, b) for k in _choices(kernels) for d in k.devices for b in k.backends}
    for kernel in _choices(op.kernels):
        for pair in ((d, b) for d in kernel.devices for b in kernel.backends):
            if pair not in covered:
                raise fields["kernel"].error("no backward kernel for {} backend {}".format(*pair))
    return Backward(
        fields["backward_op"].text(),
        tuple(names),
        tuple(
            Output(
                name,
                optional=name in optional,
                zeroed=name in zeroed or zeroed_when.get(name, False),
            )
            for name in outputs
        ),
        _infer_meta(
            fields["infer_meta"], forward_names, [n.removesuffix("_grad") for n in outputs]
        ),
        replace(kernels, params=()) if is_lowered else kernels,
        tuple(n for n in names if n not in forward_names and n in (*optional, "lse_grad")),
    )


def _choices(kernels: Kernels) -> tuple[Kernel, ...]:
    assert not isinstance(kernels.choices, str)
    return kernels.choices


def _declared_op(name: str, args: tuple[Arg, ...], fields: Fields) -> Op:
    unpack = None
    if "unpack" in fields:
        parts = fields["unpack"].fields(("arg", "func", "into"), required=("arg", "func", "into"))
        extra = parse_args(parts["into"])
        source = parts["arg"].name([arg.name for arg in args], "argument")
        function = locate(parts["func"], "kernels")
        function.check_call([source], ())
        unpack, args = Unpack(source, function.path, len(extra)), args + extra
    outputs = _outputs(fields, args)
    names, output_names = [arg.name for arg in args], [output.name for output in outputs]
    tensors = [arg.name for arg in args if arg.type in TENSOR_TYPES]
    required = [arg.name for arg in args if arg.type in _DATA_TYPES and not arg.optional]
    factors = [arg.name for arg in args if arg.type == "FloatArray"]
    single = [output.name for output in outputs if not output.size]
    selectors = ("lower", "data_type", "head_size", "math_only", "growing", "batch_axes")
    kernel = fields["kernel"].fields((*_KERNEL_KEYS, *selectors), required=("func",))
    hook_args = parse_args(fields["hook_args"]) if "hook_args" in fields else ()
    has_variant = "score" in fields or "keep" in fields
    op = Op(
        name,
        args,
        outputs,
        _infer_meta(fields["infer_meta"], names, names, has_variant),
        _kernels(kernel, names, output_names, "lower" in kernel, has_variant),
        data_type=(_names(kernel, "data_type", required, "tensor") or names)[0],
        head_size=_names(kernel, "head_size", tensors + single, "tensor"),
        math_only=kernel["math_only"].name(single, "output") if "math_only" in kernel else None,
        may_write=_names(fields, "may_write", factors, "FloatArray"),
        variant=compile_variant(fields, args + hook_args) if has_variant else None,
        unpack=unpack,
        returns_list="returns_list" in fields and fields["returns_list"].typed(bool),
    )
    if "batch_axes" in kernel:
        op = replace(op, batch_axes=parse_batch_axes(kernel["batch_axes"], op))
    if "growing" not in kernel:
        return op
    growing = parse_growing(kernel["growing"], op)
    return replace(op, growing=growing, checks_growth=op.kernels.lower in CHECKING)


def _op(entry: Node, backwards: dict[str, Node]) -> Op:
    fields = entry.fields(_OP_KEYS, required=("op", "args"))
    name, args = identifier(fields["op"], fields["op"].text()), _args(fields)
    has_variant = "score" in fields or "keep" in fields
    if "let" in fields and not has_variant:
        raise fields["let"].error("`let` names values for `score` or `keep`, but there is neither")
    if "kernel" not in fields and has_variant:
        op = shorthand.expand(
            name, args, compile_variant(fields, args), entry.fields(shorthand.KEYS)
        )
    else:
        entry.fields(required=("output", "infer_meta", "kernel"))
        op = _declared_op(name, args, fields)
    if "backward" in fields:
        chosen = fields["backward"].text()
        if chosen not in backwards:
            raise fields["backward"].error(f"no entry `backward_op : {chosen}` is left for this op")
        op = replace(op, backward=_backward(backwards.pop(chosen), op))
    return replace(
        op,
        doc=fields["doc"].text().strip() if "doc" in fields else "",
        samples=_samples(fields["samples"], op.public_args) if "samples" in fields else (),
    )


def parse(path: Path) -> tuple[Op, ...]:
    return parse_entries(read(path))


def parse_entries(root: Node) -> tuple[Op, ...]:
    forwards: dict[str, Node] = {}
    backwards: dict[str, Node] = {}
    for entry in root.items():
        fields = entry.fields(dict.fromkeys((*_OP_KEYS, *_BACKWARD_KEYS)))
        key = "backward_op" if "backward_op" in fields else "op"
        name = entry.fields(required=(key,))[key].text()
        if name in forwards or name in backwards:
            raise entry.error(f"duplicate entry {name!r}")
        (forwards if key == "op" else backwards)[name] = entry
    ops = tuple(_op(entry, backwards) for entry in forwards.values())
    for name, entry in backwards.items():
        raise entry.error(f"no op has `backward : {name}`")
    return ops

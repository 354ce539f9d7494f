"""Which tensors may grow under one program, which skips infermeta for all lengths but the first."""

from collections.abc import Collection

from .model import Op, Variant
from .source import Node

ATTENTION_AXES = {"key": 1, "value": 1, "mask": 3, "k_scale": 1, "v_scale": 1}
# The built-in lowerings that hand these on untouched, and how many follow the query in `param`.
_BY_POSITION = {"sdpa": 3, "flash": 2}
_ATTENTION = "framework.kernels.lowering.attention:"
# These also check their indices against the true length, as they run.
CHECKING = {
    "framework.kernels.lowering.rotary:embedding": {"sin": 1, "cos": 1},
    "framework.kernels.lowering.masked:step": {"src_mask": 3},
    "framework.kernels.lowering.block_attention:block": {"tgt_mask": 3},
    "framework.kernels.lowering.transformer:multi_transformer": {"attn_mask": 3},
}


def obstacle(variant: Variant | None, names: Collection[str]) -> str | None:
    for tensor in (x for _, hook in (variant.hooks if variant else ()) for x in hook.tensors):
        if tensor.name in names:
            return f"an expression reads {tensor.name!r}"
        if set("".join(tensor.axes)) & set("ij"):
            return f"the size of {tensor.name!r} is checked against the keys' length"
    return None


def _allowed(op: Op) -> dict[str, int] | None:
    """What the library's own steps can take, or None if the op has none."""
    lower, params, choices = op.kernels.lower or "", op.kernels.params, op.kernels.choices
    if lower in CHECKING:
        return CHECKING[lower]
    if lower == f"{_ATTENTION}variant":
        return {name: axis for name, axis in ATTENTION_AXES.items() if name in params}
    if count := _BY_POSITION.get(lower.removeprefix(_ATTENTION)):
        return dict(zip(params[1 : 1 + count], ATTENTION_AXES.values(), strict=False))
    assert not isinstance(choices, str)
    steps = [lower] if op.kernels.lower_builds else []
    steps += [kernel.run for kernel in choices if kernel.builds and not lower]
    return {} if any(path.startswith("framework.") for path in steps) else None


def parse_growing(node: Node, op: Op) -> tuple[tuple[str, int], ...]:
    fields = node.fields([arg.name for arg in op.args if arg.type in ("Tensor", "FloatArray")])
    axes = {name: axis.typed(int) for name, axis in fields.items()}
    for name, axis in axes.items():
        if axis not in range(4):
            raise fields[name].error(f"a growing tensor has 4 axes, from 0 to 3; found {axis}")
        if name == op.data_type or name in [output.inplace for output in op.outputs]:
            raise fields[name].error(f"{name!r} cannot grow: it is the data_type, or is written")
    if cause := obstacle(op.variant, axes):
        raise node.error(f"nothing can grow: {cause}")
    allowed = _allowed(op)
    if allowed == {}:
        raise node.error("nothing can grow: this op's built-in steps depend on exact shapes")
    if allowed not in (None, axes):
        raise node.error(f"with this lowering, what grows is {allowed}")
    return tuple((allowed or axes).items())

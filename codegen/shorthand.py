"""The entry that gives only `score` or `keep`: the rest comes from the built-in `attention` op."""

from collections.abc import Mapping

from .batch_axes import variant_batch_axes
from .growing import ATTENTION_AXES, obstacle
from .model import Arg, Backward, Function, Kernels, Op, Output, Variant
from .source import Node

KEYS = ("op", "args", "optional", "let", "score", "keep", "doc", "samples")
_SERVING = {
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), "IntArray"),
    **dict.fromkeys(("k_scale", "v_scale"), "FloatArray"),
}
# Arguments that mean what they mean to `attention`, and their types there.
_STANDARD = {
    **dict.fromkeys(("query", "key", "value", "mask", "sinks"), "Tensor"),
    **dict.fromkeys(("kv_lens", "q_offset", "block_table"), "IntArray"),
    **_SERVING,
    "causal": "bool",
    "return_lse": "bool",
    "scale": "float",
    "dropout_p": "float",
    "window": "Window",
    "backend": "str",
    "name": "str",
}
_LOWERING = "framework.kernels.lowering.attention:variant"
_OUTPUTS = ("out", "lse", "softmax_state", "seed_offset")


def expand(name: str, args: tuple[Arg, ...], variant: Variant, fields: Mapping[str, Node]) -> Op:
    node = fields["args"]
    if [(arg.name, arg.optional) for arg in args[:3]] != [(n, False) for n in list(_STANDARD)[:3]]:
        raise node.error("a variant's arguments begin `Tensor query, Tensor key, Tensor value`")
    hooks = [hook for _, hook in variant.hooks]
    used = {n for hook in hooks for n in (*hook.reals, *hook.ints, *(t.name for t in hook.tensors))}
    own = used & _SERVING.keys()  # see `Variant.borrowed`
    drops = any(arg.name == "dropout_p" for arg in args)
    for arg in args:
        if arg.name in _OUTPUTS or (drops and arg.name == "fixed_seed_offset"):
            raise node.error(f"the name {arg.name!r} is taken by attention itself; rename it")
        if _STANDARD.get(arg.name, arg.type) != arg.type and arg.name not in own:
            raise node.error(
                f"{arg.name!r} must be of type {_STANDARD[arg.name]}, as in `attention`"
            )
        if arg.name not in used and arg.name not in _STANDARD:
            raise node.error(f"no expression uses the argument {arg.name!r}")

    names = tuple(arg.name for arg in args if arg.name not in ("name", "backend"))
    if_packed = "cu_seqlens_q" in names and "cu_seqlens_q"
    has_key_lengths = "kv_lens" in names or "cu_seqlens_k" in names
    outputs = (
        Output("out", zeroed=if_packed),
        *([Output("lse", zeroed=if_packed, when="return_lse")] if "return_lse" in names else []),
        Output("softmax_state", intermediate=True),
        Output("seed_offset", intermediate=True),
    )
    scored = {hook.tensors[number].name for hook in hooks for number in hook.scatters}
    extras = tuple(n for n in names[3:] if n in scored or n in ("mask", "sinks"))
    backward = Backward(
        f"{name}_grad",
        (*names, *(o.name for o in outputs), *(f"{o.name}_grad" for o in outputs[:-2])),
        (
            Output("query_grad", zeroed=if_packed),
            *(Output(f"{n}_grad", zeroed=has_key_lengths) for n in names[1:3]),
            *(Output(f"{n}_grad", optional=True, zeroed=True) for n in extras),
        ),
        Function("framework.infermeta.gradient:unless_paged", ("block_table", *names[:3], *extras))
        if "block_table" in names
        else Function("framework.infermeta.gradient:unless_quantised", (*names[:3], *extras)),
        Kernels("attention", ()),
        optional=("lse_grad",) if "return_lse" in names else (),
    )
    growing = {name: axis for name, axis in ATTENTION_AXES.items() if name in {*names} - own}
    return Op(
        name,
        args,
        outputs,
        Function("framework.infermeta.attention:variant", names),
        Kernels("attention", names, lower=_LOWERING, lower_builds=True),
        data_type="query",
        head_size=("query", "value"),
        growing=() if obstacle(variant, growing) else tuple(growing.items()),
        batch_axes=variant_batch_axes(variant, names),
        backward=backward,
        variant=variant,
    )

"""Where the functions that released specs could name are now, under `framework.kernels`."""

_MODULES = {
    "lowering": "lowering.attention",
    "fused.lowering": "lowering.fused",
    "sparse": "lowering.sparse",
    "cpu.attention": "cpu.attention.launch",
    "cpu.sparse": "cpu.sparse.launch",
    "cuda.attention": "cuda.attention.launch",
    "cuda.sparse": "cuda.sparse.launch",
    **{f"cpu.{name}": f"cpu.rowwise.{name}_launch" for name in ("block", "merge", "paged", "step")},
    **{f"cuda.{name}": f"cuda.rowwise.{name}" for name in ("block", "paged", "step")},
}
_FUNCTIONS = {"lowering.write_cache": "lowering.cache.write"}


def current_name(dotted: str) -> str:
    module, _, function = dotted.rpartition(".")
    return _FUNCTIONS.get(dotted, f"{_MODULES.get(module, module)}.{function}")

"""Imports point down the layers, form no cycle, and give every name that the manual has shown."""

import ast
import graphlib
import pkgutil
import re

import pytest

from tests.support import ROOT, python

# From the top. A module may import from its own line and those below.
LAYERS = (
    ("", "__main__", "definitions"),
    ("testing", "distributed", "interop", "nn"),
    ("ops", "generated", "attn_bias", "patterns", "dtypes"),
    ("runtime",),
    ("kernels",),
    ("infermeta",),
    ("base",),
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
# A string such as "framework.a.b:name" is an import that is put off. One table's may point up.
TABLE_OF_NAMES = "framework.base.libraries"
PATH = re.compile(r"(framework(?:\.\w+)+)(?::[\w.]*)?")


def read_sources():
    sources = {}
    for file in (ROOT / "framework").rglob("*.py"):
        sources[".".join(file.relative_to(ROOT).with_suffix("").parts)] = file.read_text("utf-8")
    return sources


def module_of(name, sources):
    """The module that holds `name`, as a key of `sources`; None if it is another package's."""
    while name:
        for candidate in (name, f"{name}.__init__"):
            if candidate in sources:
                return candidate
        name = name.rpartition(".")[0]
    return None


def statements(module, node):
    """The full names that import statements anywhere under `node` ask for."""
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            yield from (alias.name for alias in each.names)
        elif isinstance(each, ast.ImportFrom):
            package = module.split(".")[: -each.level] if each.level else []
            for alias in each.names:
                yield ".".join(filter(None, (*package, each.module, alias.name)))


def strings(node):
    for each in ast.walk(node):
        if isinstance(each, ast.Constant) and (match := PATH.fullmatch(str(each.value))):
            yield match[1]


def depth(module):
    return DEPTH[module.split(".")[1].removeprefix("__init__")]


def upward_imports(sources):
    found = set()
    for module, text in sources.items():
        tree = ast.parse(text)
        named = {module_of(name, sources) for name in strings(tree)} - {"framework.__init__"}
        if module == TABLE_OF_NAMES:
            named = {name for name in named if not name.startswith("framework.interop.")}
        for target in named | {module_of(name, sources) for name in statements(module, tree)}:
            if target is not None and depth(target) < depth(module):
                found.add((module, target))
    return found


def without_type_checking(text):
    tree = ast.parse(text)
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    return tree


def a_cycle(sources):
    graph = {}
    for module, text in sources.items():
        targets = {module_of(x, sources) for x in statements(module, without_type_checking(text))}
        graph[module] = targets - {module}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_imports_point_down():
    assert upward_imports(read_sources()) == set()


def test_imports_form_no_cycle():
    assert a_cycle(read_sources()) is None


SMALL = dict.fromkeys(("framework.__init__", "framework.runtime.frame", "framework.base.view"), "")


@pytest.mark.parametrize(
    ("planted", "target"),
    [
        ("import framework.runtime.frame", "framework.runtime.frame"),
        ("from framework.runtime import frame", "framework.runtime.frame"),
        ("from ..runtime.frame import Frame", "framework.runtime.frame"),
        ("def late():\n    from framework.runtime.frame import Frame", "framework.runtime.frame"),
        ("if TYPE_CHECKING:\n    import framework.runtime.frame", "framework.runtime.frame"),
        ("resolve('framework.runtime.frame:Frame')", "framework.runtime.frame"),
        ("from framework import vjp", "framework.__init__"),
    ],
)
def test_a_planted_upward_import_is_found(planted, target):
    sources = SMALL | {"framework.base.view": planted}
    assert upward_imports(sources) == {("framework.base.view", target)}


def test_a_planted_cycle_is_found():
    sources = SMALL | {"framework.runtime.frame": "from framework.base.view import View"}
    assert a_cycle(sources) is None
    sources["framework.base.view"] = "def late():\n    from ..runtime import frame"
    assert set(a_cycle(sources)) == {"framework.base.view", "framework.runtime.frame"}


def test_importing_loads_no_compiler_and_no_tensor_library():
    heavy = {"codegen", "yaml", "numba", "llvmlite", "cupy", "torch", "paddle", "ml_dtypes"}
    loaded = python("-c", "import sys, framework; print(*sys.modules)").stdout.split()
    assert heavy.isdisjoint(loaded)


# Released manuals show these, so programs may use them.
SHOWN = {
    "framework": """
        scaled_dot_product_attention flash_attention flash_attn_qkvpacked flash_attn_unpadded
        flash_attn_varlen_qkvpacked memory_efficient_attention attention merge_attention
        variable_length_memory_efficient_attention write_kv_cache flashmask_attention
        sparse_attention fused_bias_dropout_residual_layer_norm fused_feedforward
        fused_multi_head_attention MetaTensor SDPBackend sdp_kernel sdpa_kernel explain infer_meta
        precision define dropout_key
        vjp seed get_num_threads set_num_threads register_with_transformers attn_bias nn patterns
        testing""",
    "framework.attn_bias": """
        AttentionBias LowerTriangularMask LowerTriangularMaskWithTensorBias BlockDiagonalMask
        BlockDiagonalCausalMask BlockDiagonalCausalWithOffsetPaddedKeysMask""",
    "framework.dtypes": "ACCUMULATOR",
    "framework.infermeta.checks": "rank agree one_float_dtype",
    "framework.infermeta.gradient": "like_inputs",
    "framework.nn": "FusedMultiHeadAttention FusedFeedForward",
    "framework.patterns": "from_mask from_scipy from_parts",
    "framework.testing": "opcheck assert_close",
    "framework.distributed": "ring_attention shard_sequence gather_sequence register_ring",
}


@pytest.mark.parametrize("place", SHOWN)
def test_names_that_a_released_manual_shows_stay_where_they_were(place):
    if place == "framework.distributed":
        pytest.importorskip("torch")
    holder = pkgutil.resolve_name(place)
    assert [name for name in SHOWN[place].split() if not hasattr(holder, name)] == []

"""Each cache format's error on real activations: `python -m benchmarks.cache_errors [--write]`."""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import framework
from benchmarks.models import SMOLLM
from benchmarks.report import replace_section
from framework.base.dtypes import FLOAT32, as_dtype
from framework.kernels.lowering.cache import full_scale
from framework.testing import relative_error

PAGE = Path(__file__).parents[1] / "docs/serving.md"
MODELS = {
    "SmolLM2": SMOLLM,
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
}
TEXT, TOKENS = " ".join(topics["objects"].split()), 512  # from Python's language reference
INT8_ROWS, FLOAT8 = ("int8", "row"), "float8_e4m3fn"
# The key's and the value's dtype, each with what shares a scale.
FORMATS = {
    "float16": [("float16", None)] * 2,
    "bfloat16": [("bfloat16", None)] * 2,
    "float16 keys; int8 values, a scale for each row": [("float16", None), INT8_ROWS],
    "int8, a scale for each row": [INT8_ROWS] * 2,
    "int8, for each head": [("int8", "head")] * 2,
    "int8, for each layer": [("int8", "layer")] * 2,
    "fp8, a scale for each row": [(FLOAT8, "row")] * 2,
    "fp8, for each head": [(FLOAT8, "head")] * 2,
    "fp8, no scale": [(FLOAT8, None)] * 2,
}


class Layer(NamedTuple):
    query: np.ndarray  # [1, tokens, heads, head size]
    key: np.ndarray
    value: np.ndarray
    causal: bool


def layers_of(name: str) -> list[Layer]:
    layers = []

    def noting(module: Any, *tensors: torch.Tensor, **options: Any) -> Any:
        layers.append(Layer(*(x.transpose(1, 2).numpy() for x in tensors[:3]), module.is_causal))
        return sdpa_attention_forward(module, *tensors, **options)

    transformers.AttentionInterface.register("noting", noting)
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation="noting", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        model(tokenizer(TEXT, max_length=TOKENS, truncation=True, return_tensors="pt").input_ids)
    return layers


def _pool(rows: np.ndarray, dtype: str, shared_by: str | None) -> tuple[np.ndarray, Any]:
    """One page, and its scale."""
    pool = np.empty(rows.shape, as_dtype(dtype))
    if shared_by in (None, "row"):
        return pool, shared_by and np.empty(rows.shape[:-1], FLOAT32)
    peak = np.abs(rows).max(axis=(0, 1, 3) if shared_by == "head" else None)
    return pool, peak / full_scale(pool.dtype)


def errors_of(layer: Layer) -> dict[str, float]:
    query, key, value, causal = layer
    expected, errors = framework.attention(query, key, value, causal=causal), {}
    for name, (of_key, of_value) in FORMATS.items():
        (keys, k_scale), (values, v_scale) = _pool(key, *of_key), _pool(value, *of_value)
        cache = {"block_table": [[0]], "kv_lens": [key.shape[1]]}
        cache |= {"k_scale": k_scale, "v_scale": v_scale}
        framework.write_kv_cache(keys, values, key, value, **cache)
        found = framework.attention(query, keys, values, causal=causal, **cache)
        errors[name] = relative_error(found, expected)
    return errors


def table(models: dict[str, list[Layer]]) -> str:
    columns = [[*map(errors_of, layers)] for layers in models.values()]
    lines = [f"| Format | {' | '.join(models)} |", "|---|" + "--:|" * len(models)]
    for name in FORMATS:
        errors = ([layer[name] for layer in column] for column in columns)
        cells = (f"{max(each):.2%} ({statistics.median(each):.2%})" for each in errors)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/serving.md")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(text := table({label: layers_of(name) for label, name in MODELS.items()}))
    if options.write:
        replace_section(PAGE, "cache errors", text)


if __name__ == "__main__":
    main()

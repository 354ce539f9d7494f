"""Seeded random cases over every op, to find what the tables miss."""

import math
import random
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from benchmarks.dense import Dense
from benchmarks.others import Block, Bookkeeping, Ragged, Sparse
from benchmarks.tables import Row

_MOST_FLOPS = 1.5e10  # keeps a few hundred cases to minutes
_MOST_ELEMENTS = 3e7
_SIZES = (8, 16, 32, 40, 64, 64, 64, 80, 96, 128, 128, 192, 256, 512)


def _spread(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _dense(rng: random.Random, setting: dict[str, Any]) -> Dense | None:
    batch, key_heads = _spread(rng, 1, 32), _spread(rng, 1, 16)
    heads, size, keys = (
        key_heads * rng.choice([1, 1, 1, 2, 4, 7]),
        rng.choice(_SIZES),
        _spread(rng, 1, 16384),
    )
    queries = rng.choice(
        [keys, keys, keys, 1, min(keys, _spread(rng, 2, 16)), _spread(rng, 1, keys)]
    )
    pattern = rng.choice([None, None, None, "padding", "padding", "window", "documents", "bias"])
    square = queries == keys
    options: dict[str, Any] = {"pattern": pattern, "sharpness": rng.choice([1, 1, 1, 12])}
    options["layout"] = rng.choice(["length first", "heads first"])
    ops = ["scaled_dot_product_attention", "attention"]
    if pattern is None:
        options["causal"] = square and rng.random() < 0.5
        options["dropout"] = 0.1 * (setting["backward"] and rng.random() < 0.3)
        ops += ["flash_attention"] + ["flash_attn_qkvpacked"] * square
        if queries <= 16 and not (options["causal"] or setting["backward"]) and rng.random() < 0.4:
            options["layout"], keys = "paged", -(-keys // 16) * 16
    else:
        ops.append("memory_efficient_attention")
        others = {
            "padding": ["argument"],
            "window": ["argument"],
            "documents": ["flashmask"] * square,
        }
        options["given_as"] = rng.choice(
            ["bool", "-inf", "lowest", "-10000", *others.get(pattern, [])]
        )
    scores = batch * heads * queries * keys
    if scores * max(size, 32) * (14 if setting["backward"] else 4) > _MOST_FLOPS:
        return None
    if (
        max(
            batch * key_heads * keys * size,
            scores * (pattern == "bias" or bool(options.get("dropout"))),
        )
        > _MOST_ELEMENTS
    ):
        return None
    return Dense(
        batch, queries, keys, heads, key_heads, size, op=rng.choice(ops), **options, **setting
    )


def _other(rng: random.Random, setting: dict[str, Any]) -> Any:
    batch, length, heads = _spread(rng, 1, 32), _spread(rng, 1, 2048), _spread(rng, 1, 16)
    size, cost = rng.choice(_SIZES[:-2]), 14 if setting["backward"] else 4
    width, rows = heads * size, batch * length
    kind = rng.choice([Ragged, Ragged, Sparse, Block, Block, Bookkeeping])
    if kind is Ragged and rows * length * width * cost < _MOST_FLOPS:
        ops = [
            "flash_attn_unpadded",
            "flash_attn_varlen_qkvpacked",
            "variable_length_memory_efficient_attention",
        ]
        return Ragged(
            batch,
            _spread(rng, 1, length),
            length,
            heads,
            size,
            rng.random() < 0.5,
            rng.choice(ops),
            **setting,
        )
    if kind is Sparse and length >= 64 and length**2 * width * cost < _MOST_FLOPS:
        return Sparse(length, _spread(rng, 1, length // 16), heads, size, **setting)
    if kind is Block and rows * width * (4 * width + length) * cost < _MOST_FLOPS / 4:
        ops = [
            "fused_multi_head_attention",
            "fused_feedforward",
            "fused_bias_dropout_residual_layer_norm",
        ]
        return Block(batch, length, heads, size, rng.choice(ops), **setting)
    if kind is Bookkeeping and rows * width < _MOST_ELEMENTS / 4:
        op = "merge_attention" if setting["backward"] or rng.random() < 0.5 else "write_kv_cache"
        return Bookkeeping(batch, length, heads, size, op, **setting)
    return None


def draw(seed: int, count: int) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it runs on one thread."""
    rng = random.Random(seed)
    while count:
        setting = {
            "dtype": rng.choice(
                ["float32", "float32", "float32", "bfloat16", "float16", "float64"]
            ),
            "backward": rng.random() < 0.3,
            "tensors": rng.random() < 0.3,
        }
        case = (_dense if rng.random() < 0.75 else _other)(rng, setting)
        if case is not None:
            count -= 1
            changed = [
                f.name
                if (value := getattr(case, f.name)) is True
                else value
                if isinstance(value, str)
                else f"{f.name} {value}"
                for f in fields(case)
                if isinstance(f.default, bool | str | float | type(None)) or f.name == "sharpness"
                if getattr(case, f.name) != f.default
            ]
            one_thread = rng.random() < 0.25
            work = ", ".join([type(case).__name__.lower(), *changed, *["1 thread"] * one_thread])
            yield Row(work, case, 1), one_thread

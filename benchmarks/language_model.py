"""Whole models through the fused ops: SmolLM2 as the example runs it, and a small encoder."""

import functools
import itertools
import runpy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import framework
from benchmarks import llama_cpp
from benchmarks.arrays import Setting, normal, to_host
from benchmarks.models import SMOLLM
from benchmarks.peers import session_of
from benchmarks.tables import Row
from benchmarks.timing import Contender, Race

_EXAMPLE = Path(__file__).parents[1] / "examples/generate.py"
_TEXT = "Attention weighs every earlier token by how well its key matches the query. "
_STEPS = 32  # the lengths that our calls go through, since users seldom repeat one


@functools.lru_cache(maxsize=1)
def _models(dtype: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=getattr(torch, dtype))
    return runpy.run_path(str(_EXAMPLE))["Llama"](dtype), theirs


@dataclass(frozen=True)
class Decoder(Setting):
    """Up to the next token's logits: from a prompt, or from one token after a cached prompt."""

    prompt: int
    decodes: bool
    peer: str
    batch: int = 1

    def __str__(self) -> str:
        return f"{self.batch} x {'1 after ' * self.decodes}{self.prompt} tokens"

    def _tokens(self) -> list[int]:
        text = _models(self.dtype)[0].tokenizer.encode(_TEXT * self.prompt).ids
        return text[: self.prompt + self.decodes]

    def _ours(self, batch: int) -> Contender:
        model, tokens = _models(self.dtype)[0], np.tile(self._tokens(), (batch, 1))
        caches = model.new_caches(batch, self.prompt + _STEPS)
        lengths = itertools.cycle(range(self.prompt, self.prompt + _STEPS))
        if self.decodes:
            model.logits(tokens[:, :-1], caches)

        def call() -> np.ndarray:
            if self.decodes:
                return model.logits(tokens[:, -1:], caches, next(lengths))
            return model.logits(np.resize(tokens, (batch, next(lengths))), caches)

        return Contender(call, lambda out: [out[0]])

    @torch.inference_mode()
    def _transformers(self) -> Contender:
        model, tokens, cache = _models(self.dtype)[1], torch.tensor([self._tokens()]), None
        if self.decodes:
            tokens, cache = tokens[:, -1:], model(tokens[:, :-1], logits_to_keep=1).past_key_values

        @torch.inference_mode()
        def call() -> torch.Tensor:
            logits = model(tokens, past_key_values=cache, logits_to_keep=1).logits
            if cache is not None:
                cache.crop(-1)
            return logits

        return Contender(call, lambda out: [to_host(out[0, 0])])

    def race(self) -> Race:
        theirs = self._transformers()
        if self.peer == "llama.cpp":
            work = (self.prompt, _STEPS) if self.decodes else (0, self.prompt)
            peers = llama_cpp.contenders(SMOLLM, self.dtype, *work)
        else:
            peers = {self.peer: theirs if self.peer == "transformers" else self._ours(1)}
        expected = lambda: theirs.read(theirs.call())  # noqa: E731
        return self.race_of(self._ours(self.batch), peers, expected=expected)


@dataclass(frozen=True)
class Encoder(Setting):
    """MiniLM's layers with random weights, against the fused nodes of ONNX Runtime's optimiser."""

    batch: int
    length: int
    layers: int = 6
    heads: int = 12
    width: int = 384

    def __str__(self) -> str:
        return f"{self.batch} x {self.length} tokens"

    def _weights(self) -> dict[str, list[np.ndarray]]:
        width, seeds = self.width, itertools.count(1)
        shapes = {"qkv": (width, 3 * width), "linear": (width, width)}
        shapes |= {"ffn1": (width, 4 * width), "ffn2": (4 * width, width)}

        def each(shape: tuple[int, ...], scale: float) -> list[np.ndarray]:
            return [normal(shape, self.dtype, next(seeds), scale) for _ in range(self.layers)]

        found = {}
        for name, shape in shapes.items():
            found[f"{name}_weights"] = each(shape, shape[0] ** -0.5)
            found[f"{name}_biases"] = each(shape[1:], 0.1)
        for name in ("ln", "ffn_ln"):
            found[f"{name}_scales"] = [1 + scale for scale in each((width,), 0.1)]
            found[f"{name}_biases"] = each((width,), 0.1)
        return found

    def _nodes(self, n: int) -> Iterator[Any]:
        from onnx import helper

        def node(op: str, inputs: str, output: str, **attributes: Any) -> Any:
            names = [f"{name}{n}" for name in inputs.split()]
            domain = "" if op == "MatMul" else "com.microsoft"
            return helper.make_node(op, names, [output], domain=domain, **attributes)

        norm = functools.partial(node, "SkipLayerNormalization", epsilon=1e-5)
        yield node("Attention", "x qkv_weights qkv_biases", f"context{n}", num_heads=self.heads)
        yield node("MatMul", "context linear_weights", f"mixed{n}")
        yield norm("mixed x ln_scales ln_biases linear_biases", f"y{n}")
        yield node("MatMul", "y ffn1_weights", f"hidden{n}")
        yield node("BiasGelu", "hidden ffn1_biases", f"active{n}")
        yield node("MatMul", "active ffn2_weights", f"fed{n}")
        yield norm("fed y ffn_ln_scales ffn_ln_biases ffn2_biases", f"x{n + 1}")

    def _onnx_runtime(self, x: np.ndarray, weights: dict[str, list[np.ndarray]]) -> Contender:
        from onnx import TensorProto, helper, numpy_helper

        first, last = (
            helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, x.shape)
            for n in (0, self.layers)
        )
        constants = [
            numpy_helper.from_array(array, f"{name}{n}")
            for name, arrays in weights.items()
            for n, array in enumerate(arrays)
        ]
        nodes = [node for n in range(self.layers) for node in self._nodes(n)]
        session = session_of(helper.make_graph(nodes, "encoder", [first], [last], constants), False)
        return Contender(lambda: session.run(None, {"x0": x}), list)

    def race(self) -> Race:
        x, weights = normal((self.batch, self.length, self.width), self.dtype, 0), self._weights()
        by_head = [w.reshape(self.width, 3, self.heads, -1) for w in weights["qkv_weights"]]
        ours = functools.partial(
            framework.fused_multi_transformer,
            x,
            **weights | {"qkv_weights": by_head},
            trans_qkvw=False,
            pre_layer_norm=False,
            attn_mask=np.ones((self.batch, 1, 1, self.length), bool),
        )
        flops = 2.0 * x.size * self.layers * (12 * self.width + 2 * self.length)
        peers = {"ONNX Runtime": self._onnx_runtime(x, weights)}
        return self.race_of(Contender(ours, lambda out: [out]), peers, flops=flops)


def rows() -> Iterator[Row]:
    if not (has_llama := llama_cpp.is_installed()):
        print("Leaving out llama.cpp: `make peers` installs it.", file=sys.stderr)
    for dtype in ("float32", "bfloat16"):
        for work, sizes, target in (("token", (128, True), 3), ("prompt", (512, False), 2)):
            yield Row(f"{work}, {dtype}", Decoder(*sizes, "transformers", dtype=dtype), target)
            if has_llama:
                yield Row(f"{work}, {dtype}", Decoder(*sizes, "llama.cpp", dtype=dtype), 1)
        yield Row(f"four tokens, {dtype}", Decoder(128, True, "one token", 4, dtype=dtype), 0.67)
    yield Row("encoder", Encoder(16, 128), 1.1)

"""What `precision("high")` does to real models, against "highest". Nothing is timed."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import framework
from benchmarks.models import SMOLLM
from framework.base.dtypes import FLOAT32
from framework.kernels.cpu.attention.records import BLOCK
from framework.kernels.cpu.matmul.int16_launch import MOST_ERROR
from framework.kernels.cpu.matmul.rounding import ERROR_PER_STEPS, FINE, NORM
from framework.testing import relative_error

_MODELS = {
    "SmolLM2-135M": SMOLLM,
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
}
_TEXT, _TOKENS = Path(__file__).parents[1] / "docs/architecture.md", 384
_WIDTH, _HEADS, _LAYERS, _BATCH, _LENGTH, _STEPS = 128, 2, 2, 4, 128, 200
_LEVELS = ("high", "highest")


def _at_each_level(function: Callable[..., Any], *args: Any) -> list[Any]:
    return [framework.precision(level)(function)(*args) for level in _LEVELS]


def _coarsest_steps(rows: np.ndarray) -> np.ndarray:
    """`[head, tile]`, from `[1, length, heads, size]`."""
    steps = np.maximum(np.linalg.norm(rows, axis=-1) / NORM, abs(rows).max(-1) / FINE)
    return steps.reshape(-1, BLOCK, rows.shape[2]).max(1).T


def _attention_figures(query: np.ndarray, key: np.ndarray, value: np.ndarray, causal: bool) -> Any:
    """The share of tiles with no float32 score, the output's error, and the gradients' largest."""
    queries = _coarsest_steps(query * query.shape[3] ** -0.5)
    keys = _coarsest_steps(key).repeat(query.shape[2] // key.shape[2], 0)
    is_fine = queries[:, :, None] * keys[:, None] * ERROR_PER_STEPS <= MOST_ERROR[FLOAT32]
    is_seen = np.tri(*is_fine.shape[1:], 0 if causal else _TOKENS, bool)
    grad = np.random.default_rng(0).standard_normal(query.shape, FLOAT32)

    def results() -> list[np.ndarray]:
        out, pullback = framework.vjp(framework.attention, query, key, value, causal=causal)
        return [out, *pullback(grad).values()]

    out, *grads = map(relative_error, *_at_each_level(results))
    return is_fine[:, is_seen].mean(), out, max(grads)


def _product_figures(x: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """The share of results that are not float32's own, to the bit, and their error."""
    high, exact = _at_each_level(framework.fused_linear, x, weight)
    return (high != exact).reshape(-1, BLOCK).any(1).mean(), relative_error(high, exact)


def _tokens(name: str) -> torch.Tensor:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"return_tensors": "pt", "truncation": True, "max_length": _TOKENS}
    return tokenizer(_TEXT.read_text("utf-8"), **options).input_ids


@torch.no_grad()
def _model_row(label: str, name: str) -> str:
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    attentions, products, theirs = [], [], functional.scaled_dot_product_attention

    def attend(*qkv: torch.Tensor, **options: Any) -> torch.Tensor:
        arrays = (x.transpose(1, 2).numpy() for x in qkv)
        attentions.append(_attention_figures(*arrays, options["is_causal"]))
        return theirs(*qkv, **options)

    def multiply(layer: Any, inputs: tuple[torch.Tensor]) -> None:
        weight = layer.weight.T if isinstance(layer, torch.nn.Linear) else layer.weight
        if inputs[0].ndim == 3:  # BERT's pooler has one row
            products.append(_product_figures(inputs[0].numpy(), weight.detach().numpy()))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            layer.register_forward_pre_hook(multiply)
    with mock.patch.object(functional, "scaled_dot_product_attention", attend):
        model(_tokens(name))
    cells = [label]
    for shares, *errors in (zip(*figures, strict=True) for figures in (attentions, products)):
        cells += [f"{statistics.mean(shares):.1%}", *(f"{max(each):.1e}" for each in errors)]
    return f"| {' | '.join(cells)} |"


@contextlib.contextmanager
def _our_linear_layers() -> Iterator[None]:
    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return framework.fused_linear(x, weight, bias, transpose_weight=True)

    with mock.patch.object(functional, "linear", linear):
        yield


@torch.no_grad()
def _perplexities() -> list[float]:
    import transformers

    framework.register_with_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM, dtype=torch.float32, attn_implementation="framework"
    )
    tokens = _tokens(SMOLLM)
    with _our_linear_layers():
        return _at_each_level(lambda: math.exp(model(tokens, labels=tokens).loss))


class _Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out, self.up, self.down = (
            torch.nn.Linear(_WIDTH * m, _WIDTH * n) for m, n in ((1, 3), (1, 1), (1, 2), (2, 1))
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(functional.rms_norm(x, (_WIDTH,))).unflatten(2, (3, _HEADS, -1))
        x = x + self.out(framework.attention(*qkv.unbind(2), causal=True).flatten(2))
        return x + self.down(functional.gelu(self.up(functional.rms_norm(x, (_WIDTH,)))))


def _trained_loss() -> float:
    """The mean over the last tenth of the steps, of a model that predicts the text's next byte."""
    torch.manual_seed(0)
    text, losses = torch.tensor(list(_TEXT.read_bytes())), []
    layers = (_Layer() for _ in range(_LAYERS))
    model = torch.nn.Sequential(*layers, torch.nn.Linear(_WIDTH, 256))
    bytes_, places = (torch.nn.Embedding(count, _WIDTH) for count in (256, _LENGTH))
    parameters = itertools.chain(*(each.parameters() for each in (model, bytes_, places)))
    optimiser = torch.optim.Adam(parameters, 2e-3)
    for starts in torch.randint(len(text) - _LENGTH, (_STEPS, _BATCH, 1)):
        batch = text[starts + torch.arange(_LENGTH + 1)]
        with _our_linear_layers():
            logits = model(bytes_(batch[:, :-1]) + places.weight)
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return statistics.mean(losses[-_STEPS // 10 :])


def measured() -> str:
    """As Markdown."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (high, exact), losses = _perplexities(), _at_each_level(_trained_loss)
    lines = [
        "| Model | Tiles of scores wholly on int16 | Attention | Its gradients "
        "| Linear layers' results on int16 | Linear layers |",
        "|---|--:|--:|--:|--:|--:|",
        *itertools.starmap(_model_row, _MODELS.items()),
        "",
        '| With attention and every linear layer ours | "highest" | "high" | Change |',
        "|---|--:|--:|--:|",
        f"| SmolLM2's perplexity | {exact:.4f} | {high:.4f} | {high / exact - 1:+.4%} |",
        f"| A {_LAYERS}-layer model's loss after {_STEPS} steps | {losses[1]:.4f} "
        f"| {losses[0]:.4f} | {losses[0] / losses[1] - 1:+.4%} |",
    ]
    return "\n".join(lines)

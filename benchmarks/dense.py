"""Cases whose peers are masked or causal attention."""

import functools
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from runpy import run_path
from typing import Any

import ml_dtypes
import numpy as np
import torch

import framework
from benchmarks import peers
from benchmarks.arrays import Setting, normal
from benchmarks.timing import Contender, Race
from framework.kernels.cuda.host import switches

_SMALL_ENOUGH_FOR_QUADRATIC_PEERS = 2**28  # scores
_PAGE_SIZE = 16
_REACH = 128
_UNPROVEN = os.environ.get(switches.UNPROVEN, "0")
_HOPPER = os.environ.get("FRAMEWORK_HOPPER", "1")


@functools.cache
def variant(name: str) -> Any:
    """One of the example variants, generated afresh."""
    from codegen.emit_python import emit_module
    from codegen.parse import parse

    ops = parse(Path(__file__).parents[1] / f"examples/variants/{name}.yaml")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ops.py").write_text(emit_module(ops, name), "utf-8")
        return run_path(str(Path(folder, "ops.py")), run_name=name)[ops[0].name]


@dataclass(frozen=True)
class Shaped(Setting):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    causal: bool = False

    def __str__(self) -> str:
        return (
            f"{self.batch}, {self.queries}, {self.keys}, {self.heads}/{self.key_heads}, {self.size}"
        )


@dataclass(frozen=True)
class Dense(Shaped):
    pattern: str | None = None  # padding, window, documents, prefix, bias or relative
    # How our op gets the pattern: as a mask of bool, -inf, lowest or -10000; or by argument,
    # flashmask or variant.
    given_as: str = "bool"
    op: str = "scaled_dot_product_attention"
    dropout: float = 0.0
    layout: str = "length first"  # or heads first, or paged
    sharpness: float = 1  # multiplies the queries
    against: str = "all"  # or PyTorch, or flex: which peers are ranked
    portable: bool = False  # whether to turn the Hopper kernels off
    unproven: bool = False  # whether to allow the GPU kernels that are off by default
    round_trip: bool = False  # whether PyTorch too starts and ends with NumPy arrays

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        """About 40% of the keys."""
        return np.maximum(1, np.linspace(0.7, 0.1, self.batch + 2)[1:-1] * self.keys).astype(
            np.int32
        )

    @functools.cached_property
    def _documents(self) -> np.ndarray:
        cuts = np.sort(np.random.default_rng(1).integers(0, self.keys, 7))
        return np.tile(np.searchsorted(cuts, np.arange(self.keys), side="right"), (self.batch, 1))

    def _keep(self, convert: Any) -> Any:
        """The pattern as a function of index arrays, NumPy's or PyTorch's."""
        lengths, documents = convert(self._lengths), convert(self._documents)
        shift = self.keys - self.queries
        return {
            "padding": lambda b, h, i, j: j < lengths[b],
            "window": lambda b, h, i, j: (j <= i + shift) & (j > i + shift - 256),
            "documents": lambda b, h, i, j: documents[0, i + shift] == documents[0, j],
            "prefix": lambda b, h, i, j: (j <= i + shift) | (j < lengths[b]),
        }.get(self.pattern)

    def _mask(self) -> np.ndarray | None:
        b, h, i, j = np.ogrid[: self.batch, : self.heads, : self.queries, : self.keys]
        if self.pattern == "bias":
            return normal((1, self.heads, self.queries, self.keys), self.dtype, 5)
        if self.pattern == "relative":
            return self._bias_table[h, np.clip(j - i, -_REACH, _REACH) + _REACH]
        if self.pattern is None:
            return None
        keep = self._keep(np.asarray)(b, h, i, j)
        lows = {"-inf": -np.inf, "lowest": ml_dtypes.finfo(self.dtype).min, "-10000": -1e4}
        if self.given_as not in lows:
            return keep
        return np.where(keep, 0, float(lows[self.given_as])).astype(self.dtype)

    @property
    def _bias_table(self) -> np.ndarray:
        return normal((self.heads, 2 * _REACH + 1), self.dtype, 6)

    def _our_call(self, mask: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        if self.given_as == "variant":
            name, options = {
                "relative": ("relative_bias", {"bias": self._bias_table}),
                "prefix": ("prefix_lm", {"prefix_length": self._lengths}),
                "documents": ("document_mask", {"document": self._documents}),
            }[self.pattern]
            return variant(name), options
        if self.given_as == "flashmask":
            row = self._documents[0]
            ends = [np.searchsorted(row, row, side=side) for side in ("right", "left")]
            return framework.flashmask_attention, {
                "startend_row_indices": np.stack(ends, 1)[None, None]
            }
        if self.given_as == "argument":
            by_argument = (
                {"window": (255, 0)} if self.pattern == "window" else {"kv_lens": self._lengths}
            )
            return framework.attention, by_argument
        names = {
            "scaled_dot_product_attention": ("attn_mask", "is_causal", "dropout_p"),
            "attention": ("mask", "causal", "dropout_p"),
            "flash_attention": (None, "causal", "dropout"),
            "flash_attn_qkvpacked": (None, "causal", "dropout"),
            "memory_efficient_attention": ("attn_bias", None, "p"),
        }[self.op]
        values = (mask, self.causal or None, self.dropout or None)
        return getattr(framework, self.op), {
            n: v for n, v in zip(names, values, strict=True) if v is not None
        }

    def _ours(
        self, inputs: list[np.ndarray], grad: np.ndarray, mask: np.ndarray | None
    ) -> Contender:
        op, options = self._our_call(mask)
        arrays = [x.swapaxes(1, 2) for x in (*inputs, grad)]
        q, k, v, grad = (
            arrays if self.layout == "heads first" else map(np.ascontiguousarray, arrays)
        )
        if self.layout == "paged":
            pages = self.batch * self.keys // _PAGE_SIZE
            order = np.random.default_rng(2).permutation(pages)
            k, v = (x.reshape(pages, _PAGE_SIZE, *x.shape[2:])[np.argsort(order)] for x in (k, v))
            op, options = framework.attention, {"block_table": order.reshape(self.batch, -1)}
            options["kv_lens"] = np.full(self.batch, self.keys)
        if op is not framework.flash_attn_qkvpacked:
            return self.our_contender(op, {"query": q, "key": k, "value": v}, grad, **options)
        groups = q.reshape(*q.shape[:2], -1, *k.shape[2:])
        qkv = np.concatenate([groups, k[:, :, None], v[:, :, None]], axis=2)
        packed = self.our_contender(op, {"qkv": qkv}, grad, **options)

        def read(result: Any) -> list[np.ndarray]:
            out, *grads = packed.read(result)
            return [
                out,
                *(
                    x
                    for g in grads
                    for x in (g[:, :, :-2].reshape(q.shape), g[:, :, -2], g[:, :, -1])
                ),
            ]

        return packed._replace(read=read)

    def _pytorch(
        self, inputs: list[np.ndarray], grad: np.ndarray, mask: Any
    ) -> dict[str, Contender]:
        grouped, mask = self.heads != self.key_heads, None if mask is None else self.torch(mask)
        attend = functools.partial(
            peers.sdpa,
            attn_mask=mask,
            dropout_p=self.dropout,
            is_causal=self.causal,
            enable_gqa=grouped,
        )
        plain = self.torch_contender(attend, inputs, grad, peers.length_first)
        if self.round_trip:
            plain = plain._replace(call=lambda: attend(*map(torch.from_numpy, inputs)).numpy())
        found = {"PyTorch": plain}
        if (
            grouped
            and self.queries == 1
            and not self.causal
            and (mask is None or mask.shape[1] == 1)
        ):

            def stacked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
                return attend(q.view(self.batch, self.key_heads, -1, self.size), k, v).reshape(
                    q.shape
                )

            found["PyTorch, group as rows"] = self.torch_contender(
                stacked, inputs, grad, peers.length_first
            )
        return found

    def _flex(self, inputs: list[np.ndarray], grad: np.ndarray) -> dict[str, Contender]:
        table = self.torch(self._bias_table)

        def relative(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            return score + table[h, torch.clamp(j - i, -_REACH, _REACH) + _REACH]

        score = relative if self.pattern == "relative" else None
        return {"FlexAttention": peers.flex(self, inputs, grad, self._keep(self.torch), score)}

    def race(self) -> Race:
        os.environ["FRAMEWORK_HOPPER"] = "0" if self.portable else _HOPPER
        os.environ[switches.UNPROVEN] = "1" if self.unproven else _UNPROVEN
        query_shape = (self.batch, self.heads, self.queries, self.size)
        key_shape = (self.batch, self.key_heads, self.keys, self.size)
        inputs = [
            normal(query_shape, self.dtype, 1, self.sharpness),
            *(normal(key_shape, self.dtype, s) for s in (2, 3)),
        ]
        grad, mask = normal(query_shape, self.dtype, 4), self._mask()
        scores = self.batch * self.heads * self.queries * self.keys
        rivals, unranked = self._pytorch(inputs, grad, mask), {}
        if self.against == "flex":
            rivals = self._flex(inputs, grad)
        elif self.device == "cuda":
            calls, rivals = rivals, {}
            for label, contender in calls.items():
                for name, backend in peers.CUDA_BACKENDS.items():
                    ranked = rivals if self.against in ("all", name) else unranked
                    name += label.removeprefix("PyTorch")
                    ranked[name] = peers.on_backend(contender, backend, self.backward)
                    if self.backward:
                        unranked[f"{name}, not deterministic"] = peers.on_backend(
                            contender, backend, False
                        )
            if self.against == "all" and not self.backward:
                # Choosing a backend costs host time, and float64 has only PyTorch's own choice.
                rivals |= calls
        elif (
            self.against == "all"
            and not (self.backward or self.dropout)
            and scores <= _SMALL_ENOUGH_FOR_QUADRATIC_PEERS
        ):
            rivals |= peers.onnx_runtime(inputs, mask, self.causal) | peers.paddle_math(
                inputs, mask, self.causal
            )

        share = (1 + 1 / self.keys) / 2 if self.causal else 1
        if self._keep(np.asarray) is not None:
            share = np.mean(mask if mask.dtype == bool else mask == 0)
        race = self.race_of(
            self._ours(inputs, grad, mask),
            rivals,
            flops=4 * scores * share * self.size * (3.5 if self.backward else 1),
            bytes_read=2 * inputs[1].nbytes if self.queries <= 16 else 0,
            least=0.05 * self.sharpness,
            unranked=unranked,
        )
        if self.dropout:
            _check_against_math(race, replace(self, tensors=False)._ours(inputs, grad, mask))
        return race


def _check_against_math(race: Race, ours: Contender) -> None:
    """A peer draws another dropout mask, so our own math backend is the witness."""

    def seeded(backend: list[str]) -> list[np.ndarray]:
        framework.seed(0)
        with framework.sdpa_kernel(backend):
            return ours.read(ours.call())

    race.peers = {name: peer._replace(read=None) for name, peer in race.peers.items()}
    race.ours = race.ours._replace(read=lambda _: seeded(["flash", "mem_efficient"]))
    race.expected = lambda: seeded(["math"])

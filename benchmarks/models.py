"""Whole models in transformers, with our attention against `sdpa`."""

from dataclasses import dataclass

import numpy as np
import torch

import framework
from benchmarks.arrays import Setting, to_host
from benchmarks.timing import Contender, Race

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Model(Setting):
    name: str
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.length} tokens"

    def race(self) -> Race:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        framework.register_with_transformers()
        tokens = self.torch(
            np.random.default_rng(0).integers(1000, 20000, (self.batch, self.length))
        )
        present = (
            np.arange(self.length) < np.linspace(self.length, self.length / 8, self.batch)[:, None]
        )
        mask = self.torch(present.astype(np.int64))
        model = transformers.AutoModel.from_pretrained(self.name, dtype=getattr(torch, self.dtype))
        model.to(self.device)

        def contender(implementation: str) -> Contender:
            @torch.inference_mode()
            def call() -> torch.Tensor:
                if model.config._attn_implementation != implementation:
                    model.set_attn_implementation(implementation)
                return model(tokens, attention_mask=mask).last_hidden_state

            return Contender(call, lambda out: [to_host(out)[present]])

        return self.race_of(contender("framework"), {"sdpa": contender("sdpa")})

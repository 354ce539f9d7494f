"""transformers' continuous batching, with our attention against `sdpa`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

import framework
from benchmarks.arrays import Setting
from benchmarks.models import SMOLLM
from benchmarks.tables import Row
from benchmarks.timing import Contender, Race

_PAGE = 64
_TEXT = "A server takes requests as they come, and gives each a token at every step. "


@dataclass(frozen=True)
class GenerateBatch(Setting):
    name: str
    prompts: int
    longest: int
    steps: int

    def __str__(self) -> str:
        return f"{self.prompts} prompts of up to {self.longest} tokens, {self.steps} new"

    def race(self) -> Race:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        framework.register_with_transformers()
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.name, dtype=getattr(torch, self.dtype)
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        lengths = np.linspace(self.longest, self.longest / 8, self.prompts).astype(int)
        prompts = [
            tokenizer(f"Note {number}. {_TEXT * length}").input_ids[:length]
            for number, length in enumerate(lengths)
        ]
        greedy = transformers.GenerationConfig(
            max_new_tokens=self.steps, do_sample=False, eos_token_id=-1
        )
        blocks = 2 * self.prompts * ((self.longest + self.steps) // _PAGE + 1)

        def contender(implementation: str) -> Contender:
            def call() -> list[list[int]]:
                model.set_attn_implementation(implementation)
                limits = transformers.ContinuousBatchingConfig(
                    page_size=_PAGE, num_blocks=blocks, max_batch_tokens=256
                )
                results = model.generate_batch(prompts, greedy, limits, progress_bar=False)
                return [result.generated_tokens for result in results.values()]

            # Small numbers, so that one token that differs is far outside the tolerance.
            return Contender(call, lambda tokens: [np.array(tokens, np.float32) % 251])

        return self.race_of(contender("framework"), {"sdpa": contender("sdpa")})


def rows() -> Iterator[Row]:
    yield Row("SmolLM2", GenerateBatch(SMOLLM, prompts=8, longest=384, steps=16), 1)

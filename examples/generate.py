"""Greedy text generation with SmolLM2, in plain array code around a batched, paged KV cache.

pip install ".[examples]"
python examples/generate.py "What is the capital of France?" "Name three fruits."
"""

import argparse
import importlib
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  teaches NumPy the bfloat16 that the weights are stored in
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import framework

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16


class PagedCache:
    """A pool of pages for each layer. Sequences take pages as they grow."""

    def __init__(self, xp, layers, key_heads, head_size, capacities):
        pages = [-(-capacity // PAGE_SIZE) for capacity in capacities]
        self.pools = xp.empty((layers, 2, sum(pages), PAGE_SIZE, key_heads, head_size), np.float32)
        self.free = list(range(sum(pages)))
        self.table = np.full((len(pages), max(pages)), -1)
        self.lengths = np.zeros(len(pages), int)

    def grow(self, sequences, counts):
        self.lengths[sequences] += counts
        for sequence in sequences:
            used = self.table[sequence, : -(-self.lengths[sequence] // PAGE_SIZE)]
            for slot in np.flatnonzero(used < 0):
                used[slot] = self.free.pop()


class Llama:
    def __init__(self, name=MODEL, xp=np):
        self.xp = xp
        self.config = config = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
        weights = load_file(hf_hub_download(name, "model.safetensors"))
        self.weights = {key: xp.asarray(w.astype(np.float32)) for key, w in weights.items()}
        self.tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.frequencies = config["rope_theta"] ** -(
            np.arange(0, self.head_size, 2) / self.head_size
        )

    def linear(self, x, name):
        weight = self.weights[f"model.{name}.weight"]
        return (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], -1)

    def norm(self, x, name):
        variance = (x * x).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"]
        return x / self.xp.sqrt(variance) * self.weights[f"model.{name}.weight"]

    def rotate(self, x, cos, sin):
        low, high = x[..., : self.head_size // 2], x[..., self.head_size // 2 :]
        return self.xp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    def next_tokens(self, new_tokens, sequences, cache):
        """Feed each of `sequences` its new tokens, which are padded on the left to one length."""
        xp, counts = self.xp, [len(tokens) for tokens in new_tokens]
        tokens = np.array([[0] * (max(counts) - len(row)) + row for row in new_tokens])
        cache.grow(sequences, counts)
        table, lengths = cache.table[sequences], cache.lengths[sequences]
        positions = lengths[:, None] + np.arange(-tokens.shape[1], 0)
        angles = positions[:, :, None, None] * self.frequencies
        cos, sin = (xp.asarray(f(angles), np.float32) for f in (np.cos, np.sin))

        x = self.weights["model.embed_tokens.weight"][xp.asarray(tokens)]
        for number, (keys, values) in enumerate(cache.pools):
            layer = f"layers.{number}"
            h = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (
                self.linear(h, f"{layer}.self_attn.{name}_proj").reshape(
                    *tokens.shape, -1, self.head_size
                )
                for name in "qkv"
            )
            q, k = self.rotate(q, cos, sin), self.rotate(k, cos, sin)
            framework.write_kv_cache(keys, values, k, v, table, lengths, counts)
            h = framework.attention(
                q, keys, values, block_table=table, kv_lens=lengths, causal=True
            )
            x = x + self.linear(h.reshape(x.shape), f"{layer}.self_attn.o_proj")

            h = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(h, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self.linear(gate * (1 + xp.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
        return self.linear(self.norm(x[:, -1], "norm"), "embed_tokens").argmax(axis=1).tolist()

    def encode(self, question):
        chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        return self.tokenizer.encode(chat).ids

    def generate(self, prompts, most_tokens):
        """Each prompt's continuation, as token numbers. A finished sequence leaves the batch."""
        config, capacities = self.config, [len(prompt) + most_tokens for prompt in prompts]
        layers, key_heads = config["num_hidden_layers"], config["num_key_value_heads"]
        cache = PagedCache(self.xp, layers, key_heads, self.head_size, capacities)
        answers, pending = [[] for _ in prompts], dict(enumerate(prompts))
        for _ in range(most_tokens):
            chosen = self.next_tokens(list(pending.values()), list(pending), cache)
            for sequence, token in zip(list(pending), chosen, strict=True):
                answers[sequence].append(token)
                pending[sequence] = [token]
                if token == config["eos_token_id"]:
                    del pending[sequence]
            if not pending:
                break
        return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "questions", nargs="*", default=["What is attention?", "Name three fruits."]
    )
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate for each")
    parser.add_argument("--arrays", choices=["numpy", "cupy"], default="numpy")
    options = parser.parse_args()
    model = Llama(xp=importlib.import_module(options.arrays))
    answers = model.generate([model.encode(q) for q in options.questions], options.tokens)
    for question, answer in zip(options.questions, answers, strict=True):
        print(f"> {question}\n{model.tokenizer.decode(answer)}\n")


if __name__ == "__main__":
    main()

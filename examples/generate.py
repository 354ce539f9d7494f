"""Greedy text generation with SmolLM2: one call for all the layers, and one for the head.

pip install ".[examples]"
python examples/generate.py --dtype bfloat16 "What is the capital of France?"
"""

import argparse
import importlib
import json
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  teaches NumPy the bfloat16 that the weights are stored in
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import framework

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Llama:
    def __init__(self, dtype="float32", xp=np):
        config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
        stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        key_heads, size = config["num_key_value_heads"], width // config["num_attention_heads"]

        def stacked(*names):  # one large array gets huge pages, which stream faster
            rows = [stored[f"model.layers.{n}.{x}.weight"] for n in range(layers) for x in names]
            joined = xp.asarray(np.concatenate(rows).astype(dtype))
            return joined.reshape(layers, -1, *rows[0].shape[1:])

        qkv = stacked("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        frequencies = config["rope_theta"] ** -(np.arange(0, size, 2) / size)
        angles = np.arange(config["max_position_embeddings"])[None, None, :, None] * frequencies
        self.layers = {
            **dict.fromkeys(["ln_biases", "qkv_biases", "linear_biases"]),
            **dict.fromkeys(["ffn_ln_biases", "ffn1_biases", "ffn2_biases"]),
            "ln_scales": list(stacked("input_layernorm")),
            "qkv_weights": list(qkv.reshape(layers, -1, size, width)),
            "linear_weights": [weight.T for weight in stacked("self_attn.o_proj")],
            "ffn_ln_scales": list(stacked("post_attention_layernorm")),
            "ffn1_weights": [weight.T for weight in stacked("mlp.gate_proj", "mlp.up_proj")],
            "ffn2_weights": [weight.T for weight in stacked("mlp.down_proj")],
            "rotary_embs": xp.asarray(np.array([np.cos(angles), np.sin(angles)], np.float32)),
            "rotary_emb_dims": 1,
            "use_neox_rotary_style": True,
            "gqa_group_size": key_heads,
            "activation": "swiglu",
            "norm_type": "rmsnorm",
            "epsilon": config["rms_norm_eps"],
        }
        self.embeddings = xp.asarray(stored["model.embed_tokens.weight"].astype(dtype))
        self.scale = xp.asarray(stored["model.norm.weight"].astype(np.float32))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.xp, self.end, self.sizes = xp, config["eos_token_id"], (layers, key_heads, size)

    def encode(self, question):
        chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        return self.tokenizer.encode(chat).ids

    def new_caches(self, batch, slots):
        layers, key_heads, size = self.sizes
        return list(
            self.xp.empty((layers, 2, batch, key_heads, slots, size), self.embeddings.dtype)
        )

    def logits(self, tokens, caches, time_step=None):
        """For what follows `[batch, length]` tokens: a prompt, or one token after `time_step`."""
        x = self.embeddings[self.xp.asarray(tokens)]
        out, _ = framework.fused_multi_transformer(
            x, **self.layers, cache_kvs=caches, time_step=time_step
        )
        last = out[:, -1].astype(np.float32)
        last *= self.scale / ((last * last).mean(1, keepdims=True) + self.layers["epsilon"]) ** 0.5
        logits = framework.fused_linear(
            last.astype(x.dtype), self.embeddings, transpose_weight=True
        )
        return logits.astype(np.float32, copy=False)

    def generate(self, prompt, most_tokens):
        caches, tokens, time_step = self.new_caches(1, len(prompt) + most_tokens), prompt, None
        for count in range(most_tokens):
            yield (token := int(self.logits([tokens], caches, time_step).argmax()))
            if token == self.end:
                return
            tokens, time_step = [token], len(prompt) + count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", default=["What is attention?"])
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate for each")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--arrays", choices=["numpy", "cupy"], default="numpy")
    options = parser.parse_args()
    model = Llama(options.dtype, importlib.import_module(options.arrays))
    for question in options.questions:
        print(f"> {question}")
        text, times = DecodeStream(skip_special_tokens=True), []
        for token in model.generate(model.encode(question), options.tokens):
            print(text.step(model.tokenizer, token) or "", end="", flush=True)
            times.append(time.perf_counter())
        if len(times) > 2:  # the first two tokens wait for their kernels
            print(f"\n[{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second]")
        print()


if __name__ == "__main__":
    main()

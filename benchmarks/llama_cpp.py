"""llama.cpp as a peer: the model in its file format, and its own programs to check and time it."""

import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.best.roster import FOLDER, PACKAGES
from benchmarks.timing import Contender

PROGRAMS = FOLDER.absolute() / "llama/bin"
_CHAT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
_ANSWER = "The capital of France is Paris"


def is_installed() -> bool:
    return (PROGRAMS / "llama-bench").exists() and (PACKAGES / "gguf").exists()


def _write(name: str, dtype: str, path: Path) -> None:
    sys.path.append(str(PACKAGES))
    gguf = importlib.import_module("gguf")
    config, tokenizer = (
        json.loads(Path(hf_hub_download(name, file)).read_bytes())
        for file in ("config.json", "tokenizer.json")
    )
    size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    numbers, special = tokenizer["model"]["vocab"], {x["id"] for x in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(numbers, key=numbers.get))
    writer.add_token_types([kinds[number in special] for number in range(len(numbers))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weight in load_file(hf_hub_download(name, "model.safetensors")).items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # it turns neighbours, not halves
            halves = weight.reshape(-1, 2, size // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        key = names.get_name(key, try_suffixes=(".weight",))
        if dtype == "bfloat16" and weight.ndim == 2:
            bits = weight.astype(dtype).view(np.uint16)
            writer.add_tensor(key, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(key, weight.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _run(program: str, *arguments: object) -> str:
    command = [PROGRAMS / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@functools.cache
def _checked_file(name: str, dtype: str) -> Path:
    path = PROGRAMS.parent / f"{name.partition('/')[2]}-{dtype}.gguf"
    if not path.exists():
        _write(name, dtype, unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    if _ANSWER not in (text := _run("llama-simple", "-m", path, "-n", 8, _CHAT)):
        raise AssertionError(f"llama.cpp answers {text!r} from {path}")
    return path


def contenders(name: str, dtype: str, cached: int, fresh: int) -> dict[str, Contender]:
    """A prompt of `fresh` tokens, or if some are `cached`, that many tokens' mean time."""
    model, threads = _checked_file(name, dtype), torch.get_num_threads()
    work = ("-p", 0, "-n", fresh, "-d", cached) if cached else ("-p", fresh, "-n", 0)

    def turn(flash: int) -> float:
        options = "-m", model, "-t", threads, "-fa", flash, "-r", 1, "-o", "json"
        (report,) = json.loads(_run("llama-bench", *options, *work))
        return report["avg_ns"] / 1e9 / (fresh if cached else 1)

    return {
        label: Contender(lambda: None, None, functools.partial(turn, flash))
        for flash, label in enumerate(("llama.cpp", "llama.cpp, flash attention"))
    }

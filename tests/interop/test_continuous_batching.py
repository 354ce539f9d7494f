"""`generate_batch` under `attn_implementation="framework"`."""

import copy

import pytest

import framework

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from framework.interop.transformers import paged  # noqa: E402
from tests.interop.test_transformers import DECODERS, GROUPED, SIZES  # noqa: E402

framework.register_with_transformers()
pytestmark = pytest.mark.usefixtures("one_torch_thread")

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
CONFIGS = {name: DECODERS[name] for name in ("llama", "mistral", "gpt_oss")} | {
    "diffllama": GROUPED,  # works on its values after the cache has given them
    "deepseek_v3": SIZES | LATENT | {"v_head_dim": 8, "num_key_value_heads": 4},
}


def generated(model, prompts, steps, **limits):
    options = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(**limits)
    results = model.generate_batch(prompts, options, batching, progress_bar=False)
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_tokens_are_those_of_one_sequence_at_a_time(name, monkeypatch):
    """So few tokens fit in a step that prompts come in chunks, beside others' decodes."""
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    prompts = [torch.randint(3, 50, (length,)).tolist() for length in (3, 29, 1, 12)]
    prompts.append([*prompts[1][:20], 7])  # it shares pages
    expected = [
        model.generate(torch.tensor([x]), max_new_tokens=6, do_sample=False)[0, len(x) :].tolist()
        for x in prompts
    ]
    ours = copy.deepcopy(model)
    ours.set_attn_implementation("framework")
    tables, attention = [], paged.attention

    def noting(*args, **named):
        tables.append("block_table" in named)
        return attention(*args, **named)

    monkeypatch.setattr(paged, "attention", noting)
    assert generated(ours, prompts, 6, page_size=4, num_blocks=64, max_batch_tokens=16) == expected
    assert ours.config._attn_implementation == "framework"
    assert tables and any(tables) == (name in ("llama", "gpt_oss"))
    assert name != "llama" or all(tables[-10:])


def test_a_compiled_step_with_padding_reads_the_pages_in_place(monkeypatch):
    config = transformers.AutoConfig.for_model("llama", **GROUPED | {"num_hidden_layers": 1})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="framework")
    prompts, limits = [[*range(3, 14)], [9, 8], [5]], {"page_size": 4, "num_blocks": 32}
    expected = generated(model, prompts, 4, **limits, max_batch_tokens=16)
    monkeypatch.setattr(paged._Pages, "full", lambda self: pytest.fail("the pages were copied"))
    compiled = transformers.CompileConfig(backend="aot_eager", mode=None, dynamic=True)
    limits |= {"max_batch_tokens": 16, "decode_compile_config": compiled}
    assert generated(model, prompts, 4, **limits) == expected


def test_smollm2_gives_the_tokens_of_sdpa():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot load {name}: {error}")
    prompts = tokenizer(["Attention weighs every earlier token. " * 6, "The sky is", "1, 2,"])
    tokens = []
    for implementation in ("sdpa", "framework"):
        model.set_attn_implementation(implementation)
        limits = {"page_size": 16, "num_blocks": 32, "max_batch_tokens": 32}
        tokens.append(generated(model, prompts["input_ids"], 8, **limits))
    assert tokens[0] == tokens[1]

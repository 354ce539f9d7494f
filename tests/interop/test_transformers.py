import copy
import itertools

import pytest

import framework
from framework.base.dtypes import FLOAT32
from framework.testing import TOLERANCE, assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from framework.interop.transformers.attention import attention_forward  # noqa: E402
from framework.interop.transformers.lazy_mask import LazyMask  # noqa: E402

framework.register_with_transformers()
pytestmark = pytest.mark.usefixtures("one_torch_thread")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large enough for attention to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED
    | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": GROUPED | EXPERTS | {"sliding_window": 5},
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 32},
    "bloom": SIZES,  # adds the mask to its own scores
}
ENCODERS = {
    "bert": SIZES,
    "modernbert": SIZES | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
PAIRS = {
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 1, "eos_token_id": None},
    "bart": {"vocab_size": 50, "d_model": 32, "init_std": 0.2, "forced_eos_token_id": None}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 32))
    },
}
IMPLEMENTATIONS = ("framework", "eager")


def models(name, **changes):
    """The same random weights under our attention and under eager attention."""
    auto = transformers.AutoModelForCausalLM
    if name not in DECODERS:
        auto = transformers.AutoModel if name in ENCODERS else transformers.AutoModelForSeq2SeqLM
    config = transformers.AutoConfig.for_model(
        name, **(DECODERS | ENCODERS | PAIRS)[name] | changes
    )
    built = []
    for implementation in IMPLEMENTATIONS:
        torch.manual_seed(0)
        built.append(auto.from_config(copy.deepcopy(config), attn_implementation=implementation))
    return [model.eval() for model in built]


def batch(padding, length=13):
    ids = torch.randint(3, 50, (3, length), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([length] * 3 if padding == "none" else [length, 8, 2])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask.flip(1) if padding == "left" else mask}


def close(found, expected, factor=1):
    assert_close(found.detach().numpy(), expected.detach().numpy(), factor * TOLERANCE[FLOAT32])


def real_rows(model, inputs, **options):
    return model(**inputs, **options)[0][inputs["attention_mask"].bool()]


def assert_same_training(pair, run):
    results = []
    for model in pair:
        out = run(model)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)))
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        results.append((out, torch.cat([grad.flatten() for grad in grads])))
    close(results[0][0], results[1][0])
    close(results[0][1], results[1][1], 2)


def assert_same_generation(pair, inputs, steps=7, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (model.generate(**inputs, max_new_tokens=steps, **options) for model in pair)
    assert torch.equal(found.sequences, expected.sequences)
    close(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, *PAIRS])
def test_outputs_and_gradients(name, padding, launches):
    inputs = batch(padding)
    if name in PAIRS:
        targets = batch(padding, 9)
        inputs |= {f"decoder_{key}": value for key, value in targets.items()}
        rows = targets["attention_mask"].bool()
        assert_same_training(models(name), lambda model: model(**inputs).logits[rows])
    else:
        assert_same_training(models(name), lambda model: real_rows(model, inputs))
    assert len(launches) == (0 if name == "bloom" else 6 if name in PAIRS else 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", [*DECODERS, *PAIRS])
def test_generation(name, padding, cache):
    assert_same_generation(models(name), batch(padding), cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_prompt_fed_in_chunks(name, cache):
    assert_same_generation(
        models(name), batch("left"), cache_implementation=cache, prefill_chunk_size=4
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bert", "modernbert"])
def test_masks_stay_compact_and_heads_stay_grouped(name, launches, monkeypatch):
    monkeypatch.setattr(LazyMask, "full", lambda self: pytest.fail("the full mask was built"))
    model = models(name)[0]
    model(**batch("left"))
    assert {launch["mask"].shape for launch in launches} == {(3, 1, 1, 13)}
    assert {launch["causal"] for launch in launches} == {name in DECODERS}
    assert {launch["key"].shape[2] for launch in launches} == {2 if name in DECODERS else 4}
    launches.clear()
    model(**batch("none"))
    assert [launch["mask"] for launch in launches] == [None, None]


def test_tensors_are_passed_as_views(launches):
    query, key, value = torch.randn(3, 2, 4, 9, 8)
    out, _ = attention_forward(torch.nn.Module(), query, key, value, None)
    for name, tensor in {"query": query, "key": key, "value": value, "out": out}.items():
        assert launches[0][name].ctypes.data == tensor.data_ptr()
    assert out.is_contiguous()


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_do_not_see_each_other(by):
    ours, eager = models("mistral")
    ids, bounds = batch("none")["input_ids"][:1], torch.tensor([0, 4, 13])
    options = {"position_ids": torch.cat([torch.arange(4), torch.arange(9)])[None]}
    if by == "cu_seq_lens":
        options |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    found = ours(ids, use_cache=by == "cu_seq_lens", **options).logits
    close(found, torch.cat([eager(part).logits for part in ids.split([4, 9], 1)], 1))


def test_a_users_own_mask_replaces_causality():
    inputs = batch("none") | {"attention_mask": torch.randn(3, 1, 13, 13)}
    assert_same_training(models("llama"), lambda model: model(**inputs).logits)


def test_a_decoder_made_bidirectional():
    for padding in ("none", "right"):
        pair = models("mistral", is_causal=False)
        close(*(real_rows(model, batch(padding)) for model in pair))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_with_gradient_checkpointing(reentrant, launches):
    plain = models("mistral", attention_dropout=0.3)[0].train()
    saving = copy.deepcopy(plain)
    saving.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def run(model):
        torch.manual_seed(0)
        return real_rows(model, batch("left"), use_cache=False)

    assert_same_training([saving, plain], run)
    assert {(x["dropout_p"], x["mask"].shape) for x in launches} == {(0.3, (3, 1, 1, 13))}


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (real_rows(model, batch("left")) for model in models("llama"))
    assert_close(found.detach().float(), expected.detach().float(), 2e-2)


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_compiled_model(name, launches):
    torch.compiler.reset()
    ours, eager = models(name)
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same_training([ours, eager], lambda model: real_rows(model, batch("left")))
    assert name == "gemma2" or launches[0]["mask"].shape == (3, 1, 1, 13)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "tracer"),
    [
        *itertools.product(["bert", "modernbert", "mistral", "bloom"], ["jit", "make_fx"]),
        ("bert", "export"),
    ],
)
@torch.no_grad()
def test_a_model_traced_without_padding_obeys_it_later(name, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Wrapped(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, ids, mask):
            return self.model(ids, attention_mask=mask, use_cache=False)[0]

    ours, eager = map(Wrapped, models(name))
    example = tuple(batch("none").values())
    if tracer == "jit":
        traced = torch.jit.trace(ours, example, check_trace=False)
    elif tracer == "make_fx":
        traced = make_fx(ours)(*example)
    else:
        traced = torch.export.export(ours, example).module()
    ids, mask = batch("left", 10 if tracer == "jit" else 13).values()
    close(traced(ids, mask)[mask.bool()], eager(ids, mask)[mask.bool()])


@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_a_model_that_reads_its_mask_as_bool_matches_its_default(padded, launches):
    sizes = {name: SIZES[name] for name in SIZES if not name.endswith(("_id", "vocab_size"))}
    config = transformers.AutoConfig.for_model(
        "nemotron_asr_streaming_encoder", **sizes, subsampling_conv_channels=4, num_mel_bins=16
    )
    features = torch.randn(2, 300, 16, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(300) < torch.tensor([[300], [200 if padded else 300]])
    results = []
    for implementation in ("framework", None):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(
            copy.deepcopy(config), attn_implementation=implementation
        )
        out = model.eval()(features, attention_mask=mask)
        results.append(out.last_hidden_state[out.attention_mask.bool()])
    close(*results)
    assert len(launches) == 2


def test_a_model_with_its_own_table_of_attentions_needs_eager():
    """The manual gives this error and its remedy."""
    sizes = {"hidden_size": 32, "num_heads": 4, "num_layers": 1, "vocab_size": 50}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global"], 1]])
    with pytest.raises(KeyError, match="framework"):
        transformers.AutoModel.from_config(config, attn_implementation="framework")
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    assert model(**batch("none"))[0].shape == (3, 13, 32)


def test_layers_compiled_on_their_own(launches):
    torch.compiler.reset()
    ours, eager = models("mistral")
    for layer in ours.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for length in (13, 10):
        inputs = batch("left", length)
        assert_same_training([ours, eager], lambda m, x=inputs: real_rows(m, x, use_cache=False))
        assert launches[-1]["mask"].shape == (3, 1, 1, length)


def test_an_edited_mask_is_the_one_that_applies():
    ours, eager = models("llama")
    inputs, results = batch("none"), []
    for model in (ours, eager):
        mask = transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(3, 13, 1), inputs["attention_mask"], None
        )
        mask[:, :, :4, :4] = 0
        results.append(model(inputs["input_ids"], attention_mask=mask).logits)
    close(*results)


def test_a_learned_scale_and_shared_queries():
    query, key, value = torch.randn(3, 2, 4, 9, 8)
    scale = torch.tensor(0.3, requires_grad=True)
    found, _ = attention_forward(torch.nn.Module(), query[:1], key, value, None, scaling=scale)
    expected = ((query[:1] @ key.mT * scale).softmax(-1) @ value).transpose(1, 2)
    close(found, expected)
    close(*(torch.autograd.grad(x.square().sum(), scale)[0] for x in (found, expected)), 2)


def test_flags_apply_when_there_is_no_mask():
    query, key, value = torch.randn(3, 2, 4, 9, 8)
    sinks = torch.randn(2, 4, 9, 1)
    found, _ = attention_forward(
        None, query, key, value, None, scaling=0.5, is_causal=True, sliding_window=3, sinks=sinks
    )
    seen = torch.ones(9, 9, dtype=torch.bool).tril().triu(-2)
    scores = (query @ key.mT * 0.5).where(seen, -torch.inf)
    close(found, (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value).transpose(1, 2))


@pytest.mark.parametrize("name", ["head_mask", "block_indices", "indices"])
def test_what_cannot_be_honoured_is_refused(name):
    given = {name: torch.ones(4)}
    with pytest.raises(ValueError, match=f"cannot take {name}"):
        attention_forward(torch.nn.Module(), *torch.randn(3, 2, 4, 9, 8), None, **given)


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, *PAIRS])
def test_output_attentions_gives_eager_attention_s_weights(name):
    inputs = batch("left")
    if name in PAIRS:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    is_real = inputs["attention_mask"].bool()
    found, expected = (model(**inputs, output_attentions=True) for model in models(name))
    close(found[0][is_real], expected[0][is_real])
    kinds = [kind for kind in expected if kind.endswith("attentions") and expected[kind]]
    assert [len(found[kind]) for kind in kinds] == [2] * (3 if name in PAIRS else 1)
    for kind in kinds:
        for pair in zip(found[kind], expected[kind], strict=True):
            close(*(weights.transpose(1, 2)[is_real] for weights in pair))
    assert torch.autograd.grad(found[0].square().sum(), found[kinds[0]][0])[0].any()


def pretrained(auto, name, side):
    texts = [
        "Attention weighs every earlier token when it predicts the next one. " * 8,
        "The sky is",
    ]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        model = auto.from_pretrained(name, attn_implementation="framework", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot load {name}: {error}")

    def each_implementation():
        for implementation in IMPLEMENTATIONS:
            model.set_attn_implementation(implementation)
            yield model

    return each_implementation, tokenizer(texts, padding=True, return_tensors="pt")


@torch.no_grad()
def test_minilm(launches):
    pair, inputs = pretrained(
        transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", "right"
    )
    close(*(real_rows(model, inputs) for model in pair()))
    assert len(launches) == 6


@torch.no_grad()
def test_smollm2(launches):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pair, inputs = pretrained(transformers.AutoModelForCausalLM, name, "left")
    for cache in ("dynamic", "static"):
        assert_same_generation(pair(), inputs, steps=3, cache_implementation=cache)
    assert len(launches) == 2 * 3 * 30

import re
import runpy

import numpy as np
import pytest

import framework
from tests.support import ROOT, python


def test_demo_prints_backend_error_and_time():
    printed = python("examples/demo.py").stdout
    assert "runs flash" in printed
    assert float(re.search(r"error against float64: (\S+)", printed)[1]) < 2e-5
    assert re.search(r"time: [\d.]+ ms", printed)


def test_training_lowers_the_loss():
    losses = list(runpy.run_path(ROOT / "examples/train.py")["train"]())
    assert np.mean(losses[-10:]) < losses[0] / 10


def test_served_requests_equal_calls_of_their_own():
    errors = re.findall(r"error: (\S+)", python("examples/serve.py").stdout)
    assert len(errors) == 3
    assert max(map(float, errors)) < 2e-2


def test_generation_in_bfloat16_prints_its_text_and_rate():
    pytest.importorskip("transformers")
    question = "What is the capital of France?"
    printed = python("examples/generate.py", "--dtype=bfloat16", "--tokens=12", question).stdout
    assert re.search(r"Paris.*\[\d+ tokens a second\]", printed, re.DOTALL)


def test_greedy_tokens_equal_those_of_transformers(one_torch_thread):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    example = runpy.run_path(ROOT / "examples/generate.py")
    model = example["Llama"]()
    questions = [
        "Say yes.",
        "What is the capital of France, and which river runs through it?",
        "2+2?",
    ]
    prompts = [model.encode(question) for question in questions]
    with framework.sdpa_kernel("flash"):
        answers = [list(model.generate(prompt, 20)) for prompt in prompts]

    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        example["MODEL"], dtype=torch.float32
    )
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt])
        mask = torch.ones_like(tokens)
        expected = theirs.generate(tokens, attention_mask=mask, do_sample=False, max_new_tokens=20)
        assert answer == expected[0, len(prompt) :].tolist()
    assert "Paris" in model.tokenizer.decode(answers[1])

"""Unmodified Hugging Face models, with tiny random configs on the host."""

import runpy
from pathlib import Path

import pytest
import torch

import rockwise.torch
from support.pytorch import long_cases

transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples" / "pytorch"


@pytest.mark.parametrize("name", ["gpt2", *long_cases(["llama_block", "generate", "train"])])
def test_example(name, device, monkeypatch):
    """Each compares its results with eager mode's."""
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    report = rockwise.torch.report()
    assert report.ops > 50 and not report.left


@pytest.mark.gpu
def test_200_training_steps_follow_eager_modes_loss_curve():
    runpy.run_path(str(EXAMPLES / "train.py"))["main"](200)


@pytest.mark.gpu
def test_llama_generates_from_a_padded_batch_with_a_growing_cache():
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, vocab_size=99, **sizes)).cuda()
    tokens = torch.randint(3, 99, (3, 21), device="cuda")
    keeps = (torch.arange(21) >= torch.tensor([[0], [4], [9]])).long().cuda()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    eager = model.generate(tokens, attention_mask=keeps, **options).logits
    model.forward = torch.compile(model.forward, backend="rockwise", dynamic=True)
    torch.testing.assert_close(model.generate(tokens, attention_mask=keeps, **options).logits, eager, rtol=0, atol=2e-5)
    assert rockwise.torch.report().ops > 50

"""Generates text with a static cache, which the compiled model updates in place. It needs PyTorch and transformers.

With no argument the model is tiny and random, so that the simulator can run it. On a GPU, name a checkpoint:

    python examples/pytorch/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "A matrix is"
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache

import rockwise.torch


@torch.no_grad()
def generate(model, step, prompt, count):
    """The prompt runs in eager mode. Each later step has the same shapes, so one compiled graph serves them all."""
    cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
    logits = [model(prompt, past_key_values=cache).logits[:, -1]]
    for _ in range(count - 1):
        logits.append(step(logits[-1].argmax(-1, keepdim=True), past_key_values=cache).logits[:, -1])
    return torch.cat(logits)


def main(checkpoint=None, text="A matrix is", count=32):
    torch.manual_seed(0)
    if checkpoint:
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        prompt = tokenizer(text, return_tensors="pt").input_ids
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=2, vocab_size=50, **sizes))
        prompt, count = torch.randint(50, (1, 5)), 4
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    prompt, count = prompt.to(model.device), int(count)

    ours = generate(model, torch.compile(model, backend="rockwise", fullgraph=True), prompt, count)
    eager = generate(model, model, prompt, count)
    assert torch.equal(ours.argmax(-1), eager.argmax(-1))
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
    print(text + tokenizer.decode(ours.argmax(-1)) if checkpoint else ours.argmax(-1).tolist())
    print(f"The logits of {count} tokens match eager mode on {model.device}")
    print(rockwise.torch.report())


if __name__ == "__main__":
    main(*sys.argv[1:])

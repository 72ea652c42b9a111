"""Hugging Face's GPT-2, unmodified, through the back end of torch.compile. It needs PyTorch and transformers.

With no argument the model is tiny and random, so that the simulator can run it. On a GPU, name a checkpoint:

    python examples/pytorch/gpt2.py openai-community/gpt2
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import rockwise.torch


def logits_and_gradients(model, tokens):
    result = model(tokens, labels=tokens)
    return [result.logits, *torch.autograd.grad(result.loss, list(model.parameters()))]


def main(checkpoint=None):
    torch.manual_seed(0)
    tiny = GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=16, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel.from_pretrained(checkpoint) if checkpoint else GPT2LMHeadModel(tiny)
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()  # No dropout, so that results compare.
    tokens = torch.randint(model.config.vocab_size, (2, model.config.n_positions // 2), device=model.device)

    ours = logits_and_gradients(torch.compile(model, backend="rockwise"), tokens)
    eager = logits_and_gradients(model, tokens)
    error = max(((x - y).norm() / y.norm()).item() for x, y in zip(ours, eager, strict=True))
    assert error < 1e-4, error
    print(f"The logits and {len(eager) - 1} gradients match eager mode on {model.device}, to {error:.1e}")
    print(rockwise.torch.report())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Trains a small GPT-2 to count, with the optimiser compiled too. It needs PyTorch and transformers.

The few steps of the default suit the simulator. On a GPU, name more:

    python examples/pytorch/train.py 200
"""

import copy
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import rockwise.torch

VOCABULARY, LENGTH = 48, 8


def losses(model, batches, compiled):
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=True)
    forward, update, found = compiled(model), compiled(optimiser.step), []
    for tokens in batches:
        loss = forward(tokens, labels=tokens).loss
        loss.backward()
        update()
        optimiser.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def main(steps=3):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": LENGTH, "vocab_size": VOCABULARY}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()  # No dropout, so that the curves compare.
    batches = ((torch.randint(VOCABULARY, (int(steps), 4, 1)) + torch.arange(LENGTH)) % VOCABULARY).to(model.device)

    eager = losses(copy.deepcopy(model), batches, lambda function: function)
    ours = losses(model, batches, lambda function: torch.compile(function, backend="rockwise"))
    torch.testing.assert_close(ours, eager, rtol=1e-2, atol=1e-3)
    error = (ours - eager).abs().max()
    print(f"The loss went from {ours[0]:.3f} to {ours[-1]:.3f}, {error:.1e} from eager mode at most")
    print(rockwise.torch.report())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A block of Hugging Face's Llama, unmodified, through torch.compile. It needs PyTorch and transformers.

On a GPU it has the sizes of Llama-3-8B, and otherwise tiny ones that the simulator can run. Its weights are random.
"""

import copy

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

import rockwise.torch

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}


def block_and_inputs(sizes, tokens, device):
    """In bf16. With no mask, the block's attention is causal."""
    config = LlamaConfig(**sizes, rms_norm_eps=1e-5, attn_implementation="sdpa")
    with torch.device(device):
        block = LlamaDecoderLayer(config, layer_idx=0).bfloat16()
        x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16)
        return block, x, LlamaRotaryEmbedding(config)(x, torch.arange(tokens)[None])


def output_and_gradients(block, x, angles, grad):
    x = x.clone().requires_grad_()
    y = block(x, position_embeddings=angles)
    return [y, *torch.autograd.grad(y, [x, *block.parameters()], grad)]


def errors(results, exact):
    return torch.stack([(x - y).norm() / y.norm() for x, y in zip(results, exact, strict=True)])


def main():
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    block, x, angles = block_and_inputs(LLAMA_3_8B, 1024, "cuda") if on_gpu else block_and_inputs(TINY, 12, "cpu")
    grad = torch.randn_like(x)

    # Two right computations in bf16 differ, so both are held against the same block in float64.
    exact = output_and_gradients(copy.deepcopy(block).double(), x.double(), [y.double() for y in angles], grad.double())
    eager = errors(output_and_gradients(block, x, angles, grad), exact)
    ours = errors(output_and_gradients(torch.compile(block, backend="rockwise"), x, angles, grad), exact)
    assert (ours < 1.5 * eager).all(), (ours, eager)
    print(f"The output and the gradients are off by up to {ours.max():.1e}; in eager mode, by {eager.max():.1e}")
    print(rockwise.torch.report())


if __name__ == "__main__":
    main()

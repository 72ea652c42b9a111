"""Times one Llama-3-8B block on 4,096 tokens of bf16, on a GPU with PyTorch and transformers.

The contenders take turns. Calls are made from Python, with no CUDA graph, so their host time counts.
"""

import argparse
import contextlib
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rockwise.torch

TOKENS, CALLS, ROUNDS = 4096, 20, 11


def milliseconds(call: Callable[[], Any]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backward", action="store_true", help="time the gradients too")
    with_backward = parser.parse_args().backward
    example = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/pytorch/llama_block.py"))
    block, x, angles = example["block_and_inputs"](example["LLAMA_3_8B"], TOKENS, "cuda")
    grad = torch.randn_like(x)

    def contender(module: Any, settings: Callable[[], Any] = contextlib.nullcontext) -> Callable[[], Any]:
        def call() -> Any:
            with settings(), torch.set_grad_enabled(with_backward):
                y = module(x.requires_grad_(), position_embeddings=angles)
                return [y, *torch.autograd.grad(y, [x, *block.parameters()], grad)] if with_backward else [y]

        return call

    sides = {
        "Rockwise": contender(torch.compile(block, backend="rockwise", options={"strict": True})),
        "eager, flash attention": contender(block, lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)),
        "eager, default": contender(block),
        "torch.compile, default": contender(torch.compile(block)),
    }
    eager = sides["eager, default"]()
    for name, call in sides.items():
        assert (error := example["errors"](call(), eager).max()) < 0.02, f"{name} differs from eager mode by {error}"
    times: dict[str, list[float]] = {name: [] for name in sides}
    for name, call in list(sides.items()) * ROUNDS:
        times[name].append(milliseconds(call))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; {rockwise.torch.report()}")
    for name, samples in times.items():
        ratio = statistics.median(samples) / statistics.median(times["Rockwise"])
        print(f"{name:24} {statistics.median(samples):7.3f} ms, {ratio:.3f} of Rockwise's time")


if __name__ == "__main__":
    main()

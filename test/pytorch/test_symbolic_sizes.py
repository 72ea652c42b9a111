"""With dynamic shapes a graph is planned once, and is right for any size, even one that happens to equal another."""

import pytest
import torch
from torch.nn import functional as F

import rockwise.torch
from rockwise.compiler import compilation
from rockwise.fusion import epilogue_reductions
from rockwise.runtime.kernel_call import KernelStep
from support.dynamic_programs import check_dynamic
from support.programs import recording_programs
from support.pytorch import assert_compiles_as_eager, poisoned_outputs, with_gradients
from support.sweeps import sampled


def attention_block(x, w):
    batch, length, _ = x.shape
    q, k, v = (x @ w).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, 8)
    return F.layer_norm(x + y, (8,))


LEFT = {"aten.renorm.default"}
CASES = {
    "attention": attention_block,
    "scores": lambda x, w: (x @ x.mT / x.shape[1] ** 0.5).softmax(-1) @ x,
    "reductions": lambda x, w: (x.mean(1), x.var((0, 1)), x.amax(0), x.sum() / x.shape[1]),
    "slices": lambda x, w: torch.cat([x[:, 1:] - x[:, :-1], x[:, -1:], x[:, ::2]], 1).flip(1),
    "positions": lambda x, w: F.pad(x, (0, 0, 2, 1))[:, torch.arange(x.shape[1], device=x.device)].tril() * x.shape[0],
    "with PyTorch between": lambda x, w: ((x * 2).renorm(2, 1, 1).transpose(0, 1) @ w).reshape(-1, 24) + 1,
}


@pytest.mark.parametrize("name", sampled(CASES, *CASES.keys() - {"scores"}))
def test_one_plan_serves_every_size(name, device):
    function, w = CASES[name], torch.nn.Parameter(torch.randn(8, 24, device=device) / 3)
    compiled = torch.compile(function, backend="rockwise", fullgraph=True)
    with recording_programs() as programs, poisoned_outputs():
        for batch, length in [(3, 7), (2, 24), (8, 8)] + [(5, 130), (33, 517), (2, 4100)] * (device == "cuda"):
            x = torch.randn(batch, length, 8, device=device, requires_grad=True)
            torch._dynamo.mark_dynamic(x, (0, 1))
            expected = with_gradients(function, [x.detach().double().requires_grad_(), w.detach().double()])
            for ours, exact in zip(with_gradients(compiled, [x, w.detach()]), expected, strict=True):
                torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2e-5 * exact.abs().max().item())
    report = rockwise.torch.report()
    by_parity = name == "slices"  # The gradient of x[:, ::2] has one plan for odd lengths, and one for even ones.
    assert len(set(programs)) - by_parity == report.graphs == 2 and report.left.keys() <= LEFT, report


@pytest.mark.long
def test_fused_products_serve_every_size(device, monkeypatch):
    def function(x, q, k, w):
        return x @ q, x @ k, (x.relu() @ w + 1).sum((0, 1)), (x.abs() @ w - 500).amax(-1)

    monkeypatch.setattr(epilogue_reductions, "_LEAST_GAIN", -1)
    weights = [torch.nn.Parameter(torch.randint(-1, 2, (8, n), device=device).half(), False) for n in (40, 16, 24)]
    compiled = torch.compile(function, backend="rockwise", fullgraph=True)
    with recording_programs() as programs, poisoned_outputs():
        for batch, length in [(3, 7), (2, 12), (2, 70)]:
            x = torch.randint(-1, 2, (batch, length, 8), device=device).half()
            torch._dynamo.mark_dynamic(x, (0, 1))
            expected = function(*(each.double() for each in (x, *weights)))
            torch.testing.assert_close(compiled(x, *weights), tuple(each.half() for each in expected), rtol=0, atol=0)
    (program,) = set(programs)
    # One for both computed operands, one for the matmuls side by side, and one for each that reduces.
    assert sum(isinstance(step, KernelStep) for step in program.steps) == 4


def test_a_stride_that_is_1_at_some_sizes(device):
    def function(x):
        return x[:, :: x.shape[1] // 4] * 2

    compiled = torch.compile(function, backend="rockwise", dynamic=True)
    for x in (torch.randn(3, length, device=device) for length in (5, 17)):
        torch.testing.assert_close(compiled(x), function(x))


def test_a_part_whose_length_is_1_at_some_sizes(device):
    def function(x):
        doubled = x + x
        part = doubled.chunk(2, 1)[-1]
        return part.tanh() * part, doubled

    assert_compiles_as_eager(function, torch.randn(4, 3, device=device, requires_grad=True), dynamic=True)


@pytest.mark.parametrize("length", [lambda n: n // (n // 4), lambda n: int((n - 5) ** 0.5)])
def test_compiling_ahead_skips_sizes_that_no_call_can_bring(length, device, monkeypatch):
    monkeypatch.setattr("rockwise.torch.runner.HOST", None)  # Otherwise only a GPU compiles ahead.
    assert_compiles_as_eager(lambda x: x[: length(len(x))] * 2, torch.randn(17, device=device), dynamic=True)


@pytest.mark.parametrize("seed", [10, 16, 223])
def test_random_program(seed, device):
    assert check_dynamic(seed, device, calls=4) > 2


@pytest.mark.gpu
def test_no_later_size_waits_for_the_compiler(monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, 0.0, batch_first=True, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(layer, backend="rockwise", dynamic=True, options={"strict": True})
    with torch.no_grad():
        compiled(torch.randn(4, 77, 128, device="cuda").bfloat16())
        monkeypatch.delattr(compilation.Compilation, "__init__")
        for length in (2, 3, 16, 64, 65, 128, 129, 500, 512, 1000, 2048, 2049, 5000, 77, 77, 77):
            x = torch.randn(4, length, 128, device="cuda").bfloat16()
            torch.testing.assert_close(compiled(x), layer(x), rtol=0.03, atol=0.06)

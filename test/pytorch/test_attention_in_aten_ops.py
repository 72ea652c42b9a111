"""Attention that is written out in PyTorch's ops becomes the attention kernel."""

import math

import pytest
import torch

import rockwise as rw
import rockwise.torch
from support.sweeps import sampled


def with_an_added_mask(q, k, v, keep):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = q @ k.mT * 0.25 + torch.where(keep, 0, torch.finfo(q.dtype).min).to(q.dtype)
    out = scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v
    return out.transpose(1, 2).flatten(2)


def by_einsum(q, k, v, keep):
    scores = torch.einsum("bhqd,bhkd->bhqk", q[:, :2], k) / math.sqrt(q.shape[3])
    return torch.einsum("bhqk,bhkd->bqhd", scores.masked_fill(~keep, -math.inf).softmax(-1), v)


def by_baddbmm(q, k, v, keep):
    bias = keep.expand(-1, 2, -1, -1).flatten(0, 1).to(q.dtype)
    scores = torch.baddbmm(bias, q[:, :2].flatten(0, 1), k.flatten(0, 1).mT, beta=2, alpha=0.25).float()
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return torch.bmm((weights / weights.sum(-1, keepdim=True)).to(q.dtype), v.flatten(0, 1))


PROGRAMS = {x.__name__: x for x in (with_an_added_mask, by_einsum, by_baddbmm)}


def operands(device, dtype, queries, keys):
    q, k, v = (torch.randn(3, *x, 16, device=device).to(dtype) for x in ((queries, 4), (keys, 2), (keys, 2)))
    keep = torch.rand(3, 1, queries, keys, device=device) < 0.7
    keep[1, 0, 2] = False
    return *(x.transpose(1, 2) for x in (q, k, v)), keep


def assert_as_eager(compiled, program, inputs):
    tolerance = 8 * torch.finfo(inputs[0].dtype).eps
    torch.testing.assert_close(compiled(*inputs), program(*inputs), rtol=0, atol=max(tolerance, 1e-5), equal_nan=True)


@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float16, torch.float32], torch.bfloat16), ids=str)
@pytest.mark.parametrize("name", sampled(PROGRAMS, "with_an_added_mask"))
def test_the_results_are_eager_modes(name, dtype, device):
    compiled = torch.compile(PROGRAMS[name], backend="rockwise", fullgraph=True, options={"strict": True})
    assert_as_eager(compiled, PROGRAMS[name], operands(device, dtype, 5, 40))
    with rw.simulate() as simulation:
        compiled(*operands("cpu", dtype, 5, 40)) if device == "cpu" else None
    assert device != "cpu" or [repr(x.kernel).split("(")[0] for x in simulation.launches] == ["<Kernel attention"]


@pytest.mark.long
@pytest.mark.parametrize("joins_heads", [False, True])
def test_work_on_the_result_of_pytorchs_function_is_in_the_kernel(joins_heads):
    def program(q, k, v, _):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return out.transpose(1, 2).flatten(2) * q.transpose(1, 2).flatten(2).sigmoid() if joins_heads else out * 2 + q

    compiled = torch.compile(program, backend="rockwise", fullgraph=True, options={"strict": True})
    for queries, keys in ((5, 40), (7, 33), (9, 9)):
        with rw.simulate() as simulation:
            assert_as_eager(compiled, program, inputs := operands("cpu", torch.float16, queries, keys))
        assert len(simulation.launches) == 1
        assert compiled(*inputs).stride() == program(*inputs).stride()


@pytest.mark.long
def test_dynamic_lengths():
    compiled = torch.compile(with_an_added_mask, backend="rockwise", fullgraph=True, options={"strict": True})
    for queries, keys in ((5, 40), (7, 33), (70, 150), (9, 9)):
        with rw.simulate() as simulation:
            assert_as_eager(compiled, with_an_added_mask, operands("cpu", torch.float16, queries, keys))
        assert len(simulation.launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "middle"), [(17001, 96, 384), (20000, 128, 1000), (3, 40, 72), (300, 64, 64)]
)
def test_a_narrow_mlp_is_attention_without_a_softmax(rows, width, middle):
    layers = torch.nn.Linear(width, middle), torch.nn.GELU(), torch.nn.Linear(middle, width)
    mlp, x = torch.nn.Sequential(*layers).cuda().half(), torch.randn(rows, width, device="cuda").half()
    compiled = torch.compile(lambda x: x + mlp(x), backend="rockwise")
    with torch.no_grad(), rockwise.torch.profile() as profile:
        torch.testing.assert_close(compiled(x), x + mlp(x), rtol=2e-3, atol=2e-3)
    assert any("attention" in kernel.ops for kernel in profile.kernels)

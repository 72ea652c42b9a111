"""Rockwise's own functions on tensors that require gradients, in eager mode and as custom ops."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import rockwise as rw
from support.c_tools import tool
from support.pytorch import assert_near_float64, long_cases


def attention_reference(q, k, v, mask=None, diagonal=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + (0 if mask is None else mask)
    if diagonal is not None:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1), -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def packed_attention(q, k, v):
    ends = [torch.tensor(x, device=q.device) for x in ([0, 2, 7], [0, 6, 9])]
    return rw.varlen_attention(q, k, v, *ends, 5, 6, causal=True, return_lse=True)


def packed_reference(q, k, v):
    sequences = zip(q.split([2, 5]), k.split([6, 3]), v.split([6, 3]), strict=True)
    outs, lses = zip(
        *(attention_reference(*(x.transpose(0, 1)[None] for x in each), diagonal=0) for each in sequences), strict=True
    )
    return torch.cat(outs, 2)[0].transpose(0, 1), torch.cat(lses, 2)[0]


def norm_along_axis_0(x, weight, bias):
    return functional.layer_norm(x.T, weight.shape, weight, bias, 0.1).T


QKV = [(2, 4, 5, 16), (2, 2, 9, 16), (2, 2, 9, 16)]
CASES = {
    "matrices": (rw.matmul, torch.matmul, [(5, 7), (7, 3)]),
    "shared matrix": (rw.matmul, torch.matmul, [(2, 5, 7), (7, 3)]),
    "broadcast batches": (rw.matmul, torch.matmul, [(2, 1, 5, 7), (3, 7, 4)]),
    "vector first": (rw.matmul, torch.matmul, [(7,), (2, 7, 3)]),
    "two vectors": (rw.matmul, torch.matmul, [(7,), (7,)]),
    "no terms": (rw.matmul, torch.matmul, [(3, 0), (0, 2)]),
    "linear": (rw.linear, functional.linear, [(2, 5, 7), (3, 7), (3,)]),
    "softmax": (lambda x: rw.softmax(x, 1), lambda x: x.softmax(1), [(3, 7, 5)]),
    "log_softmax": (rw.log_softmax, lambda x: x.log_softmax(-1), [(3, 70)]),
    "layer_norm": (lambda *x: rw.layer_norm(*x, axis=0, eps=0.1), norm_along_axis_0, [(6, 5), (6,), (6,)]),
    "rms_norm": (
        lambda x, w: rw.rms_norm(x, w, axis=(1, 2)),
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
        [(3, 4, 5), (4, 5)],
    ),
    "attention": (
        lambda *x: rw.attention(*x, causal="bottom-right", return_lse=True),
        lambda *x: attention_reference(*x, diagonal=4),
        QKV,
    ),
    "varlen_attention": (packed_attention, packed_reference, [(7, 4, 16), (9, 2, 16), (9, 2, 16)]),
}


def leaves(shapes, device, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_gradients(name, device):
    ours, reference, shapes = CASES[name]
    assert_near_float64(ours, reference, *leaves(shapes, device))


@pytest.mark.parametrize("name", ["shared matrix", "no terms", "attention"])
def test_gradients_of_the_custom_ops(name, device):
    ours, reference, shapes = CASES[name]
    inputs = leaves(shapes, device)
    recorded = make_fx(lambda *x: ours(*x))(*inputs)
    assert "ops.rockwise" in recorded.code
    assert_near_float64(recorded, reference, *inputs)


@pytest.mark.parametrize("name", ["shared matrix", "linear", "layer_norm"])
def test_gradients_in_bf16(name, device):
    ours, reference, shapes = CASES[name]
    assert_near_float64(ours, reference, *leaves(shapes, device, torch.bfloat16))


@pytest.mark.parametrize("backend", ["rockwise", *long_cases(["aot_eager", "inductor"])])
def test_custom_ops_make_one_graph_for_all_sizes(backend, device):
    def ours(x, w, bias, scale):
        h = rw.linear(rw.rms_norm(rw.layer_norm(x, scale, bias), scale), w, bias)[None, None]
        h = rw.attention(h, h * 0.5, h + 1, causal=True)[0, 0]
        return rw.softmax(rw.matmul(h, w, out_dtype="f32")), rw.log_softmax(h, axis=None)

    def reference(x, w, bias, scale):
        h = functional.rms_norm(functional.layer_norm(x, [16], scale, bias), [16], scale, 1e-5)
        h = functional.linear(h, w, bias)[None, None]
        h = attention_reference(h, h * 0.5, h + 1, diagonal=0)[0][0, 0]
        return (h @ w).softmax(-1), h - h.logsumexp((0, 1))

    if (backend, device) == ("inductor", "cpu"):
        tool("g++")  # Inductor builds C++ for the host.
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    w, bias, scale = (x.detach().div(4).requires_grad_() for x in leaves([(16, 16), (16,), (16,)], device))
    assert_near_float64(compiled, reference, *leaves([(5, 16)], device), w, bias, scale)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near_float64(compiled, reference, *leaves([(9, 16)], device), w, bias, scale)


def test_the_ops_keep_the_rules_of_custom_ops(device):
    ops, (x, w, bias) = torch.ops.rockwise, leaves([(5, 7), (3, 7), (3,)], device)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for op, arguments in [
        (ops.linear, (x, w, bias, None)),
        (ops.layer_norm, (x.T, None, None, [0], 0.1)),
        (ops.attention, (*leaves(QKV, device), None, "top-left", None, 0.0, None, 0, None, None, [0, 2, 1, 3])),
    ]:
        assert set(torch.library.opcheck(op.default, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_only_the_gradients_that_are_wanted_are_computed():
    x, (w,) = torch.randn(5, 7), leaves([(3, 7)], "cpu")
    y = rw.linear(x, w, torch.randn(3))
    with rw.simulate() as simulation:
        y.backward(grad := torch.randn(5, 3))
    torch.testing.assert_close(w.grad, grad.T @ x)
    assert len(simulation.launches) == 1


def test_dropout_is_replayed(device):
    q, k, v = leaves(QKV, device)
    seed = torch.tensor([7], device=device)
    keeps = rw.uniform((2, 4, 5, 9), seed=seed, like=seed) >= 0.5

    def reference(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return ((q @ k.mT / 4).softmax(-1) * keeps * 2) @ v

    assert_near_float64(lambda *x: rw.attention(*x, dropout=0.5, seed=seed), reference, q, k, v)


def test_the_gradient_of_attentions_mask(device):
    (q, k, v), (mask,) = (x.detach() for x in leaves(QKV, device)), leaves([(4, 1, 9)], device)
    keeps = rw.uniform((2, 4, 5, 9), seed=7, like=q) >= 0.5

    def ours(mask):
        return rw.attention(q, k, v, mask=mask, causal="bottom-right", dropout=0.5, seed=7, return_lse=True)

    def reference(mask):  # With the identity as its values, attention gives its weights.
        identity = torch.eye(9, dtype=mask.dtype, device=device).expand(2, 2, 9, 9)
        weights, lse = attention_reference(q.double(), k.double(), identity, mask, diagonal=4)
        return (weights * keeps * 2) @ v.double().repeat_interleave(2, 1), lse

    assert_near_float64(ours, reference, mask)


@pytest.mark.long
def test_the_gradients_of_sinks_and_of_captured_arrays(device):
    (q, k, v), lengths = (x.detach() for x in leaves(QKV, device)), torch.tensor([9, 4], device=device)
    distances = torch.arange(5, device=device)[:, None] - torch.arange(9, device=device)

    def ours(table, sinks):
        def score_mod(score, b, h, q, k):
            return score + rw.sin(table[q - k, h]) + sinks[h] * rw.log(lengths[b] - k)  # NaN where it is hidden.

        return rw.attention(q, k, v, score_mod=score_mod, sinks=sinks, kv_lengths=lengths, return_lse=True)

    def reference(table, sinks):  # A sink is one more key, whose key and value are 0.
        is_hidden = torch.arange(9, device=device) >= lengths[:, None, None, None]
        left = (lengths[:, None, None, None] - torch.arange(9, device=device)).clamp(min=1).double()
        bias = table[distances].sin().permute(2, 0, 1) + sinks[:, None, None] * left.log()
        bias = bias.masked_fill(is_hidden, -math.inf)
        bias = torch.cat([bias, sinks[:, None, None].expand(2, 4, 5, 1)], 3)
        return attention_reference(q.double(), *(functional.pad(x.double(), (0, 0, 0, 1)) for x in (k, v)), bias)

    assert_near_float64(ours, reference, *leaves([(11, 4), (4,)], device))


def test_a_gradient_that_cannot_be_given_is_an_error(device):
    a, b = leaves([(4, 4), (4, 4)], device)
    for call in (
        lambda: rw.matmul(a, b, out=b.detach().clone()),
        lambda: rw.gemm_kernel(4, 4, 4, "f32", "sm_80")(a, b),
    ):
        with pytest.raises(rw.ArgumentError, match="requires grad"):
            call()
    with pytest.raises(rw.UnsupportedError, match="e4m3 has no gradient"):
        rw.fuse(lambda a: a.astype("e4m3") @ a.astype("e4m3").T)(leaves([(4, 32)], device)[0]).sum().backward()
    with pytest.raises(rw.UnsupportedError, match=r"torch\.func"):
        torch.func.grad(lambda x: rw.exp(x).sum())(a)
    with forward_ad.dual_level(), pytest.raises(rw.ArgumentError, match="tangent"):
        rw.add(a, forward_ad.make_dual(b, torch.ones_like(b)))
    with pytest.raises(rw.UnsupportedError, match="create_graph"):
        torch.autograd.grad(torch.ops.rockwise.softmax(a, [0]).sum(), a, create_graph=True)
    with pytest.raises(rw.UnsupportedError, match="create_graph"):
        torch.autograd.grad(rw.matmul(a, b).sum(), a, create_graph=True)


def test_other_functions_break_the_graph_and_still_work(device):
    scaled = rw.fuse(lambda x, factor: rw.exp(x) * factor)
    x, total = torch.randn(2, 5, device=device), rw.reduce_kernel((None, 5), (1,), arch="sm_80")

    def function(x):
        return total(rw.tanh(scaled(x + 1, 0.25)) - 1)

    expected = (((x + 1).exp() / 4).tanh() - 1).sum(1)
    torch.testing.assert_close(torch.compile(function, backend="aot_eager")(x), expected)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="only matmul, linear"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(x)


def test_export_records_the_ops():
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return rw.softmax(rw.matmul(x, w))

    x, w = torch.randn(5, 7), torch.randn(7, 3)
    program = torch.export.export(Layer(), (x, w))
    assert "rockwise.matmul" in program.graph_module.code
    torch.testing.assert_close(program.module()(x, w), (x @ w).softmax(-1))


def test_the_core_imports_no_pytorch_and_the_ops_need_no_import():
    script = """
import sys, numpy, rockwise as rw
rw.softmax(numpy.ones(3, "float32"))
assert "torch" not in sys.modules
import torch
x = torch.randn(3, 4, requires_grad=True)
y = torch.compile(lambda x: rw.rms_norm(x), backend="eager", fullgraph=True)(x)
torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, [4], eps=1e-5))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_a_tangent_is_never_dropped(device):
    x = torch.randn(3, 4, device=device)
    compiled = torch.compile(lambda x: x.sin(), backend="rockwise")
    for function in (rw.rms_norm, compiled):
        function(x)  # A warm call recognises its tensors in another way.
        with forward_ad.dual_level(), pytest.raises(rw.ArgumentError, match="tangent"):
            function(forward_ad.make_dual(x, torch.ones_like(x)))
    with pytest.raises(rw.ArgumentError, match="tangent"):
        torch.compile(lambda x: torch.func.jvp(lambda x: x + rw.rms_norm(x), (x,), (x,)), backend="eager")(x)


def test_a_recorded_graph_has_the_call_or_is_refused(device):
    x, other = torch.randn(2, 3, 4, device=device)
    rw.softmax(x), rw.exp(x)
    torch.testing.assert_close(make_fx(lambda x: rw.softmax(x))(x)(other), other.softmax(-1))
    with pytest.raises(rw.ArgumentError, match="recording a graph"):
        make_fx(lambda x: rw.exp(x))(x)


def test_a_gradient_of_zeros_that_has_no_memory(device):
    (x,) = leaves([(3, 4)], device)
    rw.softmax(x).sgn().sum().backward()
    assert not x.grad.any()

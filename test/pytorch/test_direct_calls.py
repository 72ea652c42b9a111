"""What PyTorch has to know of a call on its tensors: writes, autocast and tracing. No call may keep tensors alive."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional as F

import rockwise as rw
from rockwise import lang as rl


@rw.kernel(threads=32)
def add_to(x: rl.Input("f32", 4, 4), total: rl.InOut("f32", 4, 4), y: rl.Output("f32", 4, 4)):
    rl.store(rl.load(x) + rl.load(total), total)
    rl.store(rl.load(x), y)


WRITES = [
    lambda a, x: rw.matmul(a, a.T, out=x),
    lambda a, x: rw.matmul(a, a.T, out=x.T),
    rw.fuse(lambda a, x: x.copy_(a)),
    rw.fuse(lambda a, x: x[1].copy_(a[0])),
    rw.fuse(lambda a, x: rw.matmul(a, a, out=x)),
    lambda a, x: add_to(a, x),
    lambda a, x: add_to(a, a.clone(), x),
    lambda a, x: add_to(a, a.clone(), out=x),
]


@pytest.mark.parametrize("write", WRITES)
def test_autograd_sees_each_write_and_no_read(device, write):
    w, a, x = (torch.randn(4, 4, device=device) for _ in range(3))
    w.requires_grad_()
    for _ in range(2):  # A warm call reads its tensors in another way.
        of_written, of_read = (w * x).sum(), (w * a).sum()
        write(a, x)
        of_read.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_written.backward()
    with torch.inference_mode():
        write(a, torch.zeros_like(x))


def layers(library, x, w, bias):
    linear, softmax, norm, attention = library
    h = linear(x, w, bias)
    return h, h @ w if type(h) is torch.Tensor else rw.matmul(h, w), softmax(h, -1), norm(h), attention(x, x, x)


OURS = rw.linear, rw.softmax, rw.layer_norm, rw.attention
THEIRS = F.linear, F.softmax, lambda x: F.layer_norm(x, x.shape[-1:]), F.scaled_dot_product_attention


@pytest.mark.parametrize("way", ["direct", "gradients", "fused", "compiled"])
def test_autocast_casts_as_it_does_for_pytorchs_functions(device, way):
    inputs = [torch.randn(shape, device=device) / 4 for shape in [(1, 1, 5, 16), (16, 16), (16,)]]
    for x in inputs:
        x.requires_grad_(way in ("gradients", "compiled"))
    wrap = {"fused": rw.fuse, "compiled": torch.compile(backend="aot_eager", fullgraph=True)}.get(way, lambda f: f)
    ours = wrap(lambda *inputs: layers(OURS, *inputs))
    for is_enabled in (False, True):
        with torch.autocast(device, torch.bfloat16, enabled=is_enabled):
            results, expected = ours(*inputs), layers(THEIRS, *inputs)
        torch.testing.assert_close(results, expected, rtol=3e-2, atol=3e-2)
    if way == "gradients":
        gradients = [torch.autograd.grad(each[1].sum(), inputs) for each in (results, expected)]
        torch.testing.assert_close(*gradients, rtol=3e-2, atol=3e-2)


def test_autocast_leaves_a_call_with_out_alone(device):
    a, c = torch.randn(2, 4, 4, device=device).double().float()
    with torch.autocast(device, torch.bfloat16):
        rw.matmul(a, a.T, out=c)
    torch.testing.assert_close(c, (a.double() @ a.T.double()).float())


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_ops_and_refuses_the_rest(device):
    x, other, w = torch.randn(3, 4, 4, device=device)
    fused = rw.fuse(lambda x: x + 1)
    rw.linear(x, w), fused(x)
    traced = torch.jit.trace(lambda x, w: rw.softmax(rw.linear(x, w)), (x, w))
    torch.testing.assert_close(traced(other, w), (other @ w.T).softmax(-1))
    with pytest.raises(rw.ArgumentError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: fused(x), (x,))


@pytest.fixture
def without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_no_call_keeps_its_callers_tensors(device, without_the_collector):
    def call(function, needs_gradient):
        x = torch.randn(1, 1, 4, 4, device=device, requires_grad=needs_gradient)
        y = function(x * 1)
        return weakref.ref(x), weakref.ref(y)

    fused = rw.fuse(lambda x: {"y": x * 2})
    for function, needs_gradient in [(rw.softmax, True), (rw.exp, False), (lambda x: fused(x)["y"], False)]:
        call(function, needs_gradient)
        assert [reference() for reference in call(function, needs_gradient)] == [None, None]


def live_bytes(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return sum(x.untyped_storage().nbytes() for x in gc.get_objects() if type(x) is torch.Tensor)


def test_training_steps_end_with_the_memory_that_they_had_after_the_second(device, without_the_collector):
    weights = [torch.randn(16, 16, device=device).requires_grad_() for _ in range(2)]
    optimizer = torch.optim.SGD(weights, 1e-3)
    head = torch.compile(lambda x, w: F.gelu(x @ w).square().mean(), backend="rockwise")

    def step():
        optimizer.zero_grad()
        h = rw.linear(torch.randn(1, 1, 8, 16, device=device), weights[0])
        head(rw.attention(h, h, h, causal=True), weights[1]).backward()
        optimizer.step()

    step(), step()
    before = live_bytes(device)
    for _ in range(98 if device == "cuda" else 3):
        step()
    assert live_bytes(device) == before

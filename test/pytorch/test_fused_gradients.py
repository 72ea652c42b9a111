"""What a fused function records for autograd: its node, what that saves, and updates in place."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import rockwise as rw
from rockwise.ops.pointwise_op import Pointwise
from support.pytorch import assert_near_float64
from support.random_programs import check_gradients


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        return function(*arguments), saved


@pytest.mark.parametrize("seed", range(2, 5))
def test_random_programs(seed, device):
    assert check_gradients(seed, device) == "equal"


def test_nested_arguments_scalars_state_and_draws(device):
    settings = {"gain": 2.0}

    @rw.fuse
    def layer(inputs, scale, seed):
        h = rw.dropout(inputs["x"] * (scale + 1), 0.25, seed=seed) * settings["gain"]
        return {"h": h, "others": (h.argmax(1), inputs["fixed"] + 1, scale * 2)}

    (x, unused), fixed = leaves(device, (3, 8), (2,)), torch.ones(2, device=device)
    calls = []
    for scale, seed, settings["gain"] in [(0.5, 1, 2.0), (-3.0, 2, 2.0), (1.0, 3, 5.0)]:
        result = layer({"x": x, "unused": unused, "fixed": fixed}, scale, seed)
        assert not result["others"][1].requires_grad and result["others"][2] == scale * 2
        keeps = rw.uniform(x.shape, seed=seed, like=fixed) >= 0.25
        calls.append((result["h"], keeps * (scale + 1) * settings["gain"] / 0.75))
    for h, expected in calls:  # Each backward pass has the numbers of its own call.
        of_x, of_unused = torch.autograd.grad(h.sum(), [x, unused], allow_unused=True)
        torch.testing.assert_close((of_x, of_unused), (expected, None))


def test_a_result_that_is_not_used_adds_nothing(device):
    x = torch.zeros(3, device=device, requires_grad=True)
    rw.fuse(lambda x: (x * 2, rw.sqrt(x)))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_matmuls_are_saved_and_pointwise_work_is_not(device):
    inputs = leaves(device, (5, 8), (16, 8), (8, 16), dtype=torch.bfloat16)
    for ours, theirs, dtype in [(rw.gelu, F.gelu, torch.float32), (rw.relu, F.relu, torch.bfloat16)]:
        mlp = rw.fuse(lambda x, up, down, f=ours: rw.linear(f(rw.linear(x, up)), down))
        y, saved = saved_by(mlp, *inputs)
        assert [(z.numel(), z.dtype) for z in saved if not z.is_leaf or not z.requires_grad] == [(5 * 16, dtype)]
        assert_near_float64(mlp, lambda x, up, down, f=theirs: f(x @ up.T) @ down.T, *inputs)
    with rw.simulate() as simulation:
        y.backward(torch.ones_like(y))
    assert len(simulation.launches) == 4 * (device == "cpu")


@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (rw.softmax, [(5, 7)], 1),
        (rw.log_softmax, [(5, 7)], 1),
        (rw.layer_norm, [(5, 7), (7,), (7,)], 2),
        (rw.rms_norm, [(5, 7), (7,)], 2),
        (rw.linear, [(2, 5, 7), (3, 7), (3,)], 3),
        (lambda x: rw.cross_entropy(x, torch.arange(5)), [(5, 7)], 1),
    ],
)
def test_the_backward_pass_of_a_layer_has_few_kernels(function, shapes, launches):
    y = function(*leaves("cpu", *shapes))
    with rw.simulate() as simulation:
        y.backward(torch.ones_like(y))
    assert len(simulation.launches) == launches


def test_saved_tensors_are_checked_and_can_be_recomputed(device):
    (x,), square = leaves(device, (4,)), rw.fuse(lambda x: x * x)
    y = square(h := x + 1)
    h += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    checkpoint(lambda x: square(x + 1), x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (x + 1))


def test_autocast_applies_to_the_forward_pass_only(device):
    x, w = leaves(device, (5, 16), (16, 16))
    with torch.autocast(device, torch.bfloat16):
        results = rw.fuse(lambda x, w: rw.tanh(x @ w / 4))(x, w), torch.tanh(x @ w / 4)
    found, expected = (torch.autograd.grad(y.sum(), [x, w]) for y in results)
    torch.testing.assert_close((results[0], *found), (results[1], *expected), rtol=3e-2, atol=3e-2)


def test_updates_in_place(device):
    def update(h, count, x):
        y = h * x * count
        h[1:] *= x[1:]
        count += 1
        return y

    def reference(h, count, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):  # Or PyTorch would refuse it.
            return update(h, count, x)

    def on_a_view(function):
        def call(x):
            whole, count = x.repeat(2, 1), torch.full_like(x, 3)
            return function(whole[0], count, x), whole, count

        return call

    assert_near_float64(on_a_view(rw.fuse(update)), on_a_view(reference), *leaves(device, (4,)))


def test_an_update_that_cannot_be_recorded_changes_nothing(device):
    (x,), count = leaves(device, (4,)), torch.zeros(4, device=device)
    before, h = x.detach().clone(), x * 1

    @rw.fuse
    def step(x, count, other):
        count += 1
        x *= other

    @rw.fuse
    def track(x, total):
        with torch.no_grad():
            total += x

    for target in (x, x[:]):
        with pytest.raises(rw.ArgumentError, match="leaf that requires grad"):
            step(target, count, before)
    with pytest.raises(rw.ArgumentError, match="overlap"):
        step(h, count, h)
    with pytest.raises(rw.UnsupportedError, match="turn gradients off"):
        track(x, count)
    assert torch.equal(x, before) and torch.equal(h, before) and not count.any()


def test_a_kernel_is_an_error_only_if_a_gradient_must_pass_it():
    total, (x,) = rw.reduce_kernel((None, 5), (1,), arch="sm_90a"), leaves("cpu", (2, 5))
    fused = rw.fuse(lambda x, fixed: (x * total(fixed)[:, None], total(x)))
    scaled, sums = fused(x, fixed := torch.randn(2, 5))
    scaled.sum().backward(retain_graph=True)
    torch.testing.assert_close(x.grad, fixed.sum(1, keepdim=True).expand(2, 5))
    with pytest.raises(rw.UnsupportedError, match="has no gradient"):
        sums.sum().backward()


def test_ops_from_outside_the_package(device):
    (x,) = leaves(device, (4,))
    for factor in (2, 3):  # They have one name, but must not share a kernel.
        op = Pointwise("scaled", lambda x, k=factor: x * k, lambda grad, y, x, k=factor: grad * k)
        assert_near_float64(rw.fuse(lambda x, op=op: op(x)), lambda x, k=factor: x * k, x)
    without, miscounted = Pointwise("same", lambda x: x), Pointwise("first", lambda a, b: a, lambda grad, *_: grad)
    with pytest.raises(rw.UnsupportedError, match="same has no gradient"):
        rw.fuse(lambda x: without(x))(x).sum().backward()
    with pytest.raises(rw.ArgumentError, match="for each of its 2 inputs"):
        rw.fuse(lambda x: miscounted(x, x))(x)


def test_nothing_waits_for_the_garbage_collector(device):
    fused = rw.fuse(lambda x, w: rw.softmax(rw.tanh(x @ w) * 2))

    def step(goes_backward):
        y = fused(*(inputs := leaves(device, (4, 4), (4, 4))))
        references = [weakref.ref(x) for x in (y, *inputs, *y.grad_fn.saved_tensors)]
        if goes_backward:
            y.sum().backward()
        return references

    gc.disable()
    try:
        for goes_backward in (True, False, True):
            assert not [x() for x in step(goes_backward) if x() is not None]
    finally:
        gc.enable()

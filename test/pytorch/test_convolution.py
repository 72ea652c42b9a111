"""Convolutions in all three directions, called directly and through the back end, against PyTorch in float64."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rockwise as rw
from rockwise import lang as rl
from support.convolutions import channels_last, check, simulating
from support.pytorch import assert_compiles_as_eager, assert_near_float64, long_cases, poisoned_outputs, with_gradients
from support.sweeps import sampled

UNEVEN = {"groups": 2, "stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)}
CASES = [
    ("gfx942", "conv2d", (2, 6, 6, 7), (4, 3, 3, 2), UNEVEN),
    ("sm_90a", "conv2d", (2, 16, 6, 6), (16, 1, 3, 3), {"groups": 16, "stride": 2, "padding": 1}),
]
LONG_CASES = [
    ("sm_80", "conv1d", (3, 8, 21), (24, 8, 4), {"padding": "same", "dilation": 3}),
    ("sm_90a", "conv3d", (2, 8, 4, 5, 6), (8, 8, 2, 3, 3), {"stride": (1, 2, 3), "padding": 1}),
    ("gfx1201", "conv_transpose2d", (2, 8, 4, 3), (8, 5, 4, 3), {"stride": 2, "padding": 1, "output_padding": (0, 1)}),
    ("gfx950", "conv2d", (2, 3, 20, 20), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    ("sm_90a", "conv2d", (3, 64, 7, 7), (72, 64, 1, 1), {}),
    ("sm_90a", "conv2d", (1, 64, 3, 120), (64, 64, 3, 3), {"padding": 1}),
    ("sm_90a", "conv2d", (60, 128, 3, 2), (128, 64, 2, 2), {"groups": 2, "padding": 1, "dilation": 2}),
    ("sm_90a", "conv2d", (1, 64, 5, 48), (64, 64, 2, 2), {"padding": (0, 130), "dilation": (1, 260)}),
    ("sm_90a", "conv2d", (2, 3, 9, 20), (16, 3, 3, 3), {"stride": 2, "padding": 1}),
    ("sm_120", "conv2d", (64, 64, 4, 4), (64, 64, 3, 3), {"stride": 2, "padding": 1}),
    ("sm_100a", "conv2d", (128, 64, 2, 2), (64, 64, 3, 3), {"padding": 1}),
    ("sm_100a", "conv2d", (2, 16, 9, 9), (24, 16, 3, 3), {"padding": 1}),
    ("sm_75", "conv2d", (2, 4, 9, 9), (8, 1, 3, 3), {"groups": 4}),
    # Few channels. Where the windows lie far apart, their taps along the last axis count as channels.
    ("sm_90a", "conv2d", (128, 3, 5, 31), (64, 3, 3, 7), {"stride": (2, 6), "padding": (0, 3)}),
    ("sm_90a", "conv2d", (128, 3, 5, 9), (64, 3, 3, 7), {"stride": 2, "padding": (0, 3)}),
    ("sm_90a", "conv2d", (2, 3, 8, 19), (16, 3, 4, 8), {"stride": (4, 8)}),
    ("gfx942", "conv1d", (3, 1, 50), (8, 1, 10), {"stride": 5, "padding": 2}),
    ("sm_80", "conv3d", (1, 2, 4, 5, 9), (8, 2, 2, 2, 5), {"padding": 1, "dilation": (2, 1, 1)}),
    # A thread's pixels share their reads, and its channels may be whole groups.
    ("gfx942", "conv2d", (2, 24, 3, 14), (24, 1, 3, 5), {"groups": 24, "padding": (1, 2)}),
    ("sm_80", "conv2d", (1, 16, 4, 16), (16, 1, 2, 3), {"groups": 16, "stride": 2, "padding": 2, "dilation": 2}),
    ("sm_90a", "conv2d", (2, 40, 3, 8), (40, 8, 3, 3), {"groups": 5, "padding": 1}),
    ("gfx1201", "conv2d", (2, 10, 5, 8), (10, 2, 3, 3), {"groups": 5, "stride": (2, 1), "padding": 1}),
    # Groups of whole steps in the im2col mode, and tall tiles for few result's channels.
    ("sm_90a", "conv2d", (3, 128, 5, 7), (64, 64, 3, 3), {"groups": 2, "padding": 1}),
    ("sm_90a", "conv2d", (2, 96, 19, 20), (80, 96, 2, 2), {"padding": 1}),
    ("sm_90a", "conv2d", (2, 24, 38, 41), (48, 24, 2, 3), {"stride": 2, "padding": 1}),
    ("sm_90a", "conv2d", (2, 64, 19, 20), (4, 64, 2, 2), {}),
    # Several groups to a tile, each with a product of its own.
    ("sm_90a", "conv2d", (2, 96, 7, 5), (96, 16, 3, 3), {"groups": 6, "stride": 2, "padding": 1}),
    ("sm_120", "conv_transpose2d", (1, 128, 3, 4), (128, 32, 2, 3), {"groups": 4, "stride": (3, 2)}),
    ("sm_80", "conv3d", (1, 32, 3, 4, 5), (32, 8, 2, 1, 3), {"groups": 4, "padding": 1, "dilation": 2}),
    ("sm_75", "conv1d", (3, 72, 50), (72, 8, 5), {"groups": 9}),
    ("gfx942", "conv2d", (2, 80, 9, 8), (80, 16, 3, 3), {"groups": 5, "padding": 1}),
    ("gfx942", "conv2d", (2, 32, 3, 8), (32, 8, 3, 3), {"groups": 4, "padding": 1}),
    ("gfx1100", "conv2d", (2, 64, 4, 4), (64, 16, 1, 1), {"groups": 4}),
    ("gfx1201", "conv1d", (2, 128, 9), (128, 32, 3), {"groups": 4, "stride": 2}),
]


@pytest.mark.parametrize(("arch", "name", "shape", "weights", "options"), CASES + long_cases(LONG_CASES))
def test_values_and_gradients(arch, name, shape, weights, options, device):
    check(device, arch, name, shape, weights, options)


def test_hopper_loads_a_large_batch_by_tma(device):
    simulation = check(device, "sm_90a", "conv2d", (128, 64, 2, 4), (64, 64, 3, 3), {"stride": (1, 2), "padding": 1})
    if device == "cpu":
        kernels = {x.kernel for x in simulation.launches if isinstance(x.kernel.config, rw.GemmConfig)}
        assert len(kernels) == 3 and all("rock.tma_load" in x.ir("loops") for x in kernels)


@pytest.mark.parametrize(
    ("shape", "weights", "options"),
    [
        ((3, 64, 3, 30), (64, 64, 3, 3), {"stride": 2, "padding": 1}),
        pytest.param((3, 64, 5, 7), (64, 64, 3, 3), {"stride": (2, 1), "padding": 1}, marks=pytest.mark.long),
        pytest.param((2, 64, 4, 96), (64, 64, 2, 7), {"stride": 3, "padding": (1, 4)}, marks=pytest.mark.long),
        pytest.param((3, 64, 41), (64, 64, 3), {"padding": 130, "dilation": 140}, marks=pytest.mark.long),
        pytest.param((2, 64, 4, 5, 3), (64, 64, 3, 2, 2), {"stride": (1, 2, 1), "padding": 1}, marks=pytest.mark.long),
    ],
)
def test_tma_loads_any_run_of_pixels(shape, weights, options, device):
    simulation = check(device, "sm_90a", f"conv{len(shape) - 2}d", shape, weights, options)
    if device == "cpu":
        assert any("im2col" in x.kernel.ir("loops") for x in simulation.launches)


@pytest.mark.parametrize(
    ("arch", "group", "instruction"),
    [("sm_90a", 8, "m16n8k8"), *long_cases([("sm_80", 16, "m16n8k16"), ("gfx90a", 16, "mfma"), ("sm_75", 16, "fma")])],
)
def test_small_groups_share_a_tile_and_keep_their_infinities(arch, group, instruction, device):
    x, w = torch.randn(2, 5 * group, 4, 5).bfloat16(), torch.randn(5 * group, group, 2, 2).bfloat16()
    x[0, group, 1, 1], w[-1, 0, 0, 0] = math.inf, -math.inf
    with simulating(device, arch) as simulation, poisoned_outputs():
        found = rw.conv2d(x.to(device), w.to(device), groups=5)
    exact = F.conv2d(x.double(), w.double(), groups=5)
    torch.testing.assert_close(found.cpu().double(), exact, rtol=2**-8, atol=1e-4, equal_nan=True)
    if device == "cpu":
        assert instruction in simulation.launches[-1].kernel.asm


@pytest.mark.long
@pytest.mark.parametrize("groups", [1, 2, 16])
def test_tma_loads_the_weight_gradient_of_a_small_batch(groups, device):
    options = {"groups": groups, "stride": (2, 1), "padding": 1}
    simulation = check(device, "sm_90a", "conv2d", (3, 128, 9, 8), (128, 128 // groups, 3, 3), options)
    if device == "cpu":
        texts = [x.kernel.ir("loops") for x in simulation.launches]
        assert any("weight_gradient" in text and "im2col" in text for text in texts)


@pytest.mark.long
def test_tma_loads_tiles_of_several_taps(device):
    simulation = check(device, "sm_90a", "conv2d", (64, 64, 2, 3), (64, 64, 3, 3), {"padding": 2, "dilation": 2})
    if device == "cpu":
        assert any(x.kernel.ir("loops").count("rock.tma_load") > 2 for x in simulation.launches)


def random_case(rng, is_large):
    """Large ones have batches and lines that fill whole tiles."""
    rank, is_transposed, groups = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.3, rng.choice([1, 1, 1, 2, 3, 8])

    def each(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    counts = [1, 3, 8, 16, 40, 64] + [64, 128, 200] * is_large
    channels, results = (1, 1) if groups > 1 and rng.random() < 0.4 else (rng.choice(counts) for _ in range(2))
    taps, options = each(1, 4), {"stride": each(1, 3), "padding": each(0, 2), "dilation": each(1, 3), "groups": groups}
    options |= {"stride": [1] * rank} if rng.random() < 0.4 else {}
    sizes = [(x - 1) * y + rng.randint(1, [30, 7, 3][rank - 1]) for x, y in zip(taps, options["dilation"], strict=True)]
    batch = rng.choice([1, 2, 5, 64, 100, 128] if is_large and rank < 3 else [1, 2, 3])
    sizes[-1] += rng.choice([0, 56, 120]) * (batch < 3 and rank < 3)
    if is_transposed:
        options |= {"output_padding": [rng.randrange(x) for x in map(max, options["stride"], options["dilation"])]}
        options["padding"] = [min(x, (y - 1) // 2) for x, y in zip(options["padding"], sizes, strict=True)]
    weights = (groups * channels, results) if is_transposed else (groups * results, channels)
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float16, torch.float32, torch.float64])
    name, are_last = f"conv{'_transpose' * is_transposed}{rank}d", (rng.random() < 0.6, rng.random() < 0.5)
    return name, (batch, groups * channels, *sizes), (*weights, *taps), options, dtype, are_last


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60))
def test_random_geometries(seed, device):
    rng = random.Random(seed)
    while True:
        case = _, shape, weights, *_ = random_case(rng, is_large=device == "cuda" or seed % 3 == 0)
        if math.prod(shape) * math.prod(weights) // shape[1] < (2**32 if device == "cuda" else 2**25):
            break
    check(device, "sm_90a" if seed % 3 == 0 else rng.choice(rw.archs()), *case)


@pytest.mark.parametrize("grad", [1, math.inf])
def test_pixels_that_no_window_reaches_get_no_gradient(grad, device):
    x, w = torch.ones(1, 1, 2, 2, device=device, requires_grad=True), torch.full((1, 1, 1, 1), 3.0, device=device)
    with poisoned_outputs():
        rw.conv2d(x, w, stride=2).backward(torch.full_like(w, grad))
    assert x.grad.flatten().tolist() == [3 * grad, 0, 0, 0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((128, 64, 4, 5), 1), ((1, 64, 2, 100), 1), ((2, 12, 6, 7), 4), ((2, 32, 3, 5), 4)],
)
def test_a_nan_reaches_only_the_windows_that_hold_it(shape, groups, device):
    x = channels_last(torch.randn(shape, device=device).half())
    x[-1, 1, -1, -1] = x[0, -1, 0, 2] = math.nan
    inputs = [x.requires_grad_(), torch.randn(shape[1], shape[1] // groups, 2, 2).to(x).requires_grad_()]
    with simulating(device, "sm_90a"):
        ours = with_gradients(lambda x, w: rw.conv2d(x, w, groups=groups), inputs)
    on_host = [each.detach().double().cpu().requires_grad_() for each in inputs]
    for found, exact in zip(ours, with_gradients(lambda x, w: F.conv2d(x, w, groups=groups), on_host), strict=True):
        assert torch.equal(found.isnan().cpu(), exact.isnan())


@pytest.mark.parametrize(("arch", "batch"), [("gfx942", 1), pytest.param("sm_90a", 128, marks=pytest.mark.long)])
@pytest.mark.parametrize("stride", sampled([2, 6], 6))
def test_a_nan_beside_a_window_of_few_channels_does_not_reach_it(arch, batch, stride, device):
    x, w = torch.randn(batch, 3, 1, 19, device=device).half(), torch.randn(64, 3, 1, 7, device=device).half()
    x[..., 7] = math.nan
    with simulating(device, arch):
        found = rw.conv2d(channels_last(x), w, stride=stride)
    assert torch.equal(found.isnan().cpu(), F.conv2d(x.double().cpu(), w.double().cpu(), stride=stride).isnan())


@pytest.mark.long
def test_int8_uneven_padding_and_one_image(device):
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((5, 6, 7), (4, 5, 3, 2)))
    bias = torch.randint(-1000, 1000, (4,), dtype=torch.int32)
    found = rw.conv2d(x.to(device), w.to(device), bias.to(device), padding=[(0, 3), (2, 1)])
    exact = F.conv2d(F.pad(x.double(), (2, 1, 0, 3)), w.double(), bias.double())
    assert found.dtype == torch.int32 and torch.equal(found.cpu().double(), exact)


@pytest.mark.long
def test_views_that_are_strided_broadcast_or_misaligned(device):
    base = torch.randn(3 * 9 * 6 * 16 + 1, device=device).half()
    x = base[1:].view(3, 9, 6, 16).permute(0, 3, 1, 2)
    w = torch.randn(8, 16, 2, 1, device=device).half().expand(8, 16, 2, 2)
    for view in (x, x[:, :, ::2], x[:1].expand(2, -1, -1, -1)):
        assert_near_float64(lambda x, w: rw.conv2d(x, w, padding=1), lambda x, w: F.conv2d(x, w, padding=1), view, w)


def test_an_empty_batch(device):
    x, w = torch.ones(0, 2, 5, device=device), torch.ones(4, 2, 3, device=device, requires_grad=True)
    with poisoned_outputs():
        (y := rw.conv1d(x, w)).sum().backward()
    assert y.shape == (0, 4, 3) and not w.grad.any()


@pytest.mark.parametrize("is_channels_last", [True, False])
def test_a_residual_block_is_one_kernel_for_each_convolution(is_channels_last):
    @rw.fuse
    def block(x, first, second, scale, bias):
        y = rw.relu(rw.conv2d(x, first, padding=1) * scale + bias)
        return rw.relu(rw.conv2d(y, second, bias.reshape(-1), padding=1) + x)

    x, first, second = (
        channels_last(torch.randn(count, 8, side, side).half()) for count, side in ((2, 5), (8, 3), (8, 3))
    )
    x, scale, bias = x if is_channels_last else x.contiguous(), *torch.randn(2, 8, 1, 1).half()
    with rw.simulate("sm_80") as simulation, poisoned_outputs():
        found = block(x, first, second, scale, bias)
    y = (F.conv2d(x.double(), first.double(), padding=1) * scale + bias).relu().half().double()
    exact = (F.conv2d(y, second.double(), bias.double().flatten(), padding=1) + x).relu()
    torch.testing.assert_close(found.double(), exact, rtol=2e-3, atol=0.05)
    assert found.stride() == x.stride() and len(simulation.launches) == (2 if is_channels_last else 3)


@pytest.mark.parametrize(
    ("shape", "weights", "options", "message"),
    [
        ((1, 4, 5), (2, 4, 3, 3), {}, r"take 4 channels, but x has 1"),
        ((4, 5), (2, 4, 3, 3), {}, r"3 or 4 axes, not the shape \(4, 5\)"),
        ((1, 4, 5, 5), (2, 4, 3), {}, r"weights with 4 axes, not the shape \(2, 4, 3\)"),
        ((1, 4, 5, 5), (3, 2, 3, 3), {"groups": 2}, r"\(3, 2, 3, 3\) in 2 groups: the groups do not divide"),
        ((1, 4, 5, 5), (2, 4, 3, 3), {"dilation": 4, "padding": 1}, r"span \(9, 9\) do not fit .* are \(7, 7\)"),
        ((1, 4, 5, 5), (2, 4, 3, 3), {"stride": 0}, "stride must be at least 1"),
        ((1, 4, 5, 5), (2, 4, 3, 3), {"padding": -1}, "none may be negative"),
        ((1, 4, 5, 5), (2, 4, 3, 3), {"padding": "same", "stride": 2}, "needs strides of 1"),
        ((1, 4, 5, 5), (2, 4, 3, 3), {"bias": np.ones(3, np.float32)}, r"bias has shape \(3,\), but .* 2 channels"),
        ((1, 4, 0, 5), (2, 4, 1, 1), {"padding": 1}, "only the batch or the channels"),
        ((1, 4, 5, 5), (4, 4, 3, 3), {"output_padding": 1}, r"output_padding \(1, 1\) must be less"),
        ((1, 4, 1, 5), (4, 4, 3, 3), {"output_padding": 0, "padding": 2}, r"would become \(-1, 3\)"),
    ],
)
def test_impossible_geometry_is_refused_with_its_sizes(shape, weights, options, message):
    function = rw.conv_transpose2d if "output_padding" in options else rw.conv2d
    with pytest.raises(rw.ArgumentError, match=message):
        function(np.ones(shape, np.float32), np.ones(weights, np.float32), **options)


@pytest.mark.parametrize("is_channels_last", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_small_network_trains_with_strict(is_channels_last, device):
    def network(x, first, bias, second):
        return F.conv_transpose2d(F.conv2d(x, first, bias, stride=2, padding=1).relu(), second, groups=2, stride=2)

    x, first, bias, second = (torch.randn(x, device=device) / 2 for x in ((2, 4, 6, 6), (8, 4, 3, 3), 8, (8, 4, 2, 2)))
    x, first, second = (channels_last(each) if is_channels_last else each for each in (x, first, second))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_compiles_as_eager(network, x, *(each.requires_grad_() for each in (first, bias, second)))


@pytest.mark.long
def test_batch_and_image_sizes_at_run_time(device):
    layers = [torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.Conv2d(8, 8, 3, 2, 1, groups=8), torch.nn.Conv2d(8, 4, 1)]
    model = torch.nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    compiled = torch.compile(model, backend="rockwise", dynamic=True, fullgraph=True, options={"strict": True})
    for shape in ((2, 3, 16, 12), (5, 3, 9, 19), (4, 3, 22, 10)):
        inputs = [channels_last(torch.randn(shape, device=device)).requires_grad_(), *model.parameters()]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), poisoned_outputs():
            found, eager = (with_gradients(lambda x, *_, f=f: f(x), inputs) for f in (compiled, model))
        torch.testing.assert_close(found, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("groups", [1, 2])
def test_weights_of_symbolic_sizes(groups, device):
    def layer(x, w, bias):
        return F.conv2d(x, w, bias, stride=2, padding=1, groups=groups).tanh() + 1

    compiled = torch.compile(layer, backend="rockwise", dynamic=True, fullgraph=True, options={"strict": True})
    for shape, weights in (((5, 8, 9, 7), (6, 3, 2)), ((5, 8, 12, 6), (6, 3, 2)), ((7, 10, 9, 11), (4, 2, 3))):
        sizes = shape, (weights[0], shape[1] // groups, *weights[1:]), weights[:1]
        inputs = [torch.randn(x, device=device).div(3).requires_grad_() for x in sizes]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), poisoned_outputs():
            found, eager = (with_gradients(function, inputs) for function in (compiled, layer))
        torch.testing.assert_close(found, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_autocast_lowers_the_precision(device):
    x, w = torch.randn(1, 8, 5, device=device), torch.randn(8, 8, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(rw.conv1d(x, w), F.conv1d(x, w))


def last(x):
    return x.permute(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("name", "after", "kernels"),
    sampled(
        [
            ("both orders", lambda y, z: (y + 1, last(y) * z), 1),
            ("work before and after", lambda y, z: (last(y * 2) + z,), 1),
            ("an update", lambda y, z: (z.copy_(z + last(y)) * 1,), 2),
            ("two orders in one sum", lambda y, z: (last(y) + y + z,), 2),
            ("twice", lambda y, z: (last(last(y) + z) * 2,), 2),
        ],
        "both orders",
        "two orders in one sum",
    ),
)
def test_the_epilogue_follows_a_permute_that_puts_the_channels_last(name, after, kernels, device):
    x, w, z = (torch.randint(-2, 3, (8, 8, size, size), device=device).half() for size in (8, 1, 8))
    x, w, wide = channels_last(x), channels_last(w), z.double()
    expected, fused = after(F.conv2d(x.double(), w.double()), wide), rw.fuse(lambda x, w, z: after(rw.conv2d(x, w), z))
    with simulating(device, "sm_80"), poisoned_outputs():
        assert len(fused.explain(x, w, z).kernels) <= kernels
        for result, wanted in zip((*fused(x, w, z), z), (*expected, wide), strict=True):
            assert torch.equal(result.double(), wanted)


@pytest.mark.long
def test_a_kernel_keeps_the_order_of_an_operand_that_a_convolution_shares(device):
    @rw.kernel(threads=64)
    def twice(x: rl.Input("f16", "n", 8, 8, contiguous_axis=2), y: rl.Output("f16", "n", 8, 8)):
        origin = rl.grid(x.shape[0]), 0, 0
        rl.store(2 * rl.load(x.tile(origin, (8, 8))), y.tile(origin, (8, 8)))

    x, w = (torch.randint(-3, 4, shape, device=device).half() for shape in ((2, 8, 8), (8, 8, 3)))
    with poisoned_outputs():
        doubled, convolved = rw.fuse(lambda x, w: (twice(rw.relu(x)), rw.conv1d(rw.relu(x), w)))(x, w)
    assert torch.equal(doubled, 2 * x.relu())
    assert torch.equal(convolved.double(), F.conv1d(x.relu().double(), w.double()))


@pytest.mark.long
def test_ascontiguousarray_undoes_channels_last(device):
    x, w = (torch.randn(shape, device=device).half() for shape in ((2, 8, 4, 4), (8, 8, 3, 3)))
    x, w = channels_last(x).requires_grad_(), w.requires_grad_()
    fused = rw.fuse(lambda x, w: rw.ascontiguousarray(rw.tanh(rw.conv2d(x, w) / 8)))
    assert fused(x, w).is_contiguous()
    assert_near_float64(fused, lambda x, w: (F.conv2d(x, w) / 8).tanh(), x, w)

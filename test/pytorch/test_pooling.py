"""Pooling and interpolation, called directly and through the back end, against eager mode."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rockwise as rw
from support.pytorch import assert_compiles_as_eager, long_cases, poisoned_outputs, with_gradients


def assert_as_eager(name, x, *arguments, **options):
    """On the CPU. With channels last, eager mode on CUDA gives the index 0 for a window of only -inf, and a wrong
    gradient of a padded `avg_pool2d`."""
    tolerance = {torch.float64: 1e-11, torch.float32: 2e-5}.get(x.dtype, 2e-2 * x.is_floating_point())
    with poisoned_outputs():
        found = with_gradients(lambda x: getattr(rw, name)(x, *arguments, **options), [x])
    expected = with_gradients(lambda x: getattr(F, name)(x, *arguments, **options), [x.cpu()])
    for ours, eager in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), eager, rtol=tolerance, atol=tolerance, equal_nan=True)
    return found[0]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


CASES = [
    ("max_pool1d", (2, 3, 8), {"kernel_size": 3, "stride": 2, "padding": 1}),
    ("avg_pool1d", (2, 3, 8), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("interpolate", (2, 2, 7, 3), {"scale_factor": (0.6, 3.3)}),
    ("interpolate", (1, 2, 5, 6), {"size": (8, 4), "mode": "bilinear"}),
]
LONG_CASES = [
    ("max_pool2d", (2, 3, 7, 6), {"kernel_size": (3, 2), "stride": (2, 1), "padding": 1, "dilation": (1, 3)}),
    ("max_pool3d", (2, 5, 4, 7), {"kernel_size": (4, 3, 3), "stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool2d", (1, 2, 7, 8), {"kernel_size": 6, "stride": 3, "padding": 2, "count_include_pad": False}),
    ("adaptive_avg_pool2d", (2, 2, 7, 3), {"output_size": (3, 5)}),
    ("interpolate", (1, 2, 9, 3), {"size": (4, 5), "mode": "bicubic", "antialias": True}),
]


@pytest.mark.parametrize(("name", "shape", "options"), CASES + long_cases(LONG_CASES))
def test_values_and_gradients(name, shape, options, device):
    x = torch.randn(shape, device=device)
    x = x.round() if name.startswith("max") else x  # So that there are ties.
    assert_as_eager(name, x.requires_grad_(), **options)


def random_case(rng):
    rank, kind = rng.choice([1, 2, 2, 3]), rng.choice(["max_pool", "avg_pool", "adaptive_avg_pool", "", ""])
    shape = [rng.randint(1, 2), rng.randint(1, 3), *(rng.randint(1, [40, 13, 6][rank - 1]) for _ in range(rank))]

    def each(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    if kind == "adaptive_avg_pool":
        return f"{kind}{rank}d", shape, {"output_size": each(1, 9)}
    if kind:
        sizes = [rng.randint(1, x) for x in shape[2:]]
        options = {"kernel_size": sizes, "stride": each(1, 4), "padding": [rng.randint(0, x // 2) for x in sizes]}
        options |= {"ceil_mode": rng.random() < 0.5}
        if kind == "max_pool":
            dilation = [rng.randint(1, min(3, max((x - 1) // k, 1))) for x, k in zip(shape[2:], sizes, strict=True)]
            return f"{kind}{rank}d", shape, options | {"dilation": dilation, "return_indices": True}
        options |= {"divisor_override": rng.choice([None, None, 5])} if rank > 1 else {}
        return f"{kind}{rank}d", shape, options | {"count_include_pad": rng.random() < 0.5}
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    options = {"mode": (mode := rng.choice(["nearest", "nearest-exact", "area", *smooth * 2]))}
    if mode in smooth:
        options |= {"align_corners": rng.random() < 0.4, "antialias": rank == 2 and rng.random() < 0.4}
    factors = [rng.choice([1, 2, 3, 4, *[0.5, 0.37, 1.7, 2.6] * (x > 2)]) * 1.0 for x in shape[2:]]
    return "interpolate", shape, options | rng.choice([{"size": each(1, 14)}, {"scale_factor": factors}])


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.long
def test_random_geometry(seed, device):
    name, shape, options = random_case(rng := random.Random(seed))
    x = torch.randn(shape, device=device, dtype=rng.choice([torch.float32, torch.float64]))
    if name.startswith("max"):
        x = x.round().masked_fill(x > 2, math.nan).masked_fill(x < rng.choice([-1, 1]), -math.inf)
    assert_as_eager(name, (channels_last(x) if rng.random() < 0.5 else x).requires_grad_(), **options)


def test_windows_over_the_edge(device):
    assert rw.avg_pool2d(torch.ones(1, 3, 3, device=device), 2, ceil_mode=True).tolist() == [[[1, 1], [1, 1]]]
    x = torch.tensor([[-math.inf, -math.inf, 1, math.nan]], device=device)
    values, indices = rw.max_pool1d(x, 2, return_indices=True)
    assert values[0, 0] == -math.inf and values[0, 1].isnan() and indices.tolist() == [[0, 3]]
    whole = torch.tensor([[[-128, -128, -5, -7]]], dtype=torch.int8, device=device)
    assert rw.max_pool2d(whole, (1, 2), padding=(0, 1)).tolist() == [[[-128, -5, -7]]]


@pytest.mark.long
def test_channels_stay_last(device):
    x = channels_last(torch.randn(2, 8, 4, 6, device=device).bfloat16()).requires_grad_()
    assert assert_as_eager("avg_pool2d", x, 2).stride() == (48, 1, 24, 8)
    assert torch.autograd.grad(rw.avg_pool2d(x, 2).sum(), x)[0].stride() == x.stride()
    assert assert_as_eager("interpolate", x.detach(), scale_factor=2).stride() == (768, 1, 96, 8)


def test_channels_stay_last_in_numpy_and_a_kernel_gives_rows():
    x = np.random.default_rng(0).normal(size=(2, 4, 6, 3)).astype(np.float32).transpose(0, 3, 1, 2)
    pool = rw.fuse(lambda x: rw.max_pool2d(rw.relu(x), 2))
    expected = x.reshape(2, 3, 2, 2, 3, 2).max((3, 5)).clip(0)
    assert pool(x).transpose(0, 2, 3, 1).flags.c_contiguous and (pool(x) == expected).all()
    assert (pool.kernel(x, arch="gfx942")(x) == expected).all()


@pytest.mark.long
def test_pooling_fuses_with_the_work_around_it():
    stem = rw.fuse(lambda x, scale: rw.max_pool2d(rw.relu(x * scale), 3, 2, 1) + 1)
    up = rw.fuse(lambda x, skip: rw.interpolate(x, scale_factor=2, mode="bilinear") + skip)
    x = np.empty((8, 64, 56, 56), np.float16)
    assert len(stem.explain(x, x[0, :, :1, :1]).kernels) == len(up.explain(x[..., :28, :28], x).kernels) == 1


@pytest.mark.long
def test_autocast_gives_the_dtypes_of_eager_mode(device):
    x = torch.randn(1, 1, 2, 2, 2, device=device).bfloat16()
    calls = [(f"{kind}_pool3d", {"kernel_size": 2}) for kind in ("avg", "max")]
    calls += [("adaptive_avg_pool3d", {"output_size": 2}), ("interpolate", {"size": 2})]
    with torch.autocast(device, torch.bfloat16):
        for name, options in calls:
            assert getattr(rw, name)(x, **options).dtype == getattr(F, name)(x, **options).dtype, name


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_80", "gfx90a", "gfx1100"])
def test_a_kernel_with_run_time_sizes(arch):
    def function(library, x):
        return library.interpolate(library.max_pool2d(x, 2, padding=1), scale_factor=1.5, mode="bilinear")

    example = np.ones((2, 3, 6, 8), np.float32)
    kernel = rw.fuse(lambda x: function(rw, x)).kernel(example, arch=arch, dynamic={"x": {0: "n", 2: "h"}})
    x = torch.randn(3, 3, 9, 8)
    torch.testing.assert_close(kernel(x), function(F, x))
    assert kernel.binary


def test_an_empty_batch(device):
    x = torch.empty(0, 3, 5, 6, device=device, requires_grad=True)
    for name, argument in [("max_pool2d", 2), ("avg_pool2d", 3), ("adaptive_avg_pool2d", 4), ("interpolate", 7)]:
        assert_as_eager(name, x, argument)
    assert rw.max_pool2d(torch.empty(0, 1, 7, 7, device=device), 6).shape == (0, 1, 1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rw.max_pool2d(x, 3, dilation=3), r"spans \(7, 7\) does not fit the sizes \(5, 6\)"),
        (lambda x: rw.avg_pool2d(x, 3, padding=2), r"padding \(2, 2\) is more than half of the kernel_size \(3, 3\)"),
        (lambda x: rw.avg_pool2d(x, 2, 0), "stride must be at least 1"),
        (lambda x: rw.avg_pool2d(x, 2, divisor_override=0), "cannot be 0"),
        (lambda x: rw.avg_pool2d(x.astype(int), 2), "takes floats, not i64"),
        (lambda x: rw.max_pool1d(x, 2), r"2 or 3 axes, not the shape \(2, 3, 5, 6\)"),
        (lambda x: rw.max_pool2d(x, (2, 2, 2)), "one for each of the 2 spatial axes"),
        (lambda x: rw.adaptive_avg_pool2d(x[:, :, :0], 1), "only the batch"),
        (lambda x: rw.interpolate(x, scale_factor=0.1), r"turns the sizes \(5, 6\) into \(0, 0\)"),
        (lambda x: rw.interpolate(x, 4, 2), "either size or scale_factor"),
        (lambda x: rw.interpolate(x, 4, mode="linear"), "with 3 axes"),
        (lambda x: rw.interpolate(x, 4, align_corners=False), "align_corners is for"),
    ],
)
def test_impossible_geometry_is_refused(call, message):
    with pytest.raises(rw.ArgumentError, match=message):
        call(np.ones((2, 3, 5, 6), np.float32))


def down_and_up(x):
    return F.interpolate(F.max_pool2d(x, 2), scale_factor=2)


def pools(x):
    return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, (2, 3))


def resizings(x):
    return F.interpolate(x, scale_factor=2), F.interpolate(x, (4, 9), mode="bilinear", align_corners=True)


def adaptive_maxima(x):
    ties = (x.detach() * 2).round()
    uneven = F.adaptive_max_pool2d(x, (3, 11)), F.adaptive_max_pool3d(ties.where(ties != 2, torch.nan), (1, 2, 3), True)
    return F.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(x[..., 1:], (5, 2), return_indices=True), uneven


def pads(x):
    return F.pad(x, (2, 1, 0, 3), "reflect"), F.pad(x, (2, 1, 0, 1), "replicate")


@pytest.mark.parametrize("family", [down_and_up, *long_cases([pools, resizings, adaptive_maxima, pads])])
def test_the_back_end(family, device):
    assert_compiles_as_eager(family, channels_last(torch.randn(2, 3, 5, 7, device=device)).requires_grad_())


SYMBOLIC = {
    "pool and upsample": lambda f, x: f.interpolate(f.max_pool2d(x, 3, 2, 1), scale_factor=2.0),
    "average": lambda f, x: f.avg_pool2d(x, 3, 2, 1, True, False),
    "adaptive": lambda f, x: f.adaptive_avg_pool2d(x, (3, 2)),
    "bilinear": lambda f, x: f.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "bicubic": lambda f, x: f.interpolate(x, (6, 5), mode="bicubic", align_corners=True),
    "antialias": lambda f, x: f.interpolate(x, (6, 5), mode="bilinear", antialias=True),
    "nearest": lambda f, x: f.interpolate(x, scale_factor=0.7),
}


@pytest.mark.parametrize(("name", "has_gradient"), [("nearest", False), *long_cases((x, True) for x in SYMBOLIC)])
def test_symbolic_sizes(name, has_gradient, device):
    for shape in [(2, 3, 9, 7), (3, 3, 4, 10)]:
        x = torch.randn(shape, device=device, requires_grad=has_gradient)
        assert_compiles_as_eager(lambda x: SYMBOLIC[name](F, x), x, dynamic=True)

"""`rw.conv_kernel` against PyTorch in float64. Small integers keep every sum exact."""

import random
import re

import numpy as np
import pytest
import torch

import rockwise as rw
from support.sweeps import sampled

DIRECTIONS = ("forward", "data", "weight")
OPERANDS = {"forward": "xw", "data": "gw", "weight": "gx"}


def reference(batch, sizes, channels, out_channels, taps, stride=1, padding=(), dilation=1, groups=1, layout="nhwc"):
    """The operands by their letters, and the result of each direction, with their axes in the order of the layout."""
    generator = torch.Generator().manual_seed(0)

    def integers(*shape):
        return torch.randint(-2, 3, shape, generator=generator).double().requires_grad_()

    x, w = integers(batch, channels, *sizes), integers(out_channels, channels // groups, *taps)
    padded = torch.nn.functional.pad(x, [width for pair in reversed(padding) for width in pair])
    y = getattr(torch, f"conv{len(sizes)}d")(padded, w, None, stride, 0, dilation, groups)
    of_x, of_w = torch.autograd.grad(y, (x, w), g := integers(*y.shape))
    arrays = {"x": x, "w": w, "g": g, "forward": y, "data": of_x, "weight": of_w}
    return {k: np.ascontiguousarray(v.detach().movedim(1, -1 if layout == "nhwc" else 1)) for k, v in arrays.items()}


def check(kernel, direction, arrays, dtype=np.float16, order="C"):
    expected = arrays[direction].astype(dtype)
    out = np.full_like(expected, np.nan, order=order)
    kernel(*(arrays[name].astype(dtype, order) for name in OPERANDS[direction]), out=out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("direction", "layout", "arch"),
    sampled([("forward", "nchw", "gfx942"), ("data", "nhwc", "sm_90a"), ("weight", "nhwc", "sm_80")], "data", "weight"),
)
def test_one_kernel_takes_any_batch_and_sizes(direction, layout, arch):
    geometry = {"channels": 8, "out_channels": 16, "taps": (3, 2), "stride": (2, 1), "padding": [(1, 1), (0, 0)]}
    kernel = rw.conv_kernel(**geometry, layout=layout, direction=direction, arch=arch)
    for batch, *sizes in [(2, 7, 5), (3, 8, 9), (1, 1, 2), (0, 4, 4)]:
        check(kernel, direction, reference(batch, sizes, **geometry, layout=layout))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_channels_last_needs_no_copy(direction):
    kernel = rw.conv_kernel(padding=1, direction=direction, bias=direction == "forward", arch="sm_80")
    assert all("convolution" in name for name in re.findall(r"gpu\.func @(\w+)", kernel.ir()))


@pytest.mark.long
def test_depthwise_images_of_one_pixel():
    geometry = {
        "channels": 8,
        "out_channels": 8,
        "groups": 8,
        "taps": (3, 3),
        "padding": [(1, 1)] * 2,
        "layout": "nchw",
    }
    check(rw.conv_kernel(**geometry), "forward", reference(2, (1, 1), **geometry))


def test_sizes_that_do_not_fit_each_other_are_refused():
    grad, x, w = (np.zeros(shape, np.float16) for shape in [(1, 4, 8), (1, 10, 8), (8, 3, 8)])
    geometry = {"sizes": [None], "channels": 8, "out_channels": 8, "stride": 2, "padding": 1}
    of_images, of_weights = (rw.conv_kernel(**geometry, direction=x) for x in ("data", "weight"))
    with pytest.raises(rw.ArgumentError, match="no input gives the size width of out, so pass it with out="):
        of_images(grad, w)
    for call in (lambda: of_images(grad, w, out=x), lambda: of_weights(grad, x)):
        with pytest.raises(rw.ArgumentError, match=r"the kernel needs .*, but out_width = 4, width = 10"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "chwn"}, "layout is 'chwn', but must be 'nhwc' or 'nchw'"),
        ({"direction": "back"}, "direction is 'back'"),
        ({"sizes": 56}, "one to three spatial axes"),
        ({"sizes": (2, None)}, "weights that span 3 do not fit the size 2"),
        ({"sizes": (0, 4), "padding": 2}, "only the batch"),
        ({"channels": None}, "channels is None"),
        ({"groups": 3}, "3 groups do not divide"),
        ({"taps": (3, 3, 3)}, "taps must be one integer, or one for each of the 2"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"dtype": "i8", "direction": "data"}, "its gradients all but i8"),
        ({"bias": True, "direction": "weight"}, "bias says whether"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.conv_kernel(**options)


@pytest.mark.long
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_saved_kernel_keeps_all_its_variants(direction, tmp_path):
    geometry = {"channels": 8, "out_channels": 8, "taps": (3, 3), "stride": 2, "padding": [(1, 1), (0, 1)]}
    rw.conv_kernel(**geometry, direction=direction).save(tmp_path / "conv.rock")
    for order in "CF":
        check(rw.load(tmp_path / "conv.rock"), direction, reference(2, (6, 7), **geometry), order=order)


def test_a_file_with_the_im2col_mode_has_version_2(tmp_path):
    geometry = {"channels": 64, "out_channels": 64, "taps": (3, 3), "padding": [(1, 1), (1, 1)]}
    kernel = rw.conv_kernel(**geometry, batch=9, sizes=(13, 13), dtype="f16")
    kernel.save(tmp_path / "conv.rock")
    assert "im2col" in kernel.asm and (tmp_path / "conv.rock").read_bytes()[8] == 2


@pytest.mark.parametrize("seed", sampled(range(24)))
def test_random_geometries(seed):
    draw, rank = random.Random(seed), seed % 4 or 2

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    groups = draw.choice([1, 1, 2, 5])
    channels, out_channels = (groups * draw.choice([1, 3, 8] if groups < 5 else [1]) for _ in range(2))
    geometry = {"channels": channels, "out_channels": out_channels, "groups": groups, "taps": each(1, 2, 3)}
    geometry |= {"stride": each(1, 1, 2, 3), "dilation": each(1, 1, 2), "padding": each((0, 0), (1, 1), (0, 2))}
    geometry["layout"], dtype, direction = (
        draw.choice(["nhwc", "nchw"]),
        draw.choice(["f2", "f4"]),
        DIRECTIONS[seed % 3],
    )
    spans = zip(geometry["taps"], geometry["dilation"], geometry["padding"], strict=True)
    least = [max((taps - 1) * dilation + 1 - sum(padding), 1) for taps, dilation, padding in spans]
    fixed, arch = [draw.choice([None, None, size + 3]) for size in least], draw.choice(["sm_90a", "gfx942", "sm_80"])
    kernel = rw.conv_kernel(None, fixed, **geometry, dtype=np.dtype(dtype), arch=arch, direction=direction)
    for batch, added, order in [(2, each(3, 4, 5), "C"), (1, each(0), "C"), (3, each(0, 1, 2), "F"), (0, each(2), "C")]:
        sizes = [size or x + y for size, x, y in zip(fixed, least, added, strict=True)]
        check(kernel, direction, reference(batch, sizes, **geometry), dtype, order)


def test_masked_loads_of_f16_do_not_wait_for_each_other():
    """A conversion inside a load's branch would wait for that load."""
    x, w = np.empty((2, 8, 8, 128), np.float16).transpose(0, 3, 1, 2), np.empty((128, 1, 3, 3), np.float16)
    with rw.simulate("sm_90a"):
        kernel = rw.fuse(lambda x, w: rw.conv2d(x, w, padding=1, groups=128)).explain(x, w).kernels[-1]
    branches = [block for block in re.split(r"\$L__BB\w+:", kernel.asm) if "ld.global" in block]
    assert branches and not any("cvt.f32.f16" in block.rpartition("ld.global")[2] for block in branches)

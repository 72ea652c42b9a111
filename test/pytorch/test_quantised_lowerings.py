"""PyTorch's quantised products under `torch.compile`, with nothing left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from support.pytorch import poisoned_outputs
from support.sweeps import sampled

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
needs_recipes = pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="this PyTorch has no scaled_mm")


def compiled(function, *inputs, dynamic=None):
    with poisoned_outputs():
        return torch.compile(function, backend="rockwise", fullgraph=True, dynamic=dynamic, options={"strict": True})(
            *inputs
        )


def small(device, *shape, dtype):
    """Their sums are exact."""
    return torch.randint(-4, 5, shape, device=device).to(dtype)


def scales(device, *shape):
    return torch.rand(shape, device=device) + 0.5


def assert_near(result, exact, dtype):
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), exact.double(), rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "b_type", "dtype", "options"),
    sampled(
        [
            ("rows", E4M3, torch.bfloat16, {}),
            ("tensor", E5M2, torch.float32, {}),
            ("fast", E4M3, torch.float16, {"use_fast_accum": True}),
            ("saturating", E4M3, E4M3, {}),
        ],
        "rows",
    ),
)
def test_scaled_mm(kind, b_type, dtype, options, device):
    a, b = small(device, 16, 64, dtype=E4M3), small(device, 32, 64, dtype=b_type).T
    a_scale, b_scale = (scales(device, *x) for x in ([(16, 1), (1, 32)] if kind == "rows" else [(), (1,)]))
    a_scale, bias = a_scale * (1 + 9 * (dtype == E4M3)), small(device, 32, dtype=dtype) if dtype.itemsize == 2 else None

    def function(*operands):
        return torch._scaled_mm(*operands, out_dtype=dtype, **options)

    assert_near(compiled(function, a, b, a_scale, b_scale, bias), function(a, b, a_scale, b_scale, bias), dtype)


def blocks(device, m, n, k, a_lines, b_lines):
    """Scales with k last, and the product. PyTorch's CPU kernels have no blocks."""
    a, b = small(device, m, k, dtype=E4M3), small(device, n, k, dtype=E4M3)
    a_scale, b_scale = scales(device, k // 128, m // a_lines).T, scales(device, k // 128, n // b_lines).T
    left, right = (
        x.double() * scale.repeat_interleave(lines, 0).repeat_interleave(128, 1)
        for x, scale, lines in ((a, a_scale, a_lines), (b, b_scale, b_lines))
    )
    return a, b.T, a_scale, b_scale, left @ right.T


@pytest.mark.parametrize("dynamic", sampled([None, True], None))
def test_scaled_mm_with_blocks(dynamic, device):
    a, b, a_scale, b_scale, exact = blocks(device, 16, 256, 384, 1, 128)
    result = compiled(
        lambda *x: torch._scaled_mm(*x, out_dtype=torch.float32), a, b, a_scale, b_scale.T, dynamic=dynamic
    )
    assert_near(result, exact, torch.float32)


@needs_recipes
@pytest.mark.long
@pytest.mark.parametrize(("a_lines", "b_lines"), [(1, 128), (1, 1), (128, 1)])
def test_recipes_with_blocks(a_lines, b_lines, device):
    def recipe(scale, lines):
        if lines == 1:
            return scale, F.ScalingType.BlockWise1x128
        return F.pad(scale.contiguous(), (0, 2), value=torch.nan).T, F.ScalingType.BlockWise128x128

    a, b, a_scale, b_scale, exact = blocks(device, 256, 256, 256, a_lines, b_lines)
    (a_scale, a_recipe), (b_scale, b_recipe) = recipe(a_scale, a_lines), recipe(b_scale, b_lines)
    result = compiled(lambda a, b, x, y: F.scaled_mm(a, b, x, a_recipe, y, b_recipe), a, b, a_scale, b_scale)
    assert_near(result, exact, torch.bfloat16)


@needs_recipes
@pytest.mark.parametrize("name", sampled(["RowWise", "TensorWise"], "RowWise"))
def test_recipes(name, device):
    shapes, recipe = [(16, 1), (1, 32)] if name == "RowWise" else [(), ()], getattr(F.ScalingType, name)
    inputs = (
        small(device, 16, 64, dtype=E4M3),
        small(device, 32, 64, dtype=E4M3).T,
        *(scales(device, *x) for x in shapes),
    )

    def function(a, b, a_scale, b_scale, bias):
        return F.scaled_mm(a, b, a_scale, recipe, b_scale, recipe, bias=bias)

    bias = small(device, 32, dtype=torch.bfloat16)
    a, b, a_scale, b_scale = (x.double() for x in inputs)
    assert_near(compiled(function, *inputs, bias), (a * a_scale) @ (b * b_scale) + bias, torch.bfloat16)


@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float32], torch.bfloat16))
def test_int8_weights(dtype, device):
    x, weights = small(device, 3, 64, dtype=dtype), torch.randint(-128, 128, (24, 64), device=device).char()
    factors = scales(device, 24).to(dtype)
    exact = x.double() @ weights.double().T * factors
    assert_near(compiled(lambda *x: torch._weight_int8pack_mm(*x), x, weights, factors), exact, dtype)


@pytest.mark.long
def test_an_integer_product_of_nibbles_that_shifts_unpack(device):
    def function(x, octets, words):
        high, low = octets >> 4, (octets << 4) >> 4
        words >>= torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        return torch._int_mm(x, torch.stack([low, high], -1).flatten(1).T), words & 15

    x, octets = (torch.randint(-128, 128, shape, device=device).char() for shape in [(24, 32), (16, 16)])
    words = torch.randint(-(2**31), 2**31, (5, 8), device=device).int()
    torch.testing.assert_close(compiled(function, x, octets, words.clone()), function(x, octets, words.clone()))

"""The numbers that GEMMs give on a GPU."""

import functools

import pytest

import rockwise as rw
from support import products
from support.products import assert_is_product, check_product, operand, poisoned

pytestmark = pytest.mark.gpu
LAYOUTS = ["mk,kn", "mk,nk", "km,kn", "km,nk"]


def kernel_for(arch, layout, dtype="f16"):
    a_layout, b_layout = layout.split(",")
    return rw.gemm_kernel(dtype=dtype, arch=arch, batch=None, a_layout=a_layout, b_layout=b_layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_aligned_sizes(torch, arch, layout, dtype):
    kernel = kernel_for(arch, layout, dtype)
    # One tile; an odd number of tiles; edges inside a tile; more tiles than multiprocessors, with a long k.
    for m, n, k in [(128, 256, 64), (384, 768, 192), (8, 8, 8), (1000, 520, 328), (3072, 4096, 1024)]:
        check_product(torch, kernel, m, n, k, dtype=getattr(torch, dtype), layout=layout, padding=8)
    check_product(torch, kernel, 200, 136, 72, dtype=getattr(torch, dtype), layout=layout, batch=(5,))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_and_misaligned_views(torch, arch, layout):
    check = functools.partial(check_product, torch, kernel_for(arch, layout), dtype=torch.float16, layout=layout)
    check(257, 513, 129)
    check(256, 256, 128, offset=1)
    check(131, 67, 195, offset=3, padding=2, batch=(3,))
    check(251, 507, 131, padding=5)  # The lines are aligned, but end inside a vector.


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arch", ["sm_80", "sm_89"], indirect=True)
def test_older_archs(torch, arch, layout):
    name = "float16" if arch == "sm_80" else "bfloat16"
    kernel = kernel_for(arch, layout, name)
    check_product(torch, kernel, 1000, 520, 648, dtype=getattr(torch, name), layout=layout, batch=(2,))
    check_product(torch, kernel, 131, 67, 195, dtype=getattr(torch, name), layout=layout, offset=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_k_is_no_multiple_of_the_tile(torch, layout):
    for k in (3, 33, 133, 1001):
        a, _ = poisoned(torch, (1, k), torch.float16, transposed="km" in layout, padding=7)
        b, _ = poisoned(torch, (k, 1), torch.float16, transposed="nk" in layout, padding=7)
        assert rw.matmul(a.fill_(1), b.fill_(1)).item() == k


@pytest.mark.parametrize("sizes", [(1, 4096, 512), (16, 1024, 2048), (128, 128, 16384), (640, 1, 64), (1, 128, 1)])
def test_the_configs_that_matmul_chooses_for_thin_shapes(torch, sizes):
    check_product(torch, rw.matmul, *sizes, dtype=torch.bfloat16, layout="mk,nk")


def test_f32_output(torch):
    multiply = functools.partial(rw.matmul, out_dtype="f32")
    check_product(torch, multiply, 520, 264, 1032, dtype=torch.bfloat16, out_dtype=torch.float32)


def test_normal_data_is_close_and_repeats_exactly(torch):
    a, b = (torch.randn(shape, device=products.DEVICE).bfloat16() for shape in [(2048, 4096), (4096, 2304)])
    first = rw.matmul(a, b)
    torch.testing.assert_close(first.double(), a.double() @ b.double(), rtol=2**-8, atol=0.02)
    assert all(torch.equal(rw.matmul(a, b), first) for _ in range(30))


def test_broadcasts_steps_and_a_transposed_output(torch):
    a, b = operand(torch, (2, 1, 72, 80), torch.float16), operand(torch, (3, 80, 96), torch.float16)
    for x, y in [(a, b), (a[..., ::2, ::2], b[:, ::2, ::3]), (a[0, 0, :1].expand(40, 80), b[0]), (a[0, 0, 0], b)]:
        assert_is_product(rw.matmul(x, y), x, y)
    c, _ = poisoned(torch, (72, 96), torch.float16, transposed=True)
    assert_is_product(rw.matmul(a[0, 0], b[0], out=c), a[0, 0], b[0])


def test_empty_sizes(torch):
    for m, n, k in [(2, 3, 0), (128, 256, 0), (0, 8, 8)]:
        check_product(torch, rw.matmul, m, n, k, dtype=torch.float16)


@pytest.mark.parametrize("size", [1, 8])
def test_a_batch_of_65536(torch, size):
    check_product(torch, rw.matmul, size, size, size, dtype=torch.float16, batch=(65536,))


@pytest.mark.parametrize("misalignment", [0, 1])
def test_offsets_past_32_bits(torch, misalignment):
    """Each operand is a few columns of one matrix, whose last rows lie more than 2**31 elements in."""
    rows, stride = 264, 2**23 + misalignment
    if torch.cuda.mem_get_info()[0] < 4 * rows * stride:
        pytest.skip("needs 9 GB of free GPU memory")
    memory = torch.full((rows, stride), float("nan"), dtype=torch.float16, device=products.DEVICE)
    a, b, c = memory[:, :264], memory[:, 512:648], memory[:, 1024:1160]
    for view in (a, b):
        view.copy_(operand(torch, view.shape, torch.float16))
    assert_is_product(rw.matmul(a, b, out=c), a, b)
    assert memory[:, :2048].isfinite().sum().item() == a.numel() + b.numel() + c.numel()

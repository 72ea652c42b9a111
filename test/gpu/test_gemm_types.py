"""Each dtype and each kind of matrix instruction on an NVIDIA GPU.

The operands are small integers, so every sum is exact, even among the 14 bits of Hopper's fp8 sums.
"""

import functools

import pytest

import rockwise as rw
from support.products import DEVICE, assert_is_product
from support.register_gemms import chained_products, product_from_registers

pytestmark = pytest.mark.gpu
TORCH_NAMES = {"f64": "float64", "f32": "float32", "tf32": "float32", "f16": "float16", "bf16": "bfloat16"}
TORCH_NAMES |= {"i8": "int8", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
SMALL = {"block_m": 64, "block_n": 64, "threads": 128, "cluster": 1}


def integers(torch, shape, dtype, transposed=False):
    stored = torch.randint(-3, 4, shape[::-1] if transposed else shape, device=DEVICE).float()
    stored = stored.to(getattr(torch, TORCH_NAMES[dtype]))
    return stored.T if transposed else stored


def check(torch, kernel, dtype, layout, m, n, k):
    a, b = integers(torch, (m, k), dtype, "km" in layout), integers(torch, (k, n), dtype, "nk" in layout)
    sums = {"f64": torch.float64, "i8": torch.int32}.get(dtype, torch.float32)
    c = torch.full((m, n), float("nan") if sums.is_floating_point else 2**30, dtype=sums, device=DEVICE)
    assert_is_product(kernel(a, b, out=c), a, b)


def check_gemm(torch, arch, dtype, layout, config=None, sizes=(400, 272, 592), **options):
    options |= {"a_layout": layout[:2], "b_layout": layout[3:], "config": config}
    kernel = rw.gemm_kernel(dtype=dtype, arch=arch, out_dtype={"f64": "f64", "i8": "i32"}.get(dtype, "f32"), **options)
    check(torch, kernel, dtype, layout, *sizes)


@pytest.mark.parametrize(
    ("arch", "dtype", "layout"),
    [
        ("sm_80", "f64", "mk,kn"),
        ("sm_80", "f32", "km,nk"),
        ("sm_80", "tf32", "mk,nk"),
        ("sm_80", "tf32", "km,kn"),
        ("sm_80", "i8", "mk,nk"),
        ("sm_80", "i8", "km,kn"),
        ("sm_89", "e4m3", "mk,nk"),
        ("sm_89", "e5m2", "mk,kn"),
        ("sm_90a", "f64", "mk,nk"),
        ("sm_90a", "f32", "mk,kn"),
        ("sm_90a", "tf32", "mk,nk"),
        ("sm_90a", "tf32", "km,kn"),
        ("sm_90a", "i8", "mk,nk"),
        ("sm_90a", "i8", "mk,kn"),
        ("sm_90a", "e4m3", "mk,nk"),
        ("sm_90a", "e5m2", "km,nk"),
    ],
    indirect=["arch"],
)
def test_dtypes(torch, arch, dtype, layout):
    check_gemm(torch, arch, dtype, layout)


@pytest.mark.parametrize("layout", ["mk,kn", "mk,nk", "km,kn", "km,nk"])
@pytest.mark.parametrize("sizes", [(2048, 2048, 72), (2047, 2045, 67), (3, 2001, 515), (260, 12, 5000), (500, 620, 96)])
def test_f32_with_the_default_configs(torch, sizes, layout):
    check(torch, rw.matmul, "f32", layout, *sizes)


@pytest.mark.parametrize("arch", ["sm_90a"], indirect=True)
class TestHopper:
    @pytest.mark.parametrize("dtype", ["i8", "e4m3"])
    def test_misaligned_bytes(self, torch, arch, dtype):
        check_gemm(torch, arch, dtype, "mk,nk", sizes=(131, 67, 195))

    def test_promotion_keeps_small_products(self, torch, arch):
        """Each product after the first 128 is 2^-16 of the sum so far."""
        a = torch.ones((64, 4096), device=DEVICE)
        a[:, :128] = 16
        b = torch.ones((64, 4096), device=DEVICE)
        b[:, :128] = 32
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T
        assert_is_product(rw.matmul(a, b, out_dtype="f32"), a, b)
        check(torch, functools.partial(rw.matmul, out_dtype="f32", precision="fast"), "e4m3", "mk,nk", 64, 64, 256)

    @pytest.mark.parametrize(
        ("layout", "config"),
        [
            ("mk,nk", {"block_k": 16}),  # The swizzle of 32 bytes, with k contiguous.
            ("mk,nk", {"block_k": 32}),  # That of 64.
            ("km,kn", {"block_n": 16}),  # The same two, with n contiguous.
            ("km,kn", {"block_n": 96}),
            ("km,kn", {"block_n": 24}),  # None.
            ("mk,kn", {"swap_operands": True, "block_m": 40}),
            ("mk,kn", {"loads": "async"}),
            ("mk,kn", {"instruction": "mma"}),
            ("km,nk", {"instruction": "fma", "block_k": 16, "k_pack": 4, "lds_layout": "rotated"}),
        ],
    )
    def test_configs(self, torch, arch, layout, config):
        check_gemm(torch, arch, "f16", layout, SMALL | config)

    @pytest.mark.parametrize("dtype", ["bf16", "i8", "e4m3", "f32"])
    def test_a_in_registers(self, torch, arch, dtype):
        kernel = product_from_registers(arch, dtype, "a", "tf32" if dtype == "f32" else None, k_contiguous=True)
        check(torch, kernel, dtype, "mk,nk", 64, 64, 64)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"], indirect=True)
def test_sums_feed_a_second_product(torch, arch):
    a, b, d = (integers(torch, (64, 64), "f16") for _ in range(3))
    assert_is_product(chained_products(arch)(a, b, d), a.double() @ b.double(), d)


@pytest.mark.parametrize(("a_type", "b_type"), [("e4m3", "e5m2"), ("e2m1", "e2m1"), ("e4m3", "e2m1")])
def test_scaled_matmul(torch, a_type, b_type):
    def lines(count, dtype, k=416):
        biased = torch.randint(126, 129, (count, k // 32), device=DEVICE, dtype=torch.uint8)
        if dtype == "e2m1":
            codes = torch.randint(0, 16, (count, k), device=DEVICE, dtype=torch.uint8)
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
            values = torch.cat([magnitudes, -magnitudes])[codes.long()]
            data = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
        else:
            values = data = integers(torch, (count, k), dtype)
        scaled = values.double() * (2.0 ** (biased.double() - 127)).round(decimals=1).repeat_interleave(32, dim=1)
        return data, biased.view(torch.float8_e8m0fnu), scaled

    (a, a_scale, exact_a), (w, w_scale, exact_w) = lines(150, a_type), lines(132, b_type)
    assert_is_product(rw.scaled_matmul(a, a_scale, w.T, w_scale.T), exact_a, exact_w.T)


@pytest.mark.parametrize(("n", "lie_along_rows"), [(4096, False), (3888, False), (3888, True), (200, True)])
def test_a_large_product_with_scales_for_blocks(torch, n, lie_along_rows):
    a, w = integers(torch, (2048, 1024), "e4m3"), integers(torch, (n, 1024), "e4m3")
    a_scale, w_scale = (2.0 ** torch.randint(-1, 2, (rows, 8), device=DEVICE) for rows in (2048, -(-n // 128)))
    a_scale = a_scale.T.contiguous().T if lie_along_rows else a_scale
    exact_a = a.double() * a_scale.repeat_interleave(128, 1)
    exact_w = w.double() * w_scale.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)
    assert_is_product(rw.scaled_matmul(a, a_scale, w.T, w_scale.T), exact_a, exact_w.T)


@pytest.mark.parametrize("layout", ["mk,kn", "mk,nk", "km,kn", "km,nk"])
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        *(("bf16", x) for x in [(1, 1229, 373), (5, 1, 8763), (70, 4402, 250), (2101, 33, 251)]),
        *(("f32", x) for x in [(3402, 1, 1290), (441, 1513, 7), (63, 535, 4459)]),
    ],
)
def test_thin_and_shallow_defaults(torch, dtype, sizes, layout):
    check(torch, lambda a, b, out: rw.matmul(a, b, out=out, out_dtype=out.dtype), dtype, layout, *sizes)


@pytest.mark.parametrize("layout", ["mk,kn", "mk,nk", "km,kn", "km,nk"])
@pytest.mark.parametrize("sizes", [(5, 3728, 1656), (16, 191, 2048), (17, 13, 807), (1569, 310, 19), (2048, 2048, 64)])
@pytest.mark.parametrize("dtype", ["bf16", "f64"])
def test_misaligned_and_large_defaults(torch, dtype, sizes, layout):
    check(torch, lambda a, b, out: rw.matmul(a, b, out=out, out_dtype=out.dtype), dtype, layout, *sizes)

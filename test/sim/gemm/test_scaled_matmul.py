"""Block-scaled products: by the scaled MFMA on gfx950, by tcgen05, and through bf16 elsewhere."""

import re

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from sim.gemm.checks import TYPES, issuing_loop
from support.sweeps import SWEEP, sampled

DATA = {**TYPES, "e2m1": ml_dtypes.float4_e2m1fn}
BOTH_WAYS = ["gfx950", "sm_90a"]
ALL_WAYS = sampled([*BOTH_WAYS, "sm_100a"], *BOTH_WAYS)


def e8m0(biased):
    return np.asarray(biased, np.uint8).view(ml_dtypes.float8_e8m0fnu)


def operands(m, n, k, a_type, b_type):
    """b is stored with k contiguous, as weights are."""
    random = np.random.default_rng([m, n, k])
    a, w = (2 * random.standard_normal(shape) for shape in [(m, k), (n, k)])
    a_scale, w_scale = (e8m0(random.integers(124, 131, (lines, k // 32))) for lines in (m, n))
    return a.astype(DATA[a_type]), a_scale, w.astype(DATA[b_type]).T, w_scale.T


def rows_for(arch, few):
    """A result of up to 64 x 64 does not get tcgen05."""
    return few + 64 * (arch == "sm_100a")


def in_pairs(lines):
    nibbles = lines.view(np.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def nvfp4_operands(m, n, k):
    random = np.random.default_rng([m, n, k])
    a, w = (random.integers(0, 16, (lines, k), np.uint8).view(DATA["e2m1"]) for lines in (m, n))
    a_scale, w_scale = (random.integers(0, 127, (lines, k // 16), np.uint8).view(DATA["e4m3"]) for lines in (m, n))
    return a, a_scale, w.T, w_scale.T


def multiply(arch, *arrays, **options):
    with rw.simulate(arch, **options) as simulation:
        return rw.scaled_matmul(*arrays), simulation.launches


def assert_is_scaled_product(c, a, a_scale, b, b_scale):
    block = len(b) // len(b_scale)
    a = a.astype(np.float64) * a_scale.astype(np.float64).repeat(block, axis=1)
    b = b.astype(np.float64) * b_scale.astype(np.float64).repeat(block, axis=0)
    exact = a @ b
    assert c.dtype == np.float32 and np.array_equal(np.isnan(c), np.isnan(exact))
    assert not (abs(c - exact) > 2.0**-21 * (abs(a) @ abs(b))).any()


@pytest.mark.parametrize(
    ("arch", "a_type", "b_type", "sizes"),
    [
        ("gfx950", "e2m1", "e2m1", (150, 132, 288)),
        ("gfx950", "e4m3", "e2m1", (37, 44, 160)),
        ("gfx950", "e2m1", "e5m2", (37, 45, 32)),
        ("gfx950", "e4m3", "e5m2", (37, 44, 416)),
        ("gfx942", "e4m3fnuz", "e2m1", (37, 44, 160)),
        ("gfx1100", "e2m1", "e4m3", (37, 44, 96)),
        ("sm_80", "e5m2", "e5m2fnuz", (37, 44, 96)),
        ("sm_90a", "e2m1", "e4m3", (150, 70, 160)),
    ],
)
def test_types_and_ragged_sizes(arch, a_type, b_type, sizes):
    arrays = operands(*sizes, a_type, b_type)
    c, launches = multiply(arch, *arrays)
    assert_is_scaled_product(c, *arrays)
    assert len(launches) == 1 + [a_type, b_type].count("e2m1")  # A launch packs each e2m1 operand.
    kernel = launches[-1].kernel
    assert ("v_mfma_scale_f32" in kernel.asm) == (arch == "gfx950")
    assert kernel.binary.startswith(b"\x7fELF") and kernel.resources.spill_bytes == 0


@pytest.mark.parametrize(
    ("form", "arch", "sizes", "kind"),
    sampled(
        [
            ("e4m3 e5m2", "sm_100a", (300, 260, 288), "cta_group::2.kind::mxf8f6f4"),
            ("e5m2 e5m2", "sm_103a", (100, 72, 1056), "cta_group::1.kind::mxf8f6f4"),
            ("e2m1 e4m3", "sm_100a", (130, 90, 160), "cta_group::2.kind::mxf8f6f4"),
            ("e5m2 e2m1", "sm_103a", (3, 530, 32), "cta_group::1.kind::mxf8f6f4"),
            ("e2m1 e2m1", "sm_100a", (130, 600, 544), "cta_group::2.kind::mxf4"),
            ("e2m1 e2m1", "sm_103a", (70, 131, 96), "cta_group::1.kind::mxf4"),
            ("nvfp4", "sm_100a", (600, 270, 272), "cta_group::2.kind::mxf4nvf4"),
            ("nvfp4", "sm_103a", (70, 131, 16), "cta_group::1.kind::mxf4nvf4"),
        ],
        "e4m3 e5m2",
    ),
)
def test_tcgen05(form, arch, sizes, kind):
    arrays = nvfp4_operands(*sizes) if form == "nvfp4" else operands(*sizes, *form.split())
    c, launches = multiply(arch, *arrays, multiprocessors=2)
    assert_is_scaled_product(c, *arrays)
    kernel, main = launches[-1].kernel, issuing_loop(launches[-1].kernel)
    assert main.count(f"tcgen05.mma.{kind}.block_scale") == 4 and not re.search(r"tcgen05\.ld|\bbar(rier)?\.", main)
    assert not SWEEP or kernel.resources.spill_bytes == 0


def test_a_detected_card_does_not_get_tcgen05():
    with rw.simulate("sm_100"):
        (kernel,) = rw.fuse(rw.scaled_matmul).explain(*operands(256, 256, 64, "e4m3", "e4m3")).kernels
    assert kernel.config.instruction == "auto" and "tcgen05" not in kernel.ir()


def test_a_kernel_may_give_tcgen05_scales_in_any_layout():
    @rw.kernel(arch="sm_100a", threads=128)
    def product(
        a: rl.Input("e2m1", 128, 32),
        a_scale: rl.Input("e4m3", 128, 4),
        w: rl.Input("e2m1", 128, 32),
        w_scale: rl.Input("e4m3", 128, 4),
        c: rl.Output("f32", 128, 128),
    ):
        rl.grid(1)
        total = rl.accumulator((128, 128), "e2m1", scaled="e4m3")
        rl.gemm(rl.load_shared(a), rl.load_shared(w).T, total, a_scale=a_scale, b_scale=w_scale.T)
        rl.store(total, c)

    a, a_scale, b, b_scale = nvfp4_operands(128, 128, 64)
    c = np.full((128, 128), np.nan, np.float32)
    product(in_pairs(a).view(a.dtype), a_scale, in_pairs(b.T).view(a.dtype), b_scale.T, out=c)
    assert_is_scaled_product(c, a, a_scale, b, b_scale)


@pytest.mark.parametrize("arch", sampled(["sm_90a", "sm_75", "sm_100a", "sm_120", "gfx950", "gfx1100"], "sm_90a"))
def test_nvfp4_and_its_scales_that_have_a_sign(arch):
    a, a_scale, b, b_scale = nvfp4_operands(*((70, 44, 80) if SWEEP else (20, 24, 80)))
    a_scale[3, 4], a_scale[5, 0], b_scale[1, 7] = -1, -0.0, np.nan
    c, _ = multiply(arch, a, a_scale, b, b_scale)
    a_scale[3, 4] = np.nan
    assert_is_scaled_product(c, a, a_scale, b, b_scale)


@pytest.mark.parametrize("arch", ALL_WAYS)
def test_the_whole_range_of_scales(arch):
    """Scaled operands, and the scales' product, may lie outside f32."""
    biased = np.arange(255)
    a, b = np.zeros((255, 64), DATA["e5m2"]), np.zeros((64, 255), DATA["e5m2"])
    a_scale, b_scale = e8m0(biased[:, None].repeat(2, 1)), e8m0(biased[None].repeat(2, 0))
    for value in (57344, 2.0**-16, 0):
        a[:, 5], b[5] = value, -value
        exact = -(value**2) * 2.0 ** (biased[:, None] + biased - 254.0)
        with np.errstate(over="ignore"):
            assert np.array_equal(multiply(arch, a, a_scale, b, b_scale)[0], exact.astype(np.float32))


@pytest.mark.parametrize("arch", BOTH_WAYS)
def test_a_nan_scale_spoils_its_own_line_alone(arch):
    a, a_scale, b, b_scale = operands(37, 44, 160, "e4m3", "e5m2")
    around_a, around_b = e8m0(np.full((64, 16), 255)), e8m0(np.full((16, 64), 255))
    around_a[:37, :5], around_b[:5, :44] = a_scale, b_scale
    around_a[3, 4] = around_b[0, 43] = e8m0(255)
    arrays = a, around_a[:37, :5], b, around_b[:5, :44]
    c, _ = multiply(arch, *arrays)
    assert_is_scaled_product(c, *arrays)
    assert np.isnan(c).sum() == 37 + 44 - 1


@pytest.mark.parametrize("arch", ALL_WAYS)
def test_any_strides(arch):
    a, a_scale, b, b_scale = operands(rows_for(arch, 21), 19, 96, "e4m3", "e2m1")
    arrays = np.asfortranarray(a), a_scale[::-1], np.ascontiguousarray(b)[::-1], np.broadcast_to(b_scale[:1], (3, 19))
    assert_is_scaled_product(multiply(arch, *arrays)[0], *arrays)


@pytest.mark.parametrize("arch", ALL_WAYS)
def test_packed_tensors(arch):
    torch = pytest.importorskip("torch")
    a, a_scale, b, b_scale = operands(rows_for(arch, 37), 44, 160, "e2m1", "e2m1")

    def packed(lines):
        return torch.from_numpy(in_pairs(lines)).view(torch.float4_e2m1fn_x2)

    scales = [torch.from_numpy(x.view(np.uint8)).view(torch.float8_e8m0fnu) for x in (a_scale, b_scale)]
    c, launches = multiply(arch, packed(a), scales[0], packed(b.T).T, scales[1])
    assert isinstance(c, torch.Tensor) and len(launches) == 1 + 2 * (arch == "sm_100a")  # Two arrange its scales.
    assert_is_scaled_product(c.numpy(), a, a_scale, b, b_scale)
    if SWEEP:
        wide = operands(len(a), 44, 160, "e4m3", "e4m3")[0]
        given = torch.from_numpy(wide.view(np.uint8)).view(torch.float8_e4m3fn)
        c, _ = multiply(arch, given, scales[0], packed(b.T).T, scales[1])
        assert_is_scaled_product(c.numpy(), wide, a_scale, b, b_scale)


@pytest.mark.parametrize("arch", sampled([*BOTH_WAYS, "sm_100a"], "gfx950"))
def test_an_epilogue_in_the_same_kernel(arch):
    arrays = operands(rows_for(arch, 21), 19, 96, "e4m3", "e5m2")
    with rw.simulate(arch) as simulation:
        c, rounded = rw.fuse(lambda *x: (-rw.scaled_matmul(*x), rw.scaled_matmul(*x, out_dtype="f16")))(*arrays)
    assert_is_scaled_product(-c, *arrays)
    assert len(simulation.launches) == 1 + 2 * (arch == "sm_100a") and np.array_equal(rounded, -c.astype(np.float16))


def test_empty_sizes():
    assert multiply("gfx950", *operands(0, 8, 32, "e4m3", "e2m1"))[0].shape == (0, 8)
    assert np.array_equal(multiply("gfx950", *operands(2, 3, 0, "e4m3", "e2m1"))[0], np.zeros((2, 3)))


def test_bad_arguments():
    a, a_scale, b, b_scale = operands(4, 8, 64, "e4m3", "e2m1")
    for arrays, message in [
        ((a.astype(np.float16), a_scale, b, b_scale), "a has dtype f16, but scaled_matmul takes e2m1 e4m3"),
        ((a, a_scale.view(np.uint8), b, b_scale), "a_scale has dtype u8, but scales are e8m0"),
        ((a, a_scale.view(a.dtype), b, b_scale.view(a.dtype)), "a_scale has dtype e4m3, .* e4m3 for e2m1 operands"),
        ((a, a_scale, b, b_scale.T), r"b_scale has shape \(8, 2\), but .* needs \(2, 8\)"),
        ((a, a_scale, b[:32], b_scale), "a has k = 64, but b has k = 32"),
        ((a[:, :48], a_scale, b[:48], b_scale), "k = 48 is no multiple of 32"),
        ((a[0], a_scale, b, b_scale), r"a has shape \(64,\), but scaled_matmul takes matrices"),
        ((a, 1.0, b, b_scale), "cannot use a_scale: it is a float"),
    ]:
        with pytest.raises(rw.ArgumentError, match=message):
            rw.scaled_matmul(*arrays)
